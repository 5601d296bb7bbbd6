"""Check the targets' values, leave out the ignored rows, and reduce the losses over the rest.

Nothing here synchronizes with a GPU. To leave rows out, the host needs only a bound on the number of targets. That
comes from the caller, from a feed's hint, or on a CPU from counting them.
"""

from typing import NamedTuple

import torch

from fastfeed import hints
from fastfeed.backends import Backend, loss_backend
from fastfeed.backends.operands import LossOptions, Weights
from fastfeed.loss.plan import rows_for
from fastfeed.loss.rows import wide_dtype

SCHEMA_TYPES = {int: "SymInt", float: "float", float | None: "float?", bool: "bool", str: "str"}

# A registered op cannot take a named tuple, so it takes each option by keyword: `op(..., **options._asdict())`.
OPTIONS_SCHEMA = ", ".join(f"{SCHEMA_TYPES[kind]} {name}" for name, kind in LossOptions.__annotations__.items())


class TargetOutOfRange(IndexError, ValueError):
    """An IndexError as in torch, and a ValueError as for all other bad input."""


class PerRow(NamedTuple):
    """The results for each row, each [N]."""

    losses: torch.Tensor
    hits: torch.Tensor | None
    entropies: torch.Tensor | None

    @classmethod
    def empty(cls, like: torch.Tensor, dtype: torch.dtype, options: LossOptions) -> "PerRow":
        losses = like.new_empty(len(like), dtype=wide_dtype(dtype))
        hits = torch.empty_like(losses) if options.return_accuracy else None
        return cls(losses, hits, torch.empty_like(losses) if options.return_entropy else None)


class Reduced(NamedTuple):
    loss: torch.Tensor  # with no targets, a mean is 0
    divisor: torch.Tensor  # what the sum was divided by
    accuracy: torch.Tensor  # empty unless it was asked for
    entropies: torch.Tensor  # empty unless they were asked for


def can_look(tensor: torch.Tensor, backend: Backend) -> bool:
    """Whether the values can be read without synchronizing. Triton's interpreter is treated as a GPU."""
    return tensor.device.type == "cpu" and backend is not Backend.TRITON


def check_class_weights(weights: torch.Tensor) -> None:
    if (wrong := ~((weights >= 0) & weights.isfinite())).any():
        at = int(wrong.flatten().nonzero()[0])
        raise ValueError(f"class_weights[{at}] is {weights.flatten()[at]:g}; pass finite weights of 0 or more")


def checked(
    targets: torch.Tensor, weights: Weights, vocab: int, options: LossOptions, backend: Backend
) -> torch.Tensor:
    """Raises for a bad target or class weight on a CPU. On a GPU, either makes the kernel return NaN."""
    if not can_look(targets, backend):
        is_bad = None if weights.classes is None else (weights.classes < 0).any()
        return targets.contiguous() if is_bad is None else _invalidated(targets, is_bad, options.ignore_index)
    if weights.classes is not None:
        check_class_weights(weights.classes)
    unknown = ((targets < 0) | (targets >= vocab)) & (targets != options.ignore_index)
    if unknown.any():
        at = int(unknown.nonzero()[0])
        raise TargetOutOfRange(
            f"target {int(targets[at])} at flat index {at} is outside the vocabulary (size {vocab}); "
            f"mark padding with ignore_index ({options.ignore_index}), or resize the model's embeddings"
        )
    return targets.contiguous()


def _invalidated(targets: torch.Tensor, when: torch.Tensor, ignore_index: int) -> torch.Tensor:
    """If `when` is true, moves every target that is not ignored outside the vocabulary, so that its loss is NaN."""
    return targets.masked_fill(when & (targets != ignore_index), -2 if ignore_index == -1 else -1)


