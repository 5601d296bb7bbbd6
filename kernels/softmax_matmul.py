"""The head's matmul with the softmax folded into its epilogue. fastfeed/loss/folded.py has the reference.

bf16 has fp32's range, so a row needs no maximum: the matmul writes exp(logit - the target's logit) straight from its
fp32 accumulator, and sums it. The logits are never stored or rounded. If a sum passes LARGEST_SUM, a second launch of
the matmul writes each tile again, divided by a power of two. Otherwise that launch returns at once.

Rows are a multiple of 16 wide and start on 16-byte boundaries, as the tensor memory accelerator needs.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fastfeed.backends.devices import launch_on
from fastfeed.backends.operands import Folded
from fastfeed.kernels.launching import Launcher

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
LARGEST_SUM = tl.constexpr(2.0**50)  # a loss of 35. Far above it, a row's share of the gradient would underflow
SMALLEST_SUM = tl.constexpr(2.0**-100)  # a sum above this does not round to 0 in bf16
BAND = tl.constexpr(16)  # tiles down the rows that are finished first, so that each tile of the head is read from L2
ROWS = tl.constexpr(16)  # rows for each program of the two small kernels
LANES = tl.constexpr(256)


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    stages: int
    warps: int


LARGE = Tiles(128, 256, 64, 3, 8)  # the fastest on an H100 and an H200. It takes 208 KB of shared memory
SMALL = Tiles(128, 128, 64, 2, 8)  # for the 99 KB of sm_120


@triton.jit(do_not_specialize=["count", "vocab", "ignore_index"], do_not_specialize_on_alignment=["targets"])
def target_logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    offsets: tl.tensor,
    overflowed: tl.tensor,
    count: tl.int32,
    vocab: tl.int32,
    ignore_index: tl.int64,
    depth: tl.int32,
) -> None:
    """One program writes the target's logit for ROWS rows, or infinity where the target is ignored or unknown."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    target = tl.load(targets + row, mask=row < count, other=-1)
    counts = (target != ignore_index) & (target >= 0) & (target < vocab)
    total = tl.zeros((ROWS, LANES), tl.float32)
    for start in range(0, depth, LANES):
        column = start + tl.arange(0, LANES)[None, :]
        mask = counts[:, None] & (column < depth)
        x = tl.load(hidden + row[:, None] * depth + column, mask=mask, other=0.0).to(tl.float32)
        total += x * tl.load(weight + target[:, None] * depth + column, mask=mask, other=0.0).to(tl.float32)
    tl.store(offsets + row, tl.where(counts, tl.sum(total, 1) * LOG2_E, float("inf")), mask=row < count)
    if tl.program_id(0) == 0:
        tl.store(overflowed, 0)


@triton.jit(do_not_specialize=["count", "vocab", "depth"], do_not_specialize_on_alignment=["targets"])
def exp_matmul(
    hidden: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    targets: tl.tensor,
    offsets: tl.tensor,
    sums: tl.tensor,
    shifts: tl.tensor,
    overflowed: tl.tensor,
    count: tl.int32,
    vocab: tl.int32,
    depth: tl.int32,
    PROGRAMS: tl.constexpr,
) -> None:
    """Each program multiplies every PROGRAMS-th tile, and writes its powers, with 0 at the target, and their row sums.

    The first three are tensor descriptors. With `shifts`, this is the second launch, and writes each tile's exponent.
    """
    M: tl.constexpr = hidden.block_shape[0]
    K: tl.constexpr = hidden.block_shape[1]
    N: tl.constexpr = weight.block_shape[0]
    down, across = tl.cdiv(count, M), tl.cdiv(vocab, N)
    if shifts is not None:  # noqa: SIM102 (the first is decided when it compiles)
        if tl.load(overflowed) == 0:
            return
    for tile in tl.range(tl.program_id(0), down * across, PROGRAMS, flatten=True):
        top = tile // (BAND * across) * BAND
        height = tl.minimum(down - top, BAND)
        i, j = top + tile % (BAND * across) % height, tile % (BAND * across) // height
        logits = tl.zeros((M, N), tl.float32)
        for k in range(0, depth, K):
            logits = tl.dot(hidden.load([i * M, k]), weight.load([j * N, k]).T, logits)

        row, column = i * M + tl.arange(0, M), j * N + tl.arange(0, N)[None, :]
        offset = tl.load(offsets + row, mask=row < count, other=float("inf"))[:, None]
        target = tl.load(targets + row, mask=row < count, other=0).to(tl.int32)[:, None]
        is_other = (column < vocab) & (column != target)
        exponents = logits * LOG2_E - offset
        place = j.to(tl.int64) * count + row
        if shifts is not None:
            is_other &= offset != float("inf")  # an ignored row may hold NaN
            shift = tl.ceil(tl.maximum(tl.max(tl.where(is_other, exponents, 0.0), 1), 0.0))
            tl.store(shifts + place, shift, mask=row < count)
            exponents -= shift[:, None]
        powers = tl.where(is_other, tl.exp2(exponents), 0.0)
        total = tl.sum(powers, 1)
        tl.store(sums + place, total, mask=row < count)
        if shifts is None:
            tl.store(overflowed + 0 * row, 1, mask=~(total <= LARGEST_SUM))
        if out is not None:
            out.store([i * M, j * N], powers.to(tl.bfloat16))


