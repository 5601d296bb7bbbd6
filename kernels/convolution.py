"""A short causal convolution of each channel within documents. fastfeed/models/ops/convolution.py has the reference.

A row is one token's channels. The taps read neighbouring rows, which the cache serves. Rows may lie apart, and move 128
bits at a time if they start on 16-byte boundaries, and their stride is a multiple of 16.
"""

import torch
import triton
import triton.language as tl

from fastfeed.kernels.launching import Launcher
from fastfeed.kernels.sums import summed
from fastfeed.kernels.tiling import load_wide, strip_tiling, tile_rows


@triton.jit
def _place(places: tl.tensor, row: tl.tensor, count: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Returns how many tokens of its document come before each row, or -1 past the last row."""
    if places is None:
        place = tl.where(row < count, row.to(tl.int32) % length, -1)
    else:
        place = tl.load(places + row, mask=row < count, other=-1)
    return place


@triton.jit
def _taps(weight: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, TAPS: tl.constexpr) -> tl.tuple:
    """Returns the weights by their distance from the token."""
    taps: tl.tuple = ()
    for back in tl.static_range(TAPS):
        taps += (load_wide(weight + column * TAPS + (TAPS - 1 - back), column < WIDTH),)
    return taps


@triton.jit(do_not_specialize=["count", "length", "tiles"])
def convolve_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    places: tl.tensor,
    d_out: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    stride: tl.tensor,
    count: tl.int64,
    length: tl.int32,
    tiles: tl.int32,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SILU: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """In one strip of columns of its rows, a program reads `x` and writes `out`.

    Given `d_out`, `out` is the gradient before the SiLU, and the program's row of `sums` gets those of the weight and
    the bias. With TRANSPOSED the taps read later rows, which turns that gradient into the input's.
    """
    strip = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    column = strip[None, :]
    taps = _taps(weight, column, WIDTH, TAPS)
    shift = tl.zeros((ROWS, COLUMNS), tl.float32)
    totals: tl.tuple = ()
    for _ in tl.static_range(TAPS + 1):
        totals += (shift,)
    if bias is not None:
        shift += load_wide(bias + column, column < WIDTH)
    for tile in range(tiles):
        row = tile_rows(tile, tiles, ROWS)
        mask = (row < count) & (column < WIDTH)
        z = shift
        inputs: tl.tuple = ()
        for back in tl.static_range(TAPS):
            source = row + back if TRANSPOSED else row - back
            is_near = _place(places, source if TRANSPOSED else row, count, length) >= back
            inputs += (load_wide(x + source * stride + column, mask & is_near),)
            z += inputs[back] * taps[back]
        if d_out is None:
            if SILU:
                z /= 1 + tl.exp(-z)
        else:
            slope = 1.0
            if SILU:
                opening = 1 / (1 + tl.exp(-z))
                slope = opening * (1 + z * (1 - opening))
            z = slope * load_wide(d_out + row * WIDTH + column, mask)
            if sums is not None:
                added: tl.tuple = ()
                for back in tl.static_range(TAPS):
                    added += (totals[back] + z * inputs[back],)
                added += (totals[TAPS] + z,)
                totals = added
        tl.store(out + row * WIDTH + column, z, mask=mask)
    if sums is not None:
        sums += tl.program_id(0).to(tl.int64) * (TAPS + 1) * WIDTH
        for back in tl.static_range(TAPS):
            tl.store(sums + strip * TAPS + (TAPS - 1 - back), tl.sum(totals[back], 0), mask=strip < WIDTH)
        tl.store(sums + TAPS * WIDTH + strip, tl.sum(totals[TAPS], 0), mask=strip < WIDTH)


_CONVOLVE = Launcher(convolve_rows)


def forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    places: torch.Tensor | None,
    has_silu: bool,
    d_out: torch.Tensor | None = None,
    sums: torch.Tensor | None = None,
    is_transposed: bool = False,
) -> torch.Tensor:
    """The rows of `x` are evenly spaced. The last three arguments serve `backward`."""
    rows, length, width = x.shape
    out = x.new_empty(x.shape)
    shape = strip_tiling(rows * length, width)
    grid = shape.programs, -(-width // shape.columns), 1
    sizes = width if x.is_contiguous() else x.stride(1), rows * length, length, shape.tiles, width, weight.shape[1]
    scalars = *sizes, shape.rows, shape.columns, has_silu, is_transposed
    _CONVOLVE.launch(x.device, grid, shape.warps, (x, weight, bias, places, d_out, out, sums), scalars)
    return out


def backward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    places: torch.Tensor | None,
    has_silu: bool,
    d_out: torch.Tensor,
    sums_dtype: torch.dtype | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`d_out` is contiguous, and of the dtype of `x`."""
    rows, length, width = x.shape
    programs = strip_tiling(rows * length, width).programs
    sums = x.new_empty((programs, weight.numel() + width), dtype=torch.float32) if sums_dtype else None
    d_z = forward(x, weight, bias, places, has_silu, d_out, sums) if has_silu or sums_dtype else d_out
    d_x = forward(d_z, weight, None, places, False, is_transposed=True)
    return d_x, summed(sums, sums_dtype) if sums is not None and sums_dtype else None
