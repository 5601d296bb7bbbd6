"""The shuffle: a pure function (key, position) -> sample, with no stored permutation.

A Feistel network permutes the integers below a power of two. One that lands past the last sample is fed through
again until it lands inside ("cycle walking"), which leaves a permutation of the samples. With 200 samples, say, the
network permutes 0 to 255; if it sends 7 to 231 and 231 to 42, then position 7 serves sample 42.

kernels/order.py is the same function for the GPU.
"""

import hashlib
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable

from fastfeed.backends.fast_paths import FeedKernel, Function
from fastfeed.backends.jit import compiled
from fastfeed.backends.operands import Block
from fastfeed.constants import FILLER, LOW_32, MULTIPLIERS, ROUNDS, UNSHUFFLED

TABLE_BITS = 16  # up to this many bits, torch walks through a table, since a small domain may need 255 walks


def hash_key(*values: int | str) -> int:
    """Return 63 bits that depend on every value, so that (seed 0, epoch 1) is unrelated to (seed 1, epoch 0)."""
    digest = hashlib.blake2b(",".join(map(str, values)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


@register_jitable
def avalanche(x: Any) -> Any:
    """Hash to 32 bits. Like `permute`, it takes ints, int64 tensors, or numba's int64."""
    x = x & LOW_32  # this also shows the compiler that 32-bit multiplications will do
    x = (x ^ (x >> 16)) * MULTIPLIERS[0] & LOW_32
    x = (x ^ (x >> 15)) * MULTIPLIERS[1] & LOW_32
    return x ^ (x >> 15)


@register_jitable
def _round_key(key: int, index: int) -> int:
    return avalanche(avalanche((key + index) & LOW_32) ^ (key >> 32))


@register_jitable
def round_keys(key: int) -> tuple[int, ...]:
    """Return a key for each round. numba keeps a tuple in registers, but builds one only if it is spelled out."""
    first = _round_key(key, 0), _round_key(key, 1), _round_key(key, 2), _round_key(key, 3)
    return (*first, _round_key(key, 4), _round_key(key, 5), _round_key(key, 6), _round_key(key, 7))


@register_jitable
def two_rounds(x: Any, first_key: int, second_key: int, bits: int) -> Any:
    low_bits = bits // 2
    low_mask = (1 << low_bits) - 1
    high_mask = (1 << (bits - low_bits)) - 1
    low = x & low_mask
    high = (x >> low_bits) ^ (avalanche(low ^ first_key) & high_mask)
    low = low ^ (avalanche(high ^ second_key) & low_mask)
    return (high << low_bits) | low


@register_jitable
def permute(x: Any, keys: tuple[int, ...], bits: int) -> Any:
    for index in range(0, ROUNDS, 2):
        x = two_rounds(x, keys[index], keys[index + 1], bits)
    return x


@compiled
def shuffle(places: np.ndarray, samples: int, bits: int, key: int) -> int:
    """Turn each place in the order into its sample, in place. Returns the longest walk."""
    if key == UNSHUFFLED:
        return 0
    keys = round_keys(key)
    walking = np.arange(len(places))  # where the values that are still past the last sample belong
    values = places.copy()
    count = len(places)
    walked = 0
    while count:
        for index in range(0, ROUNDS, 2):  # this is `permute`, with its loops swapped so that they vectorize
            first_key = keys[index]
            second_key = keys[index + 1]
            for at in range(count):
                values[at] = two_rounds(values[at], first_key, second_key, bits)
        outside = 0
        for at in range(count):
            places[walking[at]] = values[at]
            walking[outside] = walking[at]
            values[outside] = values[at]
            outside += values[at] >= samples
        count = outside
        walked += 1
    return walked


@compiled
def _write_positions(out: np.ndarray, samples: int, first: int, stride: int, end: int, before: int) -> int:
    real = 0
    for step in range(out.shape[0]):
        for row in range(out.shape[1]):
            position = first + step * stride + row
            out[step, row] = before + min(position, samples - 1) if position < end else FILLER
            real += position < end
    return real


def positions_on_host(block: Block, before: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Return `before` plus a block's positions, as [steps, rows], and a flat view of those ahead of its filler."""
    out = np.empty((block.steps, block.rows), np.int64)
    real = _write_positions(out, block.samples, block.first, block.stride, block.end, before)
    return out, out.ravel()[:real]


def positions_of(block: Block, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a block's positions, and which of them are filler. Both are [steps, rows]."""
    steps = torch.arange(block.steps, device=device)[:, None]
    position = block.first + steps * block.stride + torch.arange(block.rows, device=device)
    return position.clamp(max=block.samples - 1), position >= block.end


def _on_host(block: Block) -> tuple[np.ndarray, int]:
    """Return a block's samples, and the longest walk."""
    out, real = positions_on_host(block)
    return out, shuffle(real, block.samples, block.bits, block.key)


def with_numba(block: Block, device: torch.device) -> torch.Tensor:
    """Return the sample in each of a block's rows, or FILLER: int64 [steps, rows]."""
    return torch.from_numpy(_on_host(block)[0])


def with_torch(block: Block, device: torch.device) -> torch.Tensor:
    """The host computes the longest walk too, since reading it back would synchronize with the GPU."""
    _, longest = _on_host(block)
    position, is_filler = positions_of(block, device)
    x = position.masked_fill(is_filler, 0)

    keys = round_keys(block.key)
    table = None
    if longest and block.bits <= TABLE_BITS:
        table = permute(torch.arange(1 << block.bits, device=device), keys, block.bits)
    for walked in range(longest):
        moved = permute(x, keys, block.bits) if table is None else table[x]
        x = torch.where(x >= block.samples, moved, x) if walked else moved
    return x.masked_fill(is_filler, FILLER)


def _trial(kernel: Function, device: torch.device) -> list[torch.Tensor]:
    """Shuffle with long walks and filler, then with samples past 2^32, and then not at all."""
    key = hash_key("trial")
    blocks = [
        Block(key, samples=300, first=270, steps=3, rows=8, stride=12, end=301),
        Block(key, samples=1 << 40, first=1 << 39, steps=1, rows=4, stride=4, end=1 << 40),
        Block(UNSHUFFLED, samples=5, first=2, steps=1, rows=4, stride=4, end=5),
    ]
    return [kernel(block, device) for block in blocks]


SHUFFLE = FeedKernel("shuffle", "fastfeed.kernels.order:shuffle", with_torch, _trial, with_numba)
