"""A branch's bias and dropout, its residual add, the next norm and that norm's cast, in one pass each way.

fastfeed/models/ops/norm.py has the reference. Each part is optional. All tensors are contiguous, and move 128 bits at a
time if their width is a multiple of 8.
"""

import torch
import triton
import triton.language as tl

from fastfeed import constants
from fastfeed.backends.operands import Branch, Norm, NormGradients
from fastfeed.kernels.launching import Launcher
from fastfeed.kernels.order import avalanche
from fastfeed.kernels.sums import summed
from fastfeed.kernels.tiling import PROGRAMS, Tiling, load_wide, tile_rows, tiling

UNUSED_BITS = tl.constexpr(32 - constants.DROPOUT_BITS)


@triton.jit
def dropped(
    x: tl.tensor, seed: tl.tensor, row: tl.tensor, column: tl.tensor, threshold: tl.tensor, gain: tl.tensor
) -> tl.tensor:
    """The mask is a function of the seed and the place, so backward makes it again and none is stored."""
    first = avalanche(avalanche(row.to(tl.uint32)) ^ seed.to(tl.uint32))
    second = avalanche(avalanche(row.to(tl.uint32) ^ (seed >> 32).to(tl.uint32)) + 1)
    bits = avalanche(avalanche(column.to(tl.uint32) + first) ^ second)
    return x * tl.where((bits >> UNUSED_BITS).to(tl.int32) >= threshold, gain, 0.0)


