"""`activation(x + bias) * up * scales`, in one pass each way. fastfeed/models/ops/gate.py has the reference.

All but `x` are optional, and `scales`, which has one value for each row, needs `up`. The rows of `x` and `up` may lie
apart, as the halves of one projection do. They move 128 bits at a time if they start on 16-byte boundaries, and their
strides are multiples of 16. Their gradients are the halves of `d_x`, as a merged matmul wants them.
"""

import math

import torch
import triton
import triton.language as tl

from fastfeed.backends.operands import Activation
from fastfeed.kernels.launching import Launcher
from fastfeed.kernels.sums import summed
from fastfeed.kernels.tiling import load_for_rows, load_wide, strip_tiling, tile_rows

# GELU's (1 + tanh(u)) / 2 is sigmoid(2 * u), and 2 * u is LINEAR * x + CUBIC * x**3.
LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)
ROOT_HALF = tl.constexpr(math.sqrt(0.5))
DENSITY_AT_0 = tl.constexpr(1 / math.sqrt(2 * math.pi))  # of the normal distribution


@triton.jit
def _opening(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Returns the factor that the activation multiplies x by."""
    if ACTIVATION == "exact gelu":
        opening = 0.5 + 0.5 * tl.erf(x * ROOT_HALF)
    elif ACTIVATION == "gelu":
        opening = 1 / (1 + tl.exp(-x * (LINEAR + CUBIC * x * x)))
    else:
        opening = 1 / (1 + tl.exp(-x))
    return opening


@triton.jit
def _slope(x: tl.tensor, opening: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Returns the derivative of that factor."""
    if ACTIVATION == "exact gelu":
        slope = DENSITY_AT_0 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu":
        slope = opening * (1 - opening) * (LINEAR + 3 * CUBIC * x * x)
    else:
        slope = opening * (1 - opening)
    return slope


@triton.jit(do_not_specialize=["count", "tiles"])
def gate_forward(
    x: tl.tensor,
    bias: tl.tensor,
    up: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    up_stride: tl.tensor,
    count: tl.int64,
    tiles: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """In one strip of columns of its rows, a program reads `x` and `up`, and writes `out`."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    if bias is not None:
        shift = load_wide(bias + column, column < WIDTH)
    for tile in range(tiles):
        row = tile_rows(tile, tiles, ROWS)
        mask = (row < count) & (column < WIDTH)
        z = load_wide(x + row * x_stride + column, mask)
        if bias is not None:
            z += shift
        z *= _opening(z, ACTIVATION)
        if up is not None:
            z *= load_wide(up + row * up_stride + column, mask)
        if scales is not None:
            z *= load_for_rows(scales, tile, tiles, count, 1, ROWS)
        tl.store(out + row * WIDTH + column, z, mask=mask)


@triton.jit(do_not_specialize=["count", "tiles"])
def gate_backward(
    x: tl.tensor,
    bias: tl.tensor,
    up: tl.tensor,
    scales: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    bias_sums: tl.tensor,
    scale_sums: tl.tensor,
    x_stride: tl.tensor,
    up_stride: tl.tensor,
    count: tl.int64,
    tiles: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """A program reads `x`, `up` and `d_out`, and writes its rows of `d_x` and its own part of the two sums."""
    strip = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    column = strip[None, :]
    if bias is not None:
        shift = load_wide(bias + column, column < WIDTH)
    d_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(tiles):
        row = tile_rows(tile, tiles, ROWS)
        at = row * (WIDTH if up is None else 2 * WIDTH) + column
        mask = (row < count) & (column < WIDTH)
        z = load_wide(x + row * x_stride + column, mask)
        if bias is not None:
            z += shift
        opening = _opening(z, ACTIVATION)
        upstream = load_wide(d_out + row * WIDTH + column, mask)
        if up is not None:
            factor = load_wide(up + row * up_stride + column, mask)
            if scales is not None:
                d_scale = tl.sum(upstream * (z * opening) * factor, 1)[:, None]
                tl.store(scale_sums + tl.program_id(1) * count + row, d_scale, mask=row < count)
                upstream *= load_for_rows(scales, tile, tiles, count, 1, ROWS)
            tl.store(d_x + at + WIDTH, upstream * (z * opening), mask=mask)
            upstream *= factor
        d_z = upstream * (opening + z * _slope(z, opening, ACTIVATION))
        tl.store(d_x + at, d_z, mask=mask)
        d_bias += d_z
    if bias_sums is not None:
        tl.store(bias_sums + tl.program_id(0).to(tl.int64) * WIDTH + strip, tl.sum(d_bias, 0), mask=strip < WIDTH)


_FORWARD = Launcher(gate_forward)
_BACKWARD = Launcher(gate_backward)


def _launch(
    launcher: Launcher,
    activation: Activation,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    up: torch.Tensor | None,
    *others: torch.Tensor | None,
) -> None:
    """The rows of `x` are evenly spaced, and so are those of `up`."""
    width = x.shape[-1]
    count = x.numel() // width
    shape = strip_tiling(count, width)
    x_stride = width if x.is_contiguous() else x.stride(-2)
    up_stride = None if up is None else width if up.is_contiguous() else up.stride(-2)
    grid = shape.programs, -(-width // shape.columns), 1
    scalars = x_stride, up_stride, count, shape.tiles, width, shape.rows, shape.columns, activation.value
    launcher.launch(x.device, grid, shape.warps, (x, bias, up, *others), scalars)


def forward(
    activation: Activation,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    up: torch.Tensor | None,
    scales: torch.Tensor | None,
) -> torch.Tensor:
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    _launch(_FORWARD, activation, x, bias, up, scales, out)
    return out


def backward(
    activation: Activation,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    up: torch.Tensor | None,
    scales: torch.Tensor | None,
    d_out: torch.Tensor,
    bias_dtype: torch.dtype | None,
) -> tuple[torch.Tensor | None, ...]:
    """`d_out` is contiguous, and of the dtype of `x` and `up`. The bias gets a gradient if it is given a dtype."""
    width = x.shape[-1]
    d_x = torch.empty_like(d_out) if up is None else d_out.new_empty((*x.shape[:-1], 2 * width))
    count = x.numel() // width
    shape = strip_tiling(count, width)
    bias_sums = x.new_empty((shape.programs, width), dtype=torch.float32) if bias_dtype else None
    scale_sums = None if scales is None else x.new_empty((-(-width // shape.columns), count), dtype=torch.float32)
    _launch(_BACKWARD, activation, x, bias, up, scales, d_out, d_x, bias_sums, scale_sums)
    d_bias = summed(bias_sums, bias_dtype) if bias_sums is not None and bias_dtype else None
    return d_x, d_bias, None if scale_sums is None else scale_sums.sum(0)
