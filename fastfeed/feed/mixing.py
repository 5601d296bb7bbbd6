"""A mixture's order, as a pure function from a position to a source and one of its samples.

Source 0 takes its share of the positions, evenly spread: of the first t, it has `round(t * share)`. Source 1 takes its
share of those that are left in the same way, and so on. With weights 2, 1 and 1, source 0 takes positions 0, 2, 4...,
and sources 1 and 2 take turns at the others. Each rounding is off by half a row at most, so with K sources a count is
within (K - 1) / 2 rows of its share.

A source's row number i is place `i % samples` in its pass `i // samples`, which has a shuffle of its own.

kernels/mixing.py is the same function for the GPU. Saved states depend on it.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from numba.extending import register_jitable

from fastfeed.backends.devices import CPU
from fastfeed.backends.fast_paths import FeedKernel, Function
from fastfeed.backends.jit import compiled
from fastfeed.backends.operands import Blend, Block
from fastfeed.constants import FILLER, LIMB, MIN_BITS, UNSHUFFLED
from fastfeed.feed.permutation import avalanche, hash_key, permute, positions_of, positions_on_host, round_keys, shuffle
from fastfeed.source.mix import Name
from fastfeed.source.slices import offsets_of

WHOLE = 1 << 2 * LIMB  # the share of a source that takes every position
LOW_LIMB = (1 << LIMB) - 1


class Phase(NamedTuple):
    start: int  # the position from which these weights hold, counted over all epochs
    weights: tuple[float, ...]


@dataclass(frozen=True)
class Mixing:
    """A mixture's sources and weights. Its samples are numbered through the first source, then the second, and on."""

    names: tuple[Name, ...]
    sizes: tuple[int, ...]  # the number of samples in each source
    given: tuple[float, ...] | None  # the feed's own weights
    seed: int
    history: tuple[Phase, ...] = ()  # the phases of a restored run. The last has the feed's own weights

    @property
    def weights(self) -> tuple[float, ...]:
        return self.given or tuple(map(float, self.sizes))

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.history or (Phase(0, self.weights),)

    @property
    def serves_each_row_once(self) -> bool:
        return _are_alike(self.weights, self.sizes)

    def changes_weights(self, saved: Sequence[Phase]) -> bool:
        return not _are_alike(self.weights, saved[-1].weights)

    def after(self, saved: Sequence[Phase], position: int) -> "Mixing":
        """Return a mixture that has the saved weights up to `position`, and this one's from there on."""
        if self.changes_weights(saved):
            saved = [*(phase for phase in saved if phase.start < position), Phase(position, self.weights)]
        return replace(self, history=tuple(saved))

    def summary(self) -> str:
        shares = _normalized(self.weights)
        parts = [
            f"{name!r} {share:.1%} ({share * sum(self.sizes) / size:.3g} passes an epoch)"
            for name, share, size in zip(self.names, shares, self.sizes, strict=True)
        ]
        return f"a mixture of {', '.join(parts)}"

    @functools.cached_property
    def blend(self) -> Blend:
        firsts = offsets_of(self.sizes).tolist()
        sources = [
            [firsts[at], size, max(MIN_BITS, (size - 1).bit_length()), hash_key("source", self.seed, at)]
            for at, size in enumerate(self.sizes)
        ]
        starts = [phase.start for phase in self.phases]
        shares = [_shares(phase.weights) for phase in self.phases]
        drawn = [[0] * len(self.sizes)]
        for start, end, own_shares in zip(starts, starts[1:], shares, strict=False):
            counts = _counts(end - start, own_shares)
            drawn.append([before + count for before, count in zip(drawn[-1], counts, strict=True)])
        tables = [torch.tensor(table, device=CPU) for table in (sources, starts, shares, drawn)]
        return Blend(tables[0], tables[1], tables[2], tables[3])


def _normalized(weights: Sequence[float]) -> list[float]:
    return [weight / sum(weights) for weight in weights]


def _are_alike(first: Sequence[float], second: Sequence[float]) -> bool:
    pairs = zip(_normalized(first), _normalized(second), strict=True)
    return all(math.isclose(one, other, rel_tol=1e-12) for one, other in pairs)


def _shares(weights: Sequence[float]) -> list[int]:
    """Return each source's share of the positions that the sources before it leave, as a fraction of WHOLE."""
    left = sum(map(Fraction, weights))
    shares = []
    for weight in map(Fraction, weights):
        shares.append(round(weight / left * WHOLE) if left else WHOLE)
        left -= weight
    return shares


def _counts(positions: int, shares: list[int]) -> list[int]:
    """Count the rows that each source gives in this many positions."""
    counts = []
    for share in shares:
        counts.append(taken(positions, share))
        positions -= counts[-1]
    return counts


