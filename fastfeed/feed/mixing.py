"""Track a mixture's weights over a run, and turn them into the tables that interleaving.py reads."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import torch

from fastfeed.backends.devices import CPU
from fastfeed.backends.operands import Blend
from fastfeed.constants import MIN_BITS
from fastfeed.feed.interleaving import WHOLE, taken
from fastfeed.feed.permutation import hash_key
from fastfeed.source.compose.mix import Name
from fastfeed.source.values.flat import offsets_of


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
