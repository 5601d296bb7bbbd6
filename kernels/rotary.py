"""Each head's RMS norm and its rotary embedding, in one pass each way. fastfeed/models/ops/rotary.py has the reference.

The norms and the keys are optional, and so are the values, which are only copied. Both directions write each token's
heads side by side, as a merged matmul wants its gradient. They move 128 bits at a time if each stride is a multiple
of 16.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fastfeed.backends.operands import Norm
from fastfeed.kernels.launching import Launcher
from fastfeed.kernels.sums import summed
from fastfeed.kernels.tiling import LEAST_TILE, PROGRAMS, WARP_VALUES, load_wide

SUMMING_PROGRAMS = 4 * PROGRAMS  # each writes its own sums for the norms' weights, and has a quarter of a norm's warps


@triton.jit
def _halves(head: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return load_wide(head, mask), load_wide(head + HALF, mask)


@triton.jit
def _standardised(low: tl.tensor, high: tl.tensor, mask: tl.tensor, eps: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    factor = tl.where(mask, tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / (2 * HALF) + eps), 0.0)
    return low * factor, high * factor, factor


@triton.jit
def _heads(
    source: tl.tensor,
    head_stride: tl.tensor,
    unnormed: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    angles: tl.tensor,
    sums: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tl.tuple:
    """Maps one token's heads of one kind. Given `unnormed`, the norm's input, `source` is a gradient.

    Returns `sums`, which have then gained these heads' share of the gradient of each half of the weight.
    """
    low_sums, high_sums = sums
    column = tl.arange(0, COLUMNS)[None, :]
    if weight is not None:
        low_scale, high_scale = _halves(weight + column, column < HALF, HALF)
        low_scale, high_scale = low_scale + OFFSET, high_scale + OFFSET
    for first in range(0, HEADS, ROWS):
        head = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        mask = (head < HEADS) & (column < HALF)
        low, high = _halves(source + head * head_stride + column, mask, HALF)
        if weight is not None and unnormed is None:
            low, high, _ = _standardised(low, high, mask, eps, HALF)
            low, high = low * low_scale, high * high_scale
        if angles is not None:
            low, high = low * angles[0] - high * angles[2], high * angles[1] + low * angles[3]
        if unnormed is not None:
            low_y, high_y = _halves(unnormed + head * 2 * HALF + column, mask, HALF)
            low_y, high_y, factor = _standardised(low_y, high_y, mask, eps, HALF)
            low_sums += low * low_y
            high_sums += high * high_y
            low, high = low * low_scale, high * high_scale
            along = tl.sum(low * low_y + high * high_y, 1)[:, None] / (2 * HALF)
            low, high = (low - low_y * along) * factor, (high - high_y * along) * factor
        tl.store(out + head * 2 * HALF + column, low, mask=mask)
        tl.store(out + head * 2 * HALF + HALF + column, high, mask=mask)
    return low_sums, high_sums


@triton.jit
def _store_sums(out: tl.tensor, sums: tl.tensor, HALF: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    column = tl.arange(0, COLUMNS)
    tl.store(out + column, tl.sum(sums[0], 0), mask=column < HALF)
    tl.store(out + HALF + column, tl.sum(sums[1], 0), mask=column < HALF)


@triton.jit(do_not_specialize=["count", "tokens", "length", "angle_rows"])
def rotate_heads(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    unnormed_query: tl.tensor,
    unnormed_key: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    out: tl.tensor,
    sums: tl.tensor,
    query_row_stride: tl.tensor,
    query_head_stride: tl.tensor,
    query_token_stride: tl.tensor,
    key_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_token_stride: tl.tensor,
    value_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    unnormed_query_stride: tl.tensor,
    unnormed_key_stride: tl.tensor,
    count: tl.int32,
    tokens: tl.int32,
    length: tl.int32,
    angle_rows: tl.int32,
    eps: tl.float32,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OFFSET: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """For each of its tokens, a program reads the angles, and then reads and writes each head once.

    With norms, backward also reads their inputs, and sums the gradients of their weights in its row of `sums`.
    """
    WIDTH: tl.constexpr = 2 * HALF
    column = tl.arange(0, COLUMNS)[None, :]
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    query_sums, key_sums = (zeros, zeros), (zeros, zeros)
    first = tl.program_id(0) * tokens
    for step in range(tl.minimum(tokens, count - first)):
        token = first + step
        row, place, at = (token // length).to(tl.int64), (token % length).to(tl.int64), token.to(tl.int64)
        angle = (token % angle_rows).to(tl.int64) * WIDTH + column
        low_cos, high_cos = _halves(cos + angle, column < HALF, HALF)
        low_sin, high_sin = _halves(sin + angle, column < HALF, HALF)
        angles = (low_cos, high_cos, -high_sin, -low_sin) if BACKWARD else (low_cos, high_cos, low_sin, high_sin)

        heads = out + at * (QUERY_HEADS + KEY_HEADS + VALUE_HEADS) * WIDTH
        source = query + row * query_row_stride + place * query_token_stride
        unnormed = None if unnormed_query is None else unnormed_query + at * unnormed_query_stride
        query_sums = _heads(
            source, query_head_stride, unnormed, query_weight, heads, angles, query_sums, eps,
            QUERY_HEADS, HALF, ROWS, COLUMNS, OFFSET,
        )  # fmt: skip
        heads += QUERY_HEADS * WIDTH
        if key is not None:
            source = key + row * key_row_stride + place * key_token_stride
            unnormed = None if unnormed_key is None else unnormed_key + at * unnormed_key_stride
            key_sums = _heads(
                source, key_head_stride, unnormed, key_weight, heads, angles, key_sums, eps,
                KEY_HEADS, HALF, ROWS, COLUMNS, OFFSET,
            )  # fmt: skip
        if value is not None:
            heads += KEY_HEADS * WIDTH
            source = value + row * value_row_stride + place * value_token_stride
            _heads(
                source, value_head_stride, None, None, heads, None, key_sums, eps,
                VALUE_HEADS, HALF, ROWS, COLUMNS, OFFSET,
            )  # fmt: skip
    if sums is not None:
        sums += tl.program_id(0) * (1 if key is None else 2) * WIDTH
        _store_sums(sums, query_sums, HALF, COLUMNS)
        if key is not None:
            _store_sums(sums + WIDTH, key_sums, HALF, COLUMNS)


_ROTATE = Launcher(rotate_heads)


@functools.cache
def _tile(heads: int, width: int) -> tuple[int, int]:
    columns = triton.next_power_of_2(width // 2)
    return min(triton.next_power_of_2(heads), max(LEAST_TILE // columns, 1)), columns


def _launch(
    heads: Sequence[torch.Tensor],
    cos: torch.Tensor,
    sin: torch.Tensor,
    norms: Sequence[Norm],
    dtype: torch.dtype,
    unnormed: Sequence[torch.Tensor] | None,
    sums_dtype: torch.dtype | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`unnormed` is None in forward, and empty in a backward without norms."""
    query = heads[0]
    key, value = (*heads[1:], None, None)[:2]
    rows, query_heads, length, width = query.shape
    counts = query_heads, 0 if key is None else key.shape[1], 0 if value is None else value.shape[1]
    total = sum(counts) * width
    shape, strides = (rows, sum(counts), length, width), (length * total, width, total, 1)
    out = torch.empty_strided(shape, strides, dtype=dtype, device=query.device)

    tokens = -(-rows * length // SUMMING_PROGRAMS) if sums_dtype else 1
    programs = -(-rows * length // tokens)
    sums = query.new_empty((programs, len(norms) * width), dtype=torch.float32) if sums_dtype else None
    heads_a_tile, columns = _tile(query_heads, width)
    warps = max(heads_a_tile * columns // WARP_VALUES, 1)
    weights = (norms[0].weight, norms[-1].weight) if norms else (None, None)
    eps, offset = (norms[0].eps, norms[0].offset) if norms else (0.0, 0.0)
    scalars = (
        *query.stride()[:3],
        *((0, 0, 0) if key is None else key.stride()[:3]),
        *((0, 0, 0) if value is None else value.stride()[:3]),
        *((unnormed[0].stride(2), unnormed[-1].stride(2)) if unnormed else (0, 0)),
        *(rows * length, tokens, length, cos.numel() // width, eps),
        *(*counts, width // 2, heads_a_tile, columns, offset, unnormed is not None),
    )
    tensors = (
        query,
        key,
        value,
        *((unnormed[0], unnormed[-1]) if unnormed else (None, None)),
        *weights,
        cos,
        sin,
        out,
        sums,
    )
    _ROTATE.launch(query.device, (programs, 1, 1), warps, tensors, scalars)
    return out, summed(sums, sums_dtype) if sums is not None and sums_dtype else None


def forward(
    heads: Sequence[torch.Tensor], cos: torch.Tensor, sin: torch.Tensor, norms: Sequence[Norm], dtype: torch.dtype
) -> torch.Tensor:
    return _launch(heads, cos, sin, norms, dtype, None, None)[0]


def backward(
    d_heads: Sequence[torch.Tensor],
    cos: torch.Tensor,
    sin: torch.Tensor,
    norms: Sequence[Norm],
    dtype: torch.dtype,
    unnormed: Sequence[torch.Tensor],
    sums_dtype: torch.dtype | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return _launch(d_heads, cos, sin, norms, dtype, unnormed, sums_dtype)