@register_jitable
def taken(positions: Any, share: Any) -> Any:
    """Compute `round(positions * share / WHOLE)` exactly. It takes ints, int64 tensors, or numba's int64."""
    low = positions & LOW_LIMB
    high = positions >> LIMB
    carry = (low * (share & LOW_LIMB) + WHOLE // 2) >> LIMB
    return high * (share >> LIMB) + ((high * (share & LOW_LIMB) + low * (share >> LIMB) + carry) >> LIMB)


@register_jitable
def _pass_key(key: Any, passes: Any) -> Any:
    low = avalanche(key ^ passes)
    return (avalanche(low ^ (key >> 32)) >> 1 << 32) | low


@compiled
def _locate(rows: np.ndarray, starts: np.ndarray, shares: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Turn each position in `rows` into its source's row number, and return the sources.

    Consecutive positions need no multiplication.
    """
    source_of = np.empty_like(rows)
    phase = len(starts) - 1
    counts = np.empty(shares.shape[1], np.int64)
    rests = np.empty(shares.shape[1], np.int64)  # what the rounding of each count left over
    expected = -1  # the position that follows the last one
    for at in range(len(rows)):
        position = rows[at]
        if position != expected or (phase + 1 < len(starts) and position == starts[phase + 1]):
            phase = int(np.searchsorted(starts, position, "right")) - 1
            left = position - starts[phase]
            for source in range(len(counts)):
                count = taken(left, shares[phase, source])
                counts[source] = drawn[phase, source] + count
                product = np.uint64(left) * np.uint64(shares[phase, source]) + np.uint64(WHOLE // 2)
                rests[source] = product & np.uint64(WHOLE - 1)
                left -= count
        expected = position + 1
        source = 0
        while rests[source] + shares[phase, source] < WHOLE:
            rests[source] += shares[phase, source]
            source += 1
        rests[source] += shares[phase, source] - WHOLE
        source_of[at] = source
        rows[at] = counts[source]
        counts[source] += 1
    return source_of


@compiled
def _shuffle(rows: np.ndarray, size: int, bits: int, key: int) -> int:
    """Turn one source's ascending row numbers into its samples, a pass at a time. Returns the longest walk."""
    longest = low = 0
    while low < len(rows):
        passes = rows[low] // size
        high = low + int(np.searchsorted(rows[low:], (passes + 1) * size))
        places = rows[low:high]
        places -= passes * size
        if key != UNSHUFFLED:
            longest = max(longest, shuffle(places, size, bits, _pass_key(key, passes)))
        low = high
    return longest


@compiled
def _interleave(
    out: np.ndarray, sources: np.ndarray, starts: np.ndarray, shares: np.ndarray, drawn: np.ndarray, is_shuffled: bool
) -> int:
    """Turn the positions in `out` into samples. Returns the longest walk."""
    source_of = _locate(out, starts, shares, drawn)
    cells = np.empty(len(out) + 1, np.int64)
    longest = 0
    for source in range(len(sources)):
        first, size, bits, key = sources[source]
        count = 0
        for at in range(len(out)):
            cells[count] = at
            count += source_of[at] == source
        rows = out[cells[:count]]
        longest = max(longest, _shuffle(rows, size, bits, key if is_shuffled else UNSHUFFLED))
        for at in range(count):
            out[cells[at]] = first + rows[at]
    return longest


def _on_host(block: Block, blend: Blend) -> tuple[np.ndarray, int]:
    """Return a block's samples, and the longest walk."""
    out, real = positions_on_host(block, before=block.epoch * block.samples)
    sources, starts, shares, drawn = blend.arrays
    return out, _interleave(real, sources, starts, shares, drawn, block.key != UNSHUFFLED)


def with_numba(block: Block, blend: Blend) -> torch.Tensor:
    """Return the sample in each of a block's rows, or FILLER: int64 [steps, rows]."""
    return torch.from_numpy(_on_host(block, blend)[0])


def with_torch(block: Block, blend: Blend) -> torch.Tensor:
    """The host computes the longest walk too, since reading it back would synchronize with the GPU."""
    position, is_filler = positions_of(block, blend.starts.device)
    left = position + block.epoch * block.samples
    phase = torch.searchsorted(blend.starts, left, right=True) - 1
    left = left - blend.starts[phase]
    source = torch.zeros_like(left)
    for candidate in range(len(blend.sources) - 1):
        share = blend.shares[phase, source]
        count = taken(left, share)
        passes_on = (source == candidate) & (taken(left + 1, share) == count)
        left = left - count * passes_on
        source = source + passes_on
    row = blend.drawn[phase, source] + taken(left, blend.shares[phase, source])

    first, size, bits, key = blend.sources[source].unbind(-1)
    x = row % size
    keys = round_keys(_pass_key(key, row // size))
    for walked in range(_on_host(block, blend)[1]):
        moved = permute(x, keys, bits)
        x = torch.where(x >= size, moved, x) if walked else moved
    return (first + x).masked_fill(is_filler, FILLER)


def _trial(interleave: Function, device: torch.device) -> list[torch.Tensor]:
    """Interleave three sources over a change of weights with filler, then past position 2^32, then unshuffled."""
    key = hash_key("trial")
    blend = Blend(
        torch.tensor([[0, 200, 8, key], [200, 1 << 34, 34, key + 1], [200 + (1 << 34), 250, 8, key // 3]]),
        torch.tensor([0, 1010]),
        torch.tensor([[WHOLE // 3, WHOLE // 2, WHOLE], [WHOLE // 5, WHOLE // 7, WHOLE]]),
        torch.tensor([[0, 0, 0], [337, 337, 336]]),
    ).to(device)
    block = Block(key, samples=450 + (1 << 34), first=1000, steps=2, rows=8, stride=12, end=1019)
    return [interleave(each, blend) for each in (block, block._replace(epoch=3), block._replace(key=UNSHUFFLED))]


INTERLEAVE = FeedKernel("mixture", "fastfeed.kernels.mixing:interleave", with_torch, _trial, with_numba)
