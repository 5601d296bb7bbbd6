"""Compute a mixture's order on a GPU. fastfeed/feed/mixing.py explains it, and has its reference."""

import torch
import triton
import triton.language as tl

from fastfeed import constants
from fastfeed.backends.devices import launch_on
from fastfeed.backends.operands import Blend, Block
from fastfeed.kernels.order import FILLER, UNSHUFFLED, avalanche, permute

LIMB = tl.constexpr(constants.LIMB)
LOW_LIMB = tl.constexpr((1 << constants.LIMB) - 1)
HALF = tl.constexpr(1 << 2 * constants.LIMB - 1)


@triton.jit
def _taken(positions: tl.tensor, share: tl.tensor) -> tl.tensor:
    low = positions & LOW_LIMB
    high = positions >> LIMB
    carry = (low * (share & LOW_LIMB) + HALF) >> LIMB
    return high * (share >> LIMB) + ((high * (share & LOW_LIMB) + low * (share >> LIMB) + carry) >> LIMB)


@triton.jit(do_not_specialize=["count", "last_phase", "key", "before", "samples", "first", "rows", "stride", "end"])
def interleave_rows(
    out: tl.tensor,
    sources: tl.tensor,
    starts: tl.tensor,
    shares: tl.tensor,
    drawn: tl.tensor,
    count: tl.int64,
    last_phase: tl.int64,
    key: tl.int64,
    before: tl.int64,
    samples: tl.int64,
    first: tl.int64,
    rows: tl.int64,
    stride: tl.int64,
    end: tl.int64,
) -> None:
    """One program writes one row's sample, or FILLER: 8 bytes. It reads 48, and 8 for each of `count` sources."""
    cell = tl.program_id(0)
    rows = rows.to(tl.int32)
    position = first.to(tl.int64) + (cell // rows).to(tl.int64) * stride + cell % rows
    is_real = position < end
    left = before + tl.minimum(position, samples.to(tl.int64) - 1)
    phase = last_phase.to(tl.int64)
    while tl.load(starts + phase) > left:
        phase -= 1
    left -= tl.load(starts + phase)

    entry = phase * count
    share = tl.load(shares + entry)
    while _taken(left + 1, share) == _taken(left, share):  # the last source takes every position that is left
        left -= _taken(left, share)
        entry += 1
        share = tl.load(shares + entry)
    row = tl.load(drawn + entry) + _taken(left, share)

    source = sources + (entry - phase * count) * 4
    size = tl.load(source + 1)
    passes = row // size
    x = row - passes * size
    if key != UNSHUFFLED:
        bits = tl.load(source + 2)
        source_key = tl.load(source + 3)
        low = avalanche((source_key ^ passes).to(tl.uint32))
        high = avalanche(low ^ (source_key >> 32).to(tl.uint32)) >> 1
        pass_key = (high.to(tl.int64) << 32) | low.to(tl.int64)
        x = permute(x, pass_key, bits)
        while x >= size:
            x = permute(x, pass_key, bits)
    tl.store(out + cell, tl.where(is_real, tl.load(source) + x, FILLER))


def interleave(block: Block, blend: Blend) -> torch.Tensor:
    out = blend.starts.new_empty((block.steps, block.rows))
    phases, count = blend.shares.shape
    place = block.epoch * block.samples, block.samples, block.first, block.rows, block.stride, block.end
    with launch_on(out.device):
        interleave_rows[(out.numel(),)](out, *blend.tensors, count, phases - 1, block.key, *place, num_warps=1)
    return out