@triton.jit
def _mean(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(x, 1)[:, None] / WIDTH


@triton.jit
def _standardised(
    x: tl.tensor, mask: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, CENTRES: tl.constexpr
) -> tl.tuple:
    """Returns the normalised rows and their factors. Both are 0 in rows past the end, even if eps is 0."""
    if CENTRES:
        x = tl.where(mask, x - _mean(x, WIDTH), 0.0)
    factor = tl.where(mask, tl.rsqrt(_mean(x * x, WIDTH) + eps), 0.0)
    return x * factor, factor


@triton.jit(do_not_specialize=["count", "tiles", "threshold"])
def add_norm_forward(
    stream: tl.tensor,
    output: tl.tensor,
    branch_bias: tl.tensor,
    seed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    count: tl.int64,
    tiles: tl.int32,
    threshold: tl.int32,
    gain: tl.float32,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CENTRES: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """For each of its rows, a program reads `stream` and `output`, and writes their sum `total` and its norm."""
    column = tl.arange(0, COLUMNS)[None, :]
    in_row = column < WIDTH
    if branch_bias is not None:
        branch_shift = load_wide(branch_bias + column, in_row)
    if seed is not None:
        key = tl.load(seed)
    if weight is not None:
        scale = load_wide(weight + column, in_row) + OFFSET
    if bias is not None:
        shift = load_wide(bias + column, in_row)
    for tile in range(tiles):
        row = tile_rows(tile, tiles, ROWS)
        at = row * WIDTH + column
        mask = (row < count) & in_row
        x = load_wide(stream + at, mask)
        if output is not None:
            branch = load_wide(output + at, mask)
            if branch_bias is not None:
                branch += branch_shift
            if seed is not None:
                branch = dropped(branch, key, row, column, threshold, gain)
            rounded = (x + branch).to(total.dtype.element_ty)
            tl.store(total + at, rounded, mask=mask)
            x = rounded.to(tl.float32)  # backward will see the rounded sum too
        if weight is not None:
            y = _standardised(x, mask, eps, WIDTH, CENTRES)[0] * scale
            if bias is not None:
                y += shift
            tl.store(normed + at, y, mask=mask)


@triton.jit
def _store_sums(sums: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    column = tl.arange(0, COLUMNS)
    tl.store(sums + column, tl.sum(tile, 0), mask=column < WIDTH)


@triton.jit(do_not_specialize=["count", "tiles", "threshold"])
def add_norm_backward(
    total: tl.tensor,
    d_total: tl.tensor,
    d_normed: tl.tensor,
    seed: tl.tensor,
    weight: tl.tensor,
    d_stream: tl.tensor,
    d_output: tl.tensor,
    sums: tl.tensor,
    count: tl.int64,
    tiles: tl.int32,
    threshold: tl.int32,
    gain: tl.float32,
    eps: tl.float32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CENTRES: tl.constexpr,
    OFFSET: tl.constexpr,
    D_WEIGHT: tl.constexpr,
    D_BIAS: tl.constexpr,
    D_BRANCH_BIAS: tl.constexpr,
) -> None:
    """For each of its rows, a program reads `total` and both gradients, and writes those of the stream and the branch.

    It sums the wanted parameters' gradients over its own rows, side by side in its row of `sums`. Another kernel adds
    those rows: atomics would add in another order in each run.
    """
    column = tl.arange(0, COLUMNS)[None, :]
    in_row = column < WIDTH
    if seed is not None:
        key = tl.load(seed)
    if d_normed is not None:
        scale = load_wide(weight + column, in_row) + OFFSET
    d_weight = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_branch_bias = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tile in range(tiles):
        row = tile_rows(tile, tiles, ROWS)
        at = row * WIDTH + column
        mask = (row < count) & in_row
        if d_normed is None:
            d_x = load_wide(d_total + at, mask)
        else:
            y, factor = _standardised(load_wide(total + at, mask), mask, eps, WIDTH, CENTRES)
            upstream = load_wide(d_normed + at, mask)
            d_weight += upstream * y
            d_bias += upstream
            d_y = upstream * scale
            d_x = d_y - y * _mean(d_y * y, WIDTH)
            if CENTRES:
                d_x -= _mean(d_y, WIDTH)
            d_x *= factor
            if d_total is not None:
                d_x += load_wide(d_total + at, mask)
            tl.store(d_stream + at, d_x, mask=mask)
        if seed is not None:
            d_x = dropped(d_x, key, row, column, threshold, gain)
        if d_output is not None:
            tl.store(d_output + at, d_x, mask=mask)
        d_branch_bias += d_x
    if sums is not None:
        sums += tl.program_id(0) * ((D_WEIGHT + D_BIAS + D_BRANCH_BIAS) * WIDTH)
    if D_WEIGHT:
        _store_sums(sums, d_weight, WIDTH, COLUMNS)
    if D_BIAS:
        _store_sums(sums + D_WEIGHT * WIDTH, d_bias, WIDTH, COLUMNS)
    if D_BRANCH_BIAS:
        _store_sums(sums + (D_WEIGHT + D_BIAS) * WIDTH, d_branch_bias, WIDTH, COLUMNS)


_FORWARD = Launcher(add_norm_forward)
_BACKWARD = Launcher(add_norm_backward)


def _scalars(count: int, width: int, shape: Tiling, branch: Branch | None, norm: Norm | None) -> tuple[float, ...]:
    """Returns the arguments that both kernels take after their pointers."""
    threshold, gain = (branch.threshold, 1 / (1 - branch.dropout)) if branch else (0, 1.0)
    eps, centres, offset = (norm.eps, norm.centres, norm.offset) if norm else (0.0, False, 0.0)
    return count, shape.tiles, threshold, gain, eps, width, shape.rows, shape.columns, centres, offset


def forward(
    stream: torch.Tensor, output: torch.Tensor | None, branch: Branch | None, norm: Norm | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    width = stream.shape[-1]
    count = stream.numel() // width
    shape = tiling(count, width, 2 * PROGRAMS)
    total = None if output is None else torch.empty_like(stream, dtype=torch.promote_types(stream.dtype, output.dtype))
    normed = torch.empty_like(stream, dtype=norm.dtype) if norm else None
    branch_bias, seed = (branch.bias, branch.seed) if branch else (None, None)
    weight, bias = (norm.weight, norm.bias) if norm else (None, None)
    tensors = stream, output, branch_bias, seed, weight, bias, total, normed
    scalars = _scalars(count, width, shape, branch, norm)
    _FORWARD.launch(stream.device, (shape.programs, 1, 1), shape.warps, tensors, scalars)
    return stream if total is None else total, normed


def backward(
    total: torch.Tensor | None,
    d_total: torch.Tensor | None,
    d_normed: torch.Tensor | None,
    branch: Branch | None,
    norm: Norm | None,
    wanted: tuple[bool, bool, bool],
    sums_dtype: torch.dtype,
) -> NormGradients:
    d_stream = d_total if total is None else torch.empty_like(total)
    assert d_stream is not None
    seed = branch.seed if branch else None
    d_output = None
    if branch and (seed is not None or branch.dtype != d_stream.dtype):
        d_output = torch.empty_like(d_stream, dtype=branch.dtype)

    width = d_stream.shape[-1]
    count = d_stream.numel() // width
    shape = tiling(count, width)
    planes = sum(wanted)
    sums = None
    if planes:
        sums = d_stream.new_empty((shape.programs, planes * width), dtype=torch.float32)
    tensors = total, d_total, d_normed, seed, norm.weight if norm else None, d_stream, d_output, sums
    scalars = *_scalars(count, width, shape, branch, norm), *wanted
    _BACKWARD.launch(d_stream.device, (shape.programs, 1, 1), shape.warps, tensors, scalars)
    if branch and d_output is None:
        d_output = d_stream
    if sums is None:
        return NormGradients(d_stream, d_output, None, None, None)
    whole = summed(sums, sums_dtype)
    parts = iter([whole] if planes == 1 else whole.split_with_sizes([width] * planes))
    return NormGradients(d_stream, d_output, *[next(parts) if is_wanted else None for is_wanted in wanted])
