"""Quantize a matrix to fp8 row by row, and multiply it by a weight. fastfeed/models/linear/fp8.py has the reference.

Rows may lie apart. They move 128 bits at a time if they start on 16-byte boundaries.
"""

import functools

import torch
import triton
import triton.language as tl

from fastfeed import constants
from fastfeed.kernels.launching import Launcher
from fastfeed.kernels.tiling import MOST_WARPS, load_wide
from fastfeed.upstream.torch import scaled_matmul

LARGEST = tl.constexpr(constants.FP8_LARGEST)
SMALLEST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)
WIDEST = 32768  # values of a row that stay in registers. A longer row is read twice
WARP_VALUES = 1024  # 32 a thread, so that most of a row's loads are in flight together


@triton.jit(do_not_specialize=["count"])
def rows_to_fp8(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    count: tl.int64,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program reads one row, and writes its scale and its values over that. A NaN or an inf spoils the whole row."""
    row = tl.program_id(0).to(tl.int64)
    x += row * stride
    out += row * WIDTH
    column = tl.arange(0, COLUMNS)
    values = load_wide(x + column, (column < WIDTH) & (row < count))
    largest = tl.max(tl.abs(values))
    for start in range(COLUMNS, WIDTH, COLUMNS):
        largest = tl.maximum(largest, tl.max(tl.abs(load_wide(x + start + column, start + column < WIDTH))))
    scale = tl.maximum(largest / LARGEST, SMALLEST_SCALE)
    tl.store(scales + row, scale)
    inverse = 1 / scale
    tl.store(out + column, (values * inverse).to(tl.float8e4nv), mask=column < WIDTH)
    for start in range(COLUMNS, WIDTH, COLUMNS):
        inside = start + column < WIDTH
        tl.store(out + start + column, (load_wide(x + start + column, inside) * inverse).to(tl.float8e4nv), mask=inside)


_LAUNCHER = Launcher(rows_to_fp8)


@functools.cache
def _tile(width: int) -> tuple[int, int]:
    columns = min(triton.next_power_of_2(width), WIDEST)
    return columns, min(max(columns // WARP_VALUES, 1), MOST_WARPS)


def quantize(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    count, width = rows.shape
    values = rows.new_empty((count, width), dtype=torch.float8_e4m3fn)
    scales = rows.new_empty((count, 1), dtype=torch.float32)
    columns, warps = _tile(width)
    _LAUNCHER.launch(rows.device, (count, 1, 1), warps, (rows, values, scales), (rows.stride(0), count, width, columns))
    return values, scales


def run(
    rows: torch.Tensor, weight: torch.Tensor, weight_scales: torch.Tensor, bias: torch.Tensor | None, is_forward: bool
) -> torch.Tensor:
    """Forward sums in the tensor cores' shorter accumulator. Backward does not, since its rows are longer."""
    values, scales = quantize(rows)
    return scaled_matmul(values, weight.T, scales, weight_scales.T, bias, is_forward)
