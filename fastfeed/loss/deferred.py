"""dW in backward, from the one chunk's gradient that forward kept. It is written once, in the weight's own dtype."""

from typing import Any

import torch

from fastfeed.backends.operands import LossOptions
from fastfeed.loss.plan import ROW_ALIGN, round_up
from fastfeed.loss.products import product
from fastfeed.loss.rows import backend_for, wide_dtype

ROWS_IN_USE = "_fastfeed_rows_in_use"  # an attribute of a storage


def mark_rows_in_use(logits: torch.Tensor, count: int) -> None:
    """A compiled graph has room for every row. The others hold 0, so losing the mark costs only time."""
    setattr(logits.untyped_storage(), ROWS_IN_USE, count)


@torch.library.custom_op("fastfeed::linear_weight_gradient", mutates_args=())
def weight_gradient(
    logits: torch.Tensor,
    hidden: torch.Tensor,
    rows: torch.Tensor,
    scale: torch.Tensor,
    dtype: torch.dtype,
    backend: str,
) -> torch.Tensor:
    """`logits.T @ (scale * hidden)[rows]`. `scale` is one number, or [N, 1]."""
    used = getattr(logits.untyped_storage(), ROWS_IN_USE, len(logits))
    in_order = used == len(hidden) and hasattr(logits.untyped_storage(), ROWS_IN_USE)
    depth = hidden.shape[1]
    out = logits.new_empty((logits.shape[1], depth), dtype=dtype if dtype == logits.dtype else wide_dtype(logits.dtype))
    chosen = backend_for(LossOptions(backend=backend), out.device, logits.dtype)

    def multiply(columns: slice) -> None:
        part = hidden[:, columns]
        scaled = torch.mul(part, scale.reshape(-1, 1), out=part.new_empty(part.shape, dtype=logits.dtype))
        product(out[:, columns], logits[:used].T, scaled if in_order else scaled[rows[:used]], chosen)

    # With few rows and a 16-bit dW, a whole scaled copy of `hidden` is all that this would hold beyond eager's peak.
    step = round_up(depth // 2, ROW_ALIGN) if out.itemsize == 2 and 0 < 2 * used < depth else depth
    for start in range(0, depth, step):
        multiply(slice(start, start + step))
    return out.to(dtype)


@weight_gradient.register_fake
def _(
    logits: torch.Tensor, hidden: torch.Tensor, rows: Any, scale: Any, dtype: torch.dtype, backend: str
) -> torch.Tensor:
    return logits.new_empty((logits.shape[1], hidden.shape[1]), dtype=dtype)
