"""Check the losses' options, and carry them through a registered op."""

import math
from typing import Any

import torch

from fastfeed.arguments import integer, one_of
from fastfeed.backends.operands import LossOptions

SCHEMA_TYPES = {int: "SymInt", float: "float", float | None: "float?", bool: "bool", str: "str"}

# An op takes no structure, so it takes each option by keyword: `op(..., **options._asdict())`.
OPTIONS_SCHEMA = ", ".join(f"{SCHEMA_TYPES[kind]} {name}" for name, kind in LossOptions.__annotations__.items())


def checked_options(
    *,
    ignore_index: Any,
    label_smoothing: Any,
    z_loss: Any,
    return_accuracy: Any,
    reduction: Any,
    backend: Any,
    softcap: Any,
    logit_scale: Any,
) -> LossOptions:
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing={label_smoothing} is not a share; pass a value from 0 to 1")
    if not z_loss >= 0:
        raise ValueError(f"z_loss={z_loss} would reward large logits; pass 0 or more, such as 1e-4")
    for name, value in (("softcap", softcap), ("logit_scale", logit_scale)):
        if isinstance(value, torch.Tensor):
            raise TypeError(f"{name} is a tensor, and would get no gradient; pass a Python number")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap={softcap} is no bound on the logits; pass a positive number, or None for no softcap")
    if not -math.inf < logit_scale < math.inf:
        raise ValueError(f"logit_scale={logit_scale} is not finite; pass the number that multiplies the logits")
    return LossOptions(
        ignore_index=integer("ignore_index", ignore_index),
        label_smoothing=float(label_smoothing),
        z_loss=float(z_loss),
        return_accuracy=bool(return_accuracy),
        reduction=one_of("reduction", reduction, "mean", "sum", "none"),
        backend=one_of("backend", backend, "auto", "triton", "torch"),
        softcap=None if softcap is None else float(softcap),
        logit_scale=float(logit_scale),
    )
