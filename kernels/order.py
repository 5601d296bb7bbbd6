"""fastfeed/order.py for the GPU: device functions that the gather kernels inline."""

import triton
import triton.language as tl

from fastfeed import order

ROUNDS = tl.constexpr(order.ROUNDS)
FIRST_MULTIPLIER = tl.constexpr(order.MULTIPLIERS[0])
SECOND_MULTIPLIER = tl.constexpr(order.MULTIPLIERS[1])
FILLER = tl.constexpr(order.FILLER)
UNSHUFFLED = tl.constexpr(order.UNSHUFFLED)

# Triton compiles again when an integer argument turns 1 or a multiple of 16, unless it is listed like this.
BLOCK_ARGUMENTS = ["bits", "key", "samples", "first", "rows", "stride", "end"]


def block_arguments(block: order.Block) -> list[int]:
    return [getattr(block, name) for name in BLOCK_ARGUMENTS]


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * FIRST_MULTIPLIER
    x = (x ^ (x >> 15)) * SECOND_MULTIPLIER
    return x ^ (x >> 15)


@triton.jit
def _permute(x: tl.tensor, key: tl.tensor, bits: tl.tensor) -> tl.tensor:
    low_bits = bits // 2
    low_mask = ((1 << low_bits) - 1).to(tl.uint32)
    high_mask = ((1 << (bits - low_bits)) - 1).to(tl.uint32)
    high = (x >> low_bits).to(tl.uint32)
    low = x.to(tl.uint32) & low_mask
    key_low, key_high = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    for index in tl.static_range(0, ROUNDS, 2):
        high ^= mix(low ^ mix(mix(key_low + index) ^ key_high)) & high_mask
        low ^= mix(high ^ mix(mix(key_low + (index + 1)) ^ key_high)) & low_mask
    return (high.to(tl.int64) << low_bits) | low.to(tl.int64)


@triton.jit
def sample_in_row(
    row: tl.tensor,
    bits: tl.tensor,
    key: tl.tensor,
    samples: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    end: tl.tensor,
) -> tl.tensor:
    """The sample in one row of a block, or FILLER. Filler never walks: its cycle may hold no sample at all."""
    bits, key, rows = bits.to(tl.int64), key.to(tl.int64), rows.to(tl.int32)
    x = first.to(tl.int64) + (row // rows).to(tl.int64) * stride + row % rows
    real = x < end
    x = tl.minimum(x, samples.to(tl.int64) - 1)
    if real & (key != UNSHUFFLED):
        x = _permute(x, key, bits)
        while x >= samples:
            x = _permute(x, key, bits)
    return tl.where(real, x, FILLER)
