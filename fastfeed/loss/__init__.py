"""The public losses: they check their arguments and call a registered op."""

from typing import Any

import torch

from fastfeed.arguments import integer, one_of
from fastfeed.loss import linear
from fastfeed.loss import logits as from_logits


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
) -> torch.Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), targets)`, without ever holding all the logits.

    hidden: [..., D], weight: [V, D], targets: [...], not shifted here. Follows autocast, and returns fp32. With every
    target ignored, the loss and gradients are 0. A target outside the vocabulary raises on a CPU; elsewhere it makes
    the loss and gradients NaN, since raising would take a wait for the device.
    """
    options = _options(ignore_index, label_smoothing, reduction, backend)
    flat_targets = _flat_targets(targets, hidden, "hidden", weight=weight, bias=bias)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or weight.shape[0] == 0:
        raise ValueError(f"weight is {list(weight.shape)}, but hidden needs [vocabulary, {hidden.shape[-1]}]")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias is {list(bias.shape)}, but weight needs [{weight.shape[0]}]")
    dtype, kind = torch.promote_types(hidden.dtype, weight.dtype), hidden.device.type
    if dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    early = torch.is_grad_enabled() and reduction != "none"
    wanted = [early and tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias)]
    flat = hidden.reshape(flat_targets.shape[0], hidden.shape[-1])
    loss = linear.op(flat, weight, bias, flat_targets, None, wanted, dtype, *options)[0]
    return loss.reshape(targets.shape) if reduction == "none" else loss


def cross_entropy(
    logits: torch.Tensor,
    targets: torch.Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
) -> torch.Tensor:
    """`F.cross_entropy` with the classes last: logits: [..., V], targets: [...]. See `linear_cross_entropy`."""
    options = _options(ignore_index, label_smoothing, reduction, backend)
    flat_targets = _flat_targets(targets, logits, "logits")
    loss = from_logits.op(logits.reshape(flat_targets.shape[0], logits.shape[-1]), flat_targets, None, *options)[0]
    return loss.reshape(targets.shape) if reduction == "none" else loss


def _options(ignore_index: int, smoothing: float, reduction: str, backend: str) -> tuple[int, float, str, str]:
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing={smoothing} is not a share; pass a value from 0 to 1")
    return (
        integer("ignore_index", ignore_index),
        float(smoothing),
        one_of("reduction", reduction, "mean", "sum", "none"),
        one_of("backend", backend, "auto", "triton", "torch"),
    )


def _flat_targets(targets: torch.Tensor, rows: torch.Tensor, name: str, **others: torch.Tensor | None) -> torch.Tensor:
    for label, tensor in {name: rows, "targets": targets, **others}.items():
        if tensor is None and label == "bias":
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{label} is a {type(tensor).__name__}; pass a tensor")
        if tensor.is_floating_point() == (label == "targets") or tensor.dtype == torch.bool:
            needs = "integer class indices" if label == "targets" else "floating-point values"
            raise TypeError(f"{label} has dtype {tensor.dtype}; pass {needs}")
        if tensor.device != rows.device:
            raise ValueError(f"{label} is on {tensor.device} and {name} is on {rows.device}; move them to one device")
    if rows.ndim == 0 or targets.shape != rows.shape[:-1] or rows.shape[-1] == 0:
        raise ValueError(
            f"targets is {list(targets.shape)} and {name} is {list(rows.shape)}; "
            f"{name} needs the targets' shape and one more dimension, last"
        )
    return targets.reshape(-1).long()


class _Loss(torch.nn.Module):
    def __init__(
        self, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0, backend: str = "auto"
    ) -> None:
        super().__init__()
        checked = _options(ignore_index, label_smoothing, reduction, backend)
        self.ignore_index, self.label_smoothing, self.reduction, self.backend = checked

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("ignore_index", "reduction", "label_smoothing", "backend")}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` as a module. It owns no weight, so a tied head stays tied."""

    def forward(
        self, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return linear_cross_entropy(hidden, weight, targets, bias=bias, **self._settings())


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a module."""

    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return cross_entropy(logits, targets, **self._settings())
