"""Compute the shuffle on a GPU. fastfeed/feed/permutation.py explains it, and has its reference."""

import torch
import triton
import triton.language as tl

from fastfeed import constants
from fastfeed.backends.devices import launch_on
from fastfeed.backends.operands import Block

ROUNDS = tl.constexpr(constants.ROUNDS)
FIRST_MULTIPLIER = tl.constexpr(constants.MULTIPLIERS[0])
SECOND_MULTIPLIER = tl.constexpr(constants.MULTIPLIERS[1])
FILLER = tl.constexpr(constants.FILLER)
UNSHUFFLED = tl.constexpr(constants.UNSHUFFLED)


@triton.jit
def avalanche(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * FIRST_MULTIPLIER
    x = (x ^ (x >> 15)) * SECOND_MULTIPLIER
    return x ^ (x >> 15)


@triton.jit
def permute(x: tl.tensor, key: tl.tensor, bits: tl.tensor) -> tl.tensor:
    low_bits = bits // 2
    low_mask = ((1 << low_bits) - 1).to(tl.uint32)
    high_mask = ((1 << (bits - low_bits)) - 1).to(tl.uint32)
    high = (x >> low_bits).to(tl.uint32)
    low = x.to(tl.uint32) & low_mask
    key_low = key.to(tl.uint32)
    key_high = (key >> 32).to(tl.uint32)
    for index in tl.static_range(0, ROUNDS, 2):
        high ^= avalanche(low ^ avalanche(avalanche(key_low + index) ^ key_high)) & high_mask
        low ^= avalanche(high ^ avalanche(avalanche(key_low + (index + 1)) ^ key_high)) & low_mask
    return (high.to(tl.int64) << low_bits) | low.to(tl.int64)


# Triton compiles again when an integer argument turns 1 or a multiple of 16, unless it is listed like this.
@triton.jit(do_not_specialize=["bits", "key", "samples", "first", "rows", "stride", "end"])
def order_rows(
    out: tl.tensor,
    bits: tl.int64,
    key: tl.int64,
    samples: tl.int64,
    first: tl.int64,
    rows: tl.int64,
    stride: tl.int64,
    end: tl.int64,
) -> None:
    """One program writes one row's sample, or FILLER: 8 bytes. It reads nothing."""
    row = tl.program_id(0)
    bits = bits.to(tl.int64)
    key = key.to(tl.int64)
    rows = rows.to(tl.int32)
    x = first.to(tl.int64) + (row // rows).to(tl.int64) * stride + row % rows
    is_real = x < end
    x = tl.minimum(x, samples.to(tl.int64) - 1)
    if is_real & (key != UNSHUFFLED):  # filler never walks: its cycle may hold no sample at all
        x = permute(x, key, bits)
        while x >= samples:
            x = permute(x, key, bits)
    tl.store(out + row, tl.where(is_real, x, FILLER))


def shuffle(block: Block, device: torch.device) -> torch.Tensor:
    out = torch.empty((block.steps, block.rows), dtype=torch.int64, device=device)
    with launch_on(device):
        order_rows[(out.numel(),)](
            out, block.bits, block.key, block.samples, block.first, block.rows, block.stride, block.end, num_warps=1
        )
    return out