def divisor_of(targets: torch.Tensor, class_weights: torch.Tensor | None, options: LossOptions) -> torch.Tensor:
    """Returns what a mean divides by: the number of targets or the sum of their class weights, with 1 for 0."""
    if options.reduction != "mean":
        return (targets if class_weights is None else class_weights).new_ones(())
    counted = targets != options.ignore_index
    if class_weights is None:
        return counted.sum().clamp_(min=1)
    total = (class_weights[targets.clamp(0, len(class_weights) - 1)] * counted).sum()
    return total.masked_fill_(total == 0, 1)


def rescaled(class_weights: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """Multiplies the weights by `factor`, but keeps exactly the bad ones bad, for `checked` to find."""
    return torch.where(class_weights > 0, class_weights * factor.abs().nan_to_num(1), class_weights)


def reduce(rows: PerRow, targets: torch.Tensor, weights: Weights, options: LossOptions) -> Reduced:
    losses = rows.losses
    if weights.tokens is not None:
        losses = losses * weights.tokens.masked_fill(targets == options.ignore_index, 0)
    divisor = divisor_of(targets, weights.classes, options)
    accuracy = losses.new_empty(0)
    if rows.hits is not None:
        accuracy = rows.hits.sum() / (targets != options.ignore_index).sum().clamp_(min=1)
    loss = losses if options.reduction == "none" else losses.sum() / divisor
    return Reduced(loss, divisor, accuracy, losses.new_empty(0) if rows.entropies is None else rows.entropies)


def reduced_shapes(targets: torch.Tensor, weights: Weights, dtype: torch.dtype, options: LossOptions) -> Reduced:
    """Returns empty tensors like those of `reduce`, for tracing."""
    loss = targets.new_empty(targets.shape if options.reduction == "none" else (), dtype=wide_dtype(dtype))
    return Reduced(
        loss,
        (targets if weights.classes is None else weights.classes).new_empty(()),
        loss.new_empty(() if options.return_accuracy else (0,)),
        loss.new_empty(targets.shape if options.return_entropy else (0,)),
    )


def max_unignored_targets(
    bound: int | None, targets: torch.Tensor, served: list[torch.Tensor], options: LossOptions
) -> int | None:
    """Returns the lowest bound that the host can know, or None where a bound would skip nothing."""
    if type(targets) is not torch.Tensor:  # it is being traced
        return bound
    if can_look(targets, loss_backend(options.backend, targets.device)):
        count = int((targets != options.ignore_index).sum())
        if bound is not None and count > bound:
            raise TargetOutOfRange(
                f"{count} targets are not ignored, and max_targets={bound}; raise it, or leave it out"
            )
        return count
    hinted = [hints.most_targets(tensor, options.ignore_index) for tensor in served]
    if not hinted or None in hinted:
        return bound
    most = max(count for count in hinted if count is not None)
    if bound is not None:
        return min(bound, most)
    return most if rows_for(len(targets), most, targets.device) < len(targets) else None


def within_bound(targets: torch.Tensor, bound: int | None, options: LossOptions, backend: Backend) -> torch.Tensor:
    """On a GPU, invalidates the targets if they exceed `bound`, so that the result is NaN and never just wrong."""
    if bound is None or bound >= len(targets) or can_look(targets, backend):
        return targets
    return _invalidated(targets, (targets != options.ignore_index).sum() > bound, options.ignore_index)


class Compaction:
    """Moves the counted rows, in order, to the first of `size` places. The places left over are ignored."""

    def __init__(self, targets: torch.Tensor, ignore_index: int, size: int) -> None:
        counted = targets != ignore_index
        so_far = counted.cumsum(0)
        ranks = torch.arange(1, size + 1, device=targets.device)
        self.rows = torch.searchsorted(so_far, ranks).clamp_(max=len(targets) - 1)  # the row in each place
        self.targets = targets[self.rows].masked_fill_(ranks > so_far[-1], ignore_index)
        self._places = torch.where(counted, so_far.clamp_(max=size) - 1, size)  # the place of each row

    def spread(self, values: torch.Tensor) -> torch.Tensor:
        """Moves the values back to their own rows, with 0 for the ignored ones."""
        return torch.cat([values, values.new_zeros((1, *values.shape[1:]))]).index_select(0, self._places)
