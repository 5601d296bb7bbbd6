"""Logits as a formula, and the steps of a model's forward that keep them one.

Configs cannot be trusted for this: `logits_scaling` multiplies in one family and divides in another.
"""

import math
from typing import Any, NamedTuple

import torch

from fastfeed.backends.operands import Weights
from fastfeed.loss.checks import checked_options
from fastfeed.loss.functional import of_head, of_logits
from fastfeed.loss.targets import Reduced

ALL = slice(None)


class Formula(NamedTuple):
    """`scale * (rows @ weight.T + bias)`, and with a cap, `cap * tanh` of that."""

    rows: torch.Tensor  # [..., D], or with no weight the logits themselves
    whole: torch.Tensor  # `rows` before any were sliced off
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    dtype: torch.dtype  # that the logits would have
    scale: float = 1.0
    cap: float | None = None

    @property
    def vocab(self) -> int:
        return self.rows.shape[-1] if self.weight is None else self.weight.shape[0]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.rows.shape[:-1], self.vocab])

    def reduced(self, targets: torch.Tensor, served: list[torch.Tensor], **options: Any) -> Reduced:
        """`served` are the batch's own labels, from which `targets` was made."""
        targets = targets.to(self.rows.device)
        checked = checked_options(**options, softcap=self.cap, logit_scale=self.scale * (self.cap or 1))
        if self.weight is not None:
            return of_head(self.rows, self.weight, self.bias, targets, checked, Weights(), served=served)
        return of_logits(self.rows if self.bias is None else self.rows + self.bias, targets, checked, Weights())

    def after(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Formula | None":
        """The formula of `logits.name(*args, **kwargs)`, or None if that has none."""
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
        """The loss is summed in fp32 whatever the logits' dtype, so a cast only changes what they say it is."""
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
        """Any choice of rows, and a slice of the vocabulary."""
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
