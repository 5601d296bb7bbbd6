"""Add up the sums that another kernel's programs have written for their own rows, in the dtype of the result."""

import torch
import triton
import triton.language as tl

from fastfeed.kernels.launching import Launcher

ROWS = 256
COLUMNS = 16  # few, so that even a narrow weight keeps many programs busy
WARPS = 4


@triton.jit(do_not_specialize=["count"])
def add_rows(
    rows: tl.tensor, out: tl.tensor, count: tl.int32, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    """A program reads one strip of columns of all the rows, and writes their sums."""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(
            rows + row * WIDTH + column[None, :], mask=(row < count) & (column[None, :] < WIDTH), other=0.0
        )
    tl.store(out + column, tl.sum(total, 0), mask=column < WIDTH)


_LAUNCHER = Launcher(add_rows)


def summed(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """rows: contiguous fp32 [programs, D]."""
    count, width = rows.shape
    out = rows.new_empty(width, dtype=dtype)
    _LAUNCHER.launch(rows.device, (-(-width // COLUMNS), 1, 1), WARPS, (rows, out), (count, width, ROWS, COLUMNS))
    return out
