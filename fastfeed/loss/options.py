"""Check the losses' options, and carry them through a registered op."""

from typing import Any

from fastfeed.arguments import integer, one_of
from fastfeed.backends.operands import LossOptions

SCHEMA_TYPES = {int: "SymInt", float: "float", bool: "bool", str: "str"}

# An op takes no structure, so it takes each option by keyword: `op(..., **options._asdict())`.
OPTIONS_SCHEMA = ", ".join(f"{SCHEMA_TYPES[kind]} {name}" for name, kind in LossOptions.__annotations__.items())


def checked_options(
    *, ignore_index: Any, label_smoothing: Any, z_loss: Any, return_accuracy: Any, reduction: Any, backend: Any
) -> LossOptions:
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing={label_smoothing} is not a share; pass a value from 0 to 1")
    if not z_loss >= 0:
        raise ValueError(f"z_loss={z_loss} would reward large logits; pass 0 or more, such as 1e-4")
    return LossOptions(
        ignore_index=integer("ignore_index", ignore_index),
        label_smoothing=float(label_smoothing),
        z_loss=float(z_loss),
        return_accuracy=bool(return_accuracy),
        reduction=one_of("reduction", reduction, "mean", "sum", "none"),
        backend=one_of("backend", backend, "auto", "triton", "torch"),
    )
