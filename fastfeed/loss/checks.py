"""Check the losses' arguments, as far as that takes no look at a tensor's values."""

import math
from typing import Any

import torch

from fastfeed.arguments import integer, one_of
from fastfeed.backends.operands import LossOptions, Weights
from fastfeed.loss.rows import wide_dtype


def checked_options(**given: Any) -> LossOptions:
    options = LossOptions(**given)
    for name, value in (("softcap", options.softcap), ("logit_scale", options.logit_scale)):
        if isinstance(value, torch.Tensor):
            raise TypeError(f"{name} is a tensor, and would get no gradient; pass a Python number")
    if not 0 <= options.label_smoothing <= 1:
        raise ValueError(f"label_smoothing={options.label_smoothing} is not a share; pass a value from 0 to 1")
    if not options.z_loss >= 0:
        raise ValueError(f"z_loss={options.z_loss} would reward large logits; pass 0 or more, such as 1e-4")
    if options.softcap is not None and not 0 < options.softcap < math.inf:
        raise ValueError(f"softcap={options.softcap} is no bound on the logits; pass a positive number, or None")
    if not -math.inf < options.logit_scale < math.inf:
        raise ValueError(f"logit_scale={options.logit_scale} is not finite; pass the number that multiplies the logits")
    return LossOptions(
        ignore_index=integer("ignore_index", options.ignore_index),
        label_smoothing=float(options.label_smoothing),
        z_loss=float(options.z_loss),
        return_accuracy=bool(options.return_accuracy),
        reduction=one_of("reduction", options.reduction, "mean", "sum", "none"),
        backend=one_of("backend", options.backend, "auto", "triton", "torch"),
        softcap=None if options.softcap is None else float(options.softcap),
        logit_scale=float(options.logit_scale),
        return_entropy=bool(options.return_entropy),
    )


def flat_targets(targets: torch.Tensor, rows: torch.Tensor, name: str, **others: torch.Tensor | None) -> torch.Tensor:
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


def check_head(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or weight.shape[0] == 0:
        raise ValueError(f"weight is {list(weight.shape)}, but hidden needs [vocabulary, {hidden.shape[-1]}]")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias is {list(bias.shape)}, but weight needs [{weight.shape[0]}]")


def checked_weights(weights: Weights, targets: torch.Tensor, vocab: int, dtype: torch.dtype) -> Weights:
    """Flat, and in the dtype of the losses."""

    def checked(name: str, given: Any, shape: list[int], each: str) -> torch.Tensor | None:
        if given is None:
            return None
        if not isinstance(given, torch.Tensor) or given.is_complex():
            raise TypeError(f"{name} is a {type(given).__name__}; pass a tensor of real numbers")
        if list(given.shape) != shape:
            raise ValueError(f"{name} is {list(given.shape)}; pass {shape}, with one weight for each {each}")
        if given.device != targets.device:
            raise ValueError(f"{name} is on {given.device} and targets is on {targets.device}; move them to one device")
        return given.reshape(-1).to(wide_dtype(dtype)).contiguous()

    classes = checked("class_weights", weights.classes, [vocab], "class")
    if classes is not None and classes.requires_grad and torch.is_grad_enabled():
        raise ValueError("class_weights requires a gradient, and as in torch it gets none; pass it detached")
    return Weights(classes, checked("token_weights", weights.tokens, list(targets.shape), "target"))
