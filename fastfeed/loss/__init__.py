"""The public losses: they check their arguments and call a registered op."""

from collections.abc import Callable
from typing import Any

import torch

from fastfeed.arguments import optional_integer
from fastfeed.backends.operands import LossOptions
from fastfeed.loss import linear
from fastfeed.loss import logits as from_logits
from fastfeed.loss.options import checked_options
from fastfeed.loss.sweep import Sweep, Wanted
from fastfeed.loss.targets import Reduced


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
    z_loss: float = 0.0,
    return_accuracy: bool = False,
    memory_budget: int | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Any:
    """`F.cross_entropy(F.linear(hidden, weight, bias), targets)`, without ever holding all the logits.

    hidden: [..., D], weight: [V, D], targets: [...], not shifted here. Follows autocast, and returns fp32. With every
    target ignored, the loss and gradients are 0. A target outside the vocabulary raises on a CPU; elsewhere it makes
    the loss and gradients NaN, since raising would take a wait for the device.

    `z_loss` adds that factor times each row's squared log-sum-exp. With `return_accuracy` the result is
    `(loss, share of targets that have the largest logit)`. `memory_budget` is the bytes of logits held at once.
    The logits are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`.
    """
    options = checked_options(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        return_accuracy=return_accuracy,
        reduction=reduction,
        backend=backend,
        softcap=softcap,
        logit_scale=logit_scale,
    )
    flat_targets = _flat_targets(targets, hidden, "hidden", weight=weight, bias=bias)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or weight.shape[0] == 0:
        raise ValueError(f"weight is {list(weight.shape)}, but hidden needs [vocabulary, {hidden.shape[-1]}]")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias is {list(bias.shape)}, but weight needs [{weight.shape[0]}]")
    in_forward = torch.is_grad_enabled() and reduction != "none"
    wanted = [in_forward and tensor is not None and tensor.requires_grad for tensor in (hidden, weight, bias)]
    work = Sweep(
        hidden=hidden.reshape(flat_targets.shape[0], hidden.shape[-1]),
        weight=weight,
        bias=bias,
        targets=flat_targets,
        row_weights=None,
        wanted=Wanted(*wanted),
        dtype=_product_dtype(hidden, weight),
        budget=optional_integer("memory_budget", memory_budget, 1),
        options=options,
    )
    reduced, _ = linear.run(work)
    return _result(reduced, targets, options)


def cross_entropy(
    logits: torch.Tensor,
    targets: torch.Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
    z_loss: float = 0.0,
    return_accuracy: bool = False,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Any:
    """`F.cross_entropy` with the classes last: logits: [..., V], targets: [...]. See `linear_cross_entropy`."""
    options = checked_options(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        return_accuracy=return_accuracy,
        reduction=reduction,
        backend=backend,
        softcap=softcap,
        logit_scale=logit_scale,
    )
    flat_targets = _flat_targets(targets, logits, "logits")
    flat = logits.reshape(flat_targets.shape[0], logits.shape[-1])
    reduced, _ = from_logits.run(flat, flat_targets, None, options)
    return _result(reduced, targets, options)


def _product_dtype(hidden: torch.Tensor, weight: torch.Tensor) -> torch.dtype:
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    kind = hidden.device.type
    if dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return dtype


def _result(reduced: Reduced, targets: torch.Tensor, options: LossOptions) -> Any:
    loss = reduced.loss.reshape(targets.shape) if options.reduction == "none" else reduced.loss
    return (loss, reduced.accuracy) if options.return_accuracy else loss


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
    """Holds the keyword arguments of a loss function as attributes."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__()
        defaults = {name: value for name, value in (function.__kwdefaults__ or {}).items() if name != "bias"}
        if unknown := options.keys() - defaults.keys():
            raise TypeError(f"{type(self).__name__} takes no {min(unknown)!r}; it takes {', '.join(defaults)}")
        self._names = tuple(defaults)
        given = defaults | options
        checked_options(**{name: given[name] for name in LossOptions._fields})
        for name, value in given.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` as a module, with its keyword arguments. It owns no weight, so a tied head stays tied."""

    def __init__(self, **options: Any) -> None:
        super().__init__(linear_cross_entropy, options)

    def forward(
        self, hidden: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor, bias: torch.Tensor | None = None
    ) -> Any:
        return linear_cross_entropy(hidden, weight, targets, bias=bias, **self._options())


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a module, with its keyword arguments."""

    def __init__(self, **options: Any) -> None:
        super().__init__(cross_entropy, options)

    def forward(self, logits: torch.Tensor, targets: torch.Tensor) -> Any:
        return cross_entropy(logits, targets, **self._options())
