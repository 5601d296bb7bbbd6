"""The shuffle: a pure function (seed, epoch, position) -> sample, with no stored permutation.

A Feistel network permutes the integers below a power of two. One that lands past the last sample is fed through
again until it lands inside ("cycle walking"), which leaves a permutation of the samples.

Saved feed states depend on every constant here. kernels/order.py is the same function for the GPU.
"""

import hashlib
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import register_jitable

from fastfeed.backends import compiled

ROUNDS = 8
MIN_BITS = 8  # on a smaller domain the network reaches some orders far more often than others
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # both under 2^31, so that a 32-bit product never overflows an int64
LOW_32 = 0xFFFFFFFF
FILLER = -1  # stands for a sample in a row that only evens out the ranks
UNSHUFFLED = -1  # stands for a key
TABLE_BITS = 16  # up to here torch walks by look-up, since small domains need up to 255 rounds of walking


def hash_key(*values: int | str) -> int:
    """63 bits that depend on every value, so that (seed 0, epoch 1) is unrelated to (seed 1, epoch 0)."""
    digest = hashlib.blake2b(",".join(map(str, values)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class Block(NamedTuple):
    """The positions that one launch serves: `steps` batches of `rows` rows.

    Row r of step s has position `first + s * stride + r`, and is filler from position `end` on.
    A position before `end` but past the samples repeats the last one.
    """

    key: int
    samples: int
    first: int
    steps: int
    rows: int
    stride: int
    end: int
    salt: int = 0  # for what else is random in this epoch, shuffled or not

    @property
    def bits(self) -> int:
        return max(MIN_BITS, (self.samples - 1).bit_length())


@register_jitable
def mix(x: Any) -> Any:
    """A 32-bit avalanche. Like `_permute`, it takes ints, int64 tensors, or numba's int64."""
    x = (x ^ (x >> 16)) * MULTIPLIERS[0] & LOW_32
    x = (x ^ (x >> 15)) * MULTIPLIERS[1] & LOW_32
    return x ^ (x >> 15)


@register_jitable
def _round_key(key: int, index: int) -> int:
    return mix(mix((key + index) & LOW_32) ^ (key >> 32))


@register_jitable
def _round_keys(key: int) -> tuple[int, ...]:
    """One for each of ROUNDS. numba keeps a tuple in registers, and can build one only by spelling it out."""
    first = _round_key(key, 0), _round_key(key, 1), _round_key(key, 2), _round_key(key, 3)
    return (*first, _round_key(key, 4), _round_key(key, 5), _round_key(key, 6), _round_key(key, 7))


@register_jitable
def _permute(x: Any, keys: tuple[int, ...], bits: int) -> Any:
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    high, low = x >> low_bits, x & low_mask
    for index in range(0, ROUNDS, 2):
        high = high ^ (mix(low ^ keys[index]) & high_mask)
        low = low ^ (mix(high ^ keys[index + 1]) & low_mask)
    return (high << low_bits) | low


@compiled
def _walk(
    out: np.ndarray, bits: int, key: int, samples: int, first: int, steps: int, rows: int, stride: int, end: int
) -> int:
    """Fill `out` with a block's samples. Returns the longest walk."""
    for step in range(steps):
        for row in range(rows):
            position = first + step * stride + row
            out[step * rows + row] = min(position, samples - 1) if position < end else FILLER
    if key == UNSHUFFLED:
        return 0
    keys, longest = _round_keys(key), 1
    for at in range(len(out)):  # apart from the walks, so that it vectorizes
        out[at] = FILLER if out[at] == FILLER else _permute(out[at], keys, bits)
    for at in range(len(out)):
        walked = 1
        while out[at] >= samples:
            out[at], walked = _permute(out[at], keys, bits), walked + 1
        longest = max(longest, walked)
    return longest


def samples_on_host(block: Block) -> np.ndarray:
    """The sample in each of a block's rows, or FILLER: int64 [steps * rows]."""
    out = np.empty(block.steps * block.rows, np.int64)
    _walk(out, block.bits, *block[:-1])
    return out


def samples_with_torch(block: Block, device: torch.device) -> torch.Tensor:
    """`samples_on_host` on any device. The host works out how long the walk is, so it never has to ask the device."""
    index = torch.arange(block.steps * block.rows, device=device)
    position = block.first + index // block.rows * block.stride + index % block.rows
    filler = position >= block.end
    x = position.clamp(max=block.samples - 1).masked_fill(filler, 0)
    keys, small = _round_keys(block.key), block.bits <= TABLE_BITS
    longest = _walk(np.empty(len(index), np.int64), block.bits, *block[:-1])
    if longest and small:
        table = _permute(torch.arange(1 << block.bits, device=device), keys, block.bits)
    for walked in range(longest):
        moved = table[x] if small else _permute(x, keys, block.bits)
        x = torch.where(x >= block.samples, moved, x) if walked else moved
    return x.masked_fill(filler, FILLER)
