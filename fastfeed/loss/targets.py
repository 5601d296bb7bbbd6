"""Checks on targets, and the reduction over them."""

import torch

from fastfeed.loss.rows import Settings, wide_dtype


class TargetOutOfRange(IndexError, ValueError):
    """An IndexError as in torch, and a ValueError as for all other bad input."""


def check_range(targets: torch.Tensor, vocab: int, ignore_index: int, backend: str) -> None:
    """Only a CPU can be asked without a wait. Elsewhere, and in the Triton kernel, such a target gives NaN."""
    if targets.device.type != "cpu" or backend == "triton":
        return
    unknown = ((targets < 0) | (targets >= vocab)) & (targets != ignore_index)
    if unknown.any():
        at = int(unknown.nonzero()[0])
        raise TargetOutOfRange(
            f"target {int(targets[at])} at flat index {at} is outside the vocabulary (size {vocab}); "
            f"mark padding with ignore_index ({ignore_index}), or resize the model's embeddings"
        )


def row_buffers(like: torch.Tensor, dtype: torch.dtype, settings: Settings) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For each row's loss and, if accuracy is wanted, its hit."""
    losses = like.new_empty(len(like), dtype=wide_dtype(dtype))
    return losses, torch.empty_like(losses) if settings.accuracy else None


def reduce(
    losses: torch.Tensor, hits: torch.Tensor | None, targets: torch.Tensor, settings: Settings
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The loss, what its sum was divided by, and the accuracy. With no targets, a mean is 0."""
    mean = settings.reduction == "mean"
    count = (targets != settings.ignore_index).sum().clamp_(min=1) if mean or hits is not None else None
    divisor = count if mean and count is not None else targets.new_ones(())
    accuracy = losses.new_empty(0) if hits is None or count is None else hits.sum() / count
    return losses if settings.reduction == "none" else losses.sum() / divisor, divisor, accuracy


def reduced_shapes(targets: torch.Tensor, dtype: torch.dtype, settings: Settings) -> tuple[torch.Tensor, ...]:
    """What `reduce` returns, for tracing."""
    loss = targets.new_empty(targets.shape if settings.reduction == "none" else (), dtype=wide_dtype(dtype))
    return loss, targets.new_empty(()), loss.new_empty(() if settings.accuracy else (0,))
