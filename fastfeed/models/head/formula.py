"""Describes logits by a formula, from which the fused loss and a trainer's metrics are computed.

The formula follows the ops of the model's own forward. Configs cannot be trusted for this: `logits_scaling` multiplies
in one family and divides in another.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fastfeed.backends.operands import Weights
from fastfeed.constants import IGNORE_INDEX
from fastfeed.loss.functional import checked_options, of_head, of_logits
from fastfeed.loss.targets import Reduced
from fastfeed.models.fusion import this_thread

ALL = slice(None)


class Formula(NamedTuple):
    """Stands for `scale * (rows @ weight.T + bias)`, or with a cap for `cap * tanh` of that."""

    rows: torch.Tensor  # hidden states [..., D]. With no weight, these are the logits themselves
    whole: torch.Tensor  # `rows` before any were sliced off
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    dtype: torch.dtype  # the dtype that the real logits would have
    scale: float = 1.0
    cap: float | None = None

    @staticmethod
    def of_logits(logits: torch.Tensor) -> "Formula":
        return Formula(logits, logits, None, None, logits.dtype)

    @property
    def vocab(self) -> int:
        return self.rows.shape[-1] if self.weight is None else self.weight.shape[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.rows.shape[:-1], self.vocab])

    def reduced(self, targets: torch.Tensor, served: list[torch.Tensor], **options: Any) -> Reduced:
        """Runs the fused loss. `served` are the batch's own labels, whose hints bound the number of targets."""
        targets = targets.to(self.rows.device)
        checked = checked_options(**options, softcap=self.cap, logit_scale=self.scale * (self.cap or 1))
        if self.weight is not None:
            return of_head(self.rows, self.weight, self.bias, targets, checked, Weights(), served=served)
        return of_logits(self.rows if self.bias is None else self.rows + self.bias, targets, checked, Weights())

    def after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Formula | None":
        """Returns the formula of `logits.name(*args, **kwargs)`, or None if no formula can express that op."""
        if name in ("float", "to", "type_as"):
            return self._cast([torch.float32] if name == "float" else [*args, *kwargs.values()])
        if kwargs:
            return None
        if name == "contiguous":
            return self
        if name == "tanh":
            return self._replace(cap=1.0) if self.cap is None else None
        if name in ("view", "reshape"):
            return self._reshaped(tuple(args[0]) if isinstance(args[0], tuple | list) else args)
        if name == "getitem":
            return self._indexed(args[0] if isinstance(args[0], tuple) else args)
        if name in ("mul", "truediv", "div") and isinstance(args[0], int | float) and 0 < args[0] < math.inf:
            return self._times(args[0] if name == "mul" else 1 / args[0])
        if name == "add" and len(args) == 1 and isinstance(args[0], torch.Tensor):
            return self._plus(args[0])
        return None

    def _cast(self, goals: list[Any]) -> "Formula | None":
        """The loss is summed in fp32 whatever the logits' dtype, so a cast only changes the dtype that they report."""
        dtype = self.dtype
        for goal in goals:
            if isinstance(goal, torch.dtype) and goal.is_floating_point:
                dtype = goal
            elif not (isinstance(goal, torch.device) and goal == self.rows.device):
                return None
        return self._replace(dtype=dtype)

    def _reshaped(self, shape: tuple[Any, ...]) -> "Formula | None":
        if isinstance(shape[-1], torch.dtype):
            return None
        keeps_rows = shape[-1] == -1 and math.prod(shape[:-1]) == math.prod(self.rows.shape[:-1])
        if not (keeps_rows or shape[-1] == self.vocab):
            return None
        return self._replace(rows=self.rows.reshape(*shape[:-1], self.rows.shape[-1]))

    def _indexed(self, index: tuple[Any, ...]) -> "Formula | None":
        """Follows any choice of rows, and a slice of the vocabulary."""
        if any(part is None or isinstance(part, bool) for part in index):
            return None
        named = sum(part.ndim if _is_mask(part) else 1 for part in index if part is not Ellipsis)
        if named < self.rows.ndim and not any(part is Ellipsis for part in index):
            return self._replace(rows=self.rows[index])
        columns = index[-1]
        if not isinstance(columns, slice):
            return None
        sliced = self._replace(rows=self.rows[(*index[:-1], ALL)])
        if columns.start is None and columns.stop is None and columns.step is None:
            return sliced
        if self.bias is not None:
            sliced = sliced._replace(bias=self.bias[columns])
        if self.weight is not None:
            return sliced._replace(weight=self.weight[columns])
        return sliced._replace(rows=sliced.rows[..., columns], whole=self.whole[..., columns])

    def _times(self, factor: float) -> "Formula":
        if self.cap is None:
            return self._replace(scale=self.scale * factor)
        return self._replace(cap=self.cap * factor)

    def _plus(self, addend: torch.Tensor) -> "Formula | None":
        is_one_row = 0 < addend.ndim <= self.rows.ndim and addend.numel() == addend.shape[-1] == self.vocab
        if self.cap is not None or not is_one_row or addend.device != self.rows.device:
            return None
        bias = addend.reshape(-1) if self.scale == 1 else addend.reshape(-1) / self.scale
        bias = bias if self.bias is None else self.bias + bias
        return self._replace(bias=bias, dtype=torch.promote_types(self.dtype, addend.dtype))


def _is_mask(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.dtype == torch.bool


class Scores:
    """Sums over a forward's targets, for a trainer that logs more than the loss. They cost no second pass.

    With `weighs_by_probability`, each target's loss is multiplied by its probability, which counts as a constant.
    """

    loss: torch.Tensor  # only this sum has a gradient
    targets: torch.Tensor  # their number
    entropy: torch.Tensor
    hits: torch.Tensor  # the number of targets that have the largest logit

    def __init__(self, weighs_by_probability: bool) -> None:
        self.is_taken = False
        self._weighs_by_probability = weighs_by_probability

    def take(self, formula: Formula, targets: torch.Tensor, served: list[torch.Tensor]) -> None:
        reduction = "none" if self._weighs_by_probability else "sum"
        reduced = formula.reduced(targets, served, reduction=reduction, return_accuracy=True, return_entropy=True)
        loss = reduced.loss
        self.loss = (loss * loss.detach().neg().exp()).sum() if self._weighs_by_probability else loss
        self.targets = (targets != IGNORE_INDEX).sum().to(loss.device)
        self.entropy = reduced.entropies.detach().sum()
        self.hits = (reduced.accuracy * self.targets).round()
        self.is_taken = True

    def take_from_logits(self, logits: torch.Tensor, targets: torch.Tensor) -> None:
        self.take(Formula.of_logits(logits), targets, [])


@contextlib.contextmanager
def collecting(scores: Scores) -> Iterator[None]:
    """A fused model that is given `shift_labels` in this block fills `scores`, and returns `scores.loss` as its loss.

    If its logits do not reach a cross-entropy in a known way, it returns them, and leaves `scores` alone.
    """
    before = this_thread.scores
    this_thread.scores = scores
    try:
        yield
    finally:
        this_thread.scores = before