@triton.jit(
    do_not_specialize=["count", "vocab", "ignore_index"],
    do_not_specialize_on_alignment=["targets", "weights", "losses", "shares"],
)
def row_losses(
    out: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    sums: tl.tensor,
    shifts: tl.tensor,
    overflowed: tl.tensor,
    losses: tl.tensor,
    shares: tl.tensor,
    count: tl.int32,
    vocab: tl.int32,
    ignore_index: tl.int64,
    width: tl.int32,
    N: tl.constexpr,
) -> None:
    """One program adds up the sums of ROWS rows, and writes their losses, their shares, and `out` at their targets."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = row < count
    across = tl.cdiv(vocab, N)
    is_shifted = tl.load(overflowed) != 0
    top = tl.zeros((ROWS,), tl.float32)  # the row's values are divided by 2 ** top
    others = tl.zeros((ROWS,), tl.float32)  # their sum, without the target's
    for first in range(0, across, LANES):
        j = first + tl.arange(0, LANES).to(tl.int64)[:, None]
        mask = (j < across) & inside[None, :]
        shift = tl.load(shifts + j * count + row[None, :], mask=mask & is_shifted, other=0.0)
        higher = tl.maximum(top, tl.max(shift, 0))
        parts = tl.load(sums + j * count + row[None, :], mask=mask, other=0.0)
        others = others * tl.exp2(top - higher) + tl.sum(parts * tl.exp2(shift - higher[None, :]), 0)
        top = higher

    target = tl.load(targets + row, mask=inside, other=-1)
    counted = target != ignore_index
    known = (target >= 0) & (target < vocab)
    total = tl.exp2(-top) + others
    # Near 1, the total has lost most of `others`. The ratio puts it back.
    near_one = tl.where(total == 1, others, tl.log(total) * (others / (total - 1)))
    loss = tl.where(top == 0, near_one, top * LN_2 + tl.log(total))
    tl.store(losses + row, tl.where(counted, tl.where(known, loss, float("nan")), 0.0), mask=inside)
    if out is not None:
        # The target's value is the row's largest, so the share takes up its rounding.
        rounded = others.to(tl.bfloat16).to(tl.float32)
        share = tl.where(others > SMALLEST_SUM, others / rounded, 1.0) / total
        if weights is not None:
            share *= tl.load(weights + row, mask=inside, other=0.0)
        tl.store(shares + row, tl.where(counted, tl.where(known, share, float("nan")), 0.0), mask=inside)
        if tl.max(top) > 0:
            for tile in range(across):
                factor = tl.exp2(tl.load(shifts + tile * count.to(tl.int64) + row, mask=inside, other=0.0) - top)
                column = tile * N + tl.arange(0, N)[None, :]
                at, within = out + row[:, None] * width + column, inside[:, None] & (column < width)
                tl.store(at, tl.load(at, mask=within).to(tl.float32) * factor[:, None], mask=within)
            tl.debug_barrier()
        tl.store(out + row * width + target, -rounded, mask=counted & known)


_TARGETS, _LOSSES = map(Launcher, (target_logits, row_losses))


@functools.cache
def _tiles_for(device: torch.device) -> tuple[Tiles, int]:
    """Returns the tiles and the number of programs, which is one for each multiprocessor."""
    properties = torch.cuda.get_device_properties(device)
    return SMALL if properties.major > 11 else LARGE, properties.multi_processor_count


def run(rows: Folded) -> None:
    device = rows.hidden.device
    (count, depth), vocab = rows.hidden.shape, rows.vocab
    tiles, programs = _tiles_for(device)
    across = -(-vocab // tiles.columns)
    offsets = rows.losses.new_empty(count)
    sums = offsets.new_empty((across, count))
    shifts = torch.empty_like(sums)
    overflowed = offsets.new_empty(1, dtype=torch.int32)
    grid = -(-count // ROWS.value), 1, 1
    sizes = count, vocab, rows.ignore_index

    _TARGETS.launch(device, grid, 4, (rows.hidden, rows.weight, rows.targets, offsets, overflowed), (*sizes, depth))
    operands = (
        TensorDescriptor.from_tensor(rows.hidden, [tiles.rows, tiles.depth]),
        TensorDescriptor.from_tensor(rows.weight, [tiles.columns, tiles.depth]),
        None if rows.out is None else TensorDescriptor.from_tensor(rows.out, [tiles.rows, tiles.columns]),
    )
    multiply = exp_matmul[(min(programs, -(-count // tiles.rows) * across),)]
    options = {"PROGRAMS": programs, "num_warps": tiles.warps, "num_stages": tiles.stages}
    with launch_on(device):
        for exponents in (None, shifts):
            multiply(*operands, rows.targets, offsets, sums, exponents, overflowed, count, vocab, depth, **options)
    tensors = rows.out, rows.targets, rows.weights, sums, shifts, overflowed, rows.losses, rows.shares
    _LOSSES.launch(device, grid, 4, tensors, (*sizes, 0 if rows.out is None else rows.out.shape[1], tiles.columns))
