"""`split`: part data in two. Each side is a view, and no value is copied. Saved states depend on what is chosen."""

import functools
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from fastfeed.arguments import integer
from fastfeed.notices import notice
from fastfeed.source.description import Call, Composite, Description, SharedRead
from fastfeed.source.mix import Mix
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import read_part
from fastfeed.source.slices import offsets_of, selected
from fastfeed.source.table import Column, Table, Windows
from fastfeed.source.tokens import Numbering, Stretches, Tokens

BLOCK_SCALE = 1024  # tokens: a stream's held-out side is n blocks of about n times this, so both grow with it
LOPSIDED = 5  # times the odds that were asked for: a held-out share of the tokens this far off is reported

Data = TypeVar("Data", bound=Tokens | Table, covariant=True)


def split(data: Any, held_out: float = 0.05, *, seed: int = 0) -> tuple[Any, Any]:
    """Return `(train, held_out)`: two sources that have nothing in common, and together are `data`.

    `held_out` is a share, or a count of what is chosen: documents, conversations or rows at random, the tokens of a
    stream in contiguous blocks, or the latest `windows`. The choice depends on `seed` alone, and on no feed's.
    """
    if isinstance(held_out, bool) or not isinstance(held_out, Real):
        raise TypeError(f"held_out={held_out!r} is not a number; pass a share such as 0.05, or a count")
    held_out = integer("held_out", held_out, 1) if isinstance(held_out, Integral) else float(held_out)
    if isinstance(held_out, float) and not 0 < held_out < 1:
        raise ValueError(f"held_out={held_out} is not a share; pass one between 0 and 1, or a count as an int")
    seed = integer("seed", seed)
    if isinstance(data, Mix):
        if isinstance(held_out, int):
            raise ValueError(f"held_out={held_out} does not say how many of each source; pass a share, or split each")
        sides = {name: split(each, held_out, seed=seed) for name, each in data.sources.items()}
        train, held = ({name: both[side] for name, both in sides.items()} for side in (0, 1))
        return Mix(train, data.weights), Mix(held, None)
    whole = Split(data, held_out, seed)
    return Side(whole, is_held_out=False), Side(whole, is_held_out=True)


@dataclass(frozen=True, eq=False)
class Split:
    """The partition that both sides share, so that their data is read once."""

    data: Any = field(repr=False)
    held_out: float
    seed: int
    populations: list[str] = field(default_factory=list)  # of each reading so far; see `Partition.population`
    _built: list[tuple[Call, "Split"]] = field(default_factory=list, repr=False)

    @functools.cached_property
    def read(self) -> SharedRead["Partition[Tokens | Table]"]:
        return SharedRead(self._read)

    def through(self, call: Call) -> "Split":
        """Apply a builder to the whole data. Both sides get the same object, and so share one reading."""
        for known, built in self._built:
            if known.func is call.func and _is_same(known.keywords, call.keywords):
                return built
        self._built.append((call, Split(call(self.data), self.held_out, self.seed, self.populations)))
        return self._built[-1][1]

    def _read(self, options: ReadOptions, reading: Reading) -> "Partition[Tokens | Table]":
        sides = _partition(read_part(self.data, options, reading), self.held_out, self.seed)
        if self.populations and sides.population != self.populations[0]:
            raise ValueError(
                f"one feed read this split's data as {self.populations[0]} and this one reads it as "
                f"{sides.population}, so the two sides could overlap; "
                "give both feeds the same tokenizer, eos_id and seq_len, and the same builders"
            )
        self.populations.append(sides.population)
        return sides


def _is_same(one: Any, other: Any) -> bool:
    """Compare two arguments. Arrays and tokenizers count as the same only if they are one object."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    return one is other or (isinstance(one, str | int | float) and one == other)


@dataclass(frozen=True)
class Side(Description, Composite):
    whole: Split
    is_held_out: bool

    def read(self, options: ReadOptions, reading: Reading) -> Tokens | Table:
        sides = self.whole.read(options, reading)
        return sides.held_out if self.is_held_out else sides.train

    def through(self, call: Call) -> "Side":
        return Side(self.whole.through(call), self.is_held_out)


class Partition(NamedTuple, Generic[Data]):
    train: Data
    held_out: Data
    population: str  # what was chosen among, such as "12 rows". Two readings that agree on it make the same choice


def _partition(data: Tokens | Table, held_out: float, seed: int) -> Partition[Tokens | Table]:
    """Choose the held-out side. `held_out` is a count if it is an int, and else a share."""
    if isinstance(data, Tokens):
        return partition_tokens(data, held_out, seed)
    if data.windows:
        if seed:
            notice(f"split's seed={seed} has no effect on windows, whose latest are held out; leave it out")
        return _by_time(data, data.windows, held_out)
    numbering = data.numbering or Numbering.plain(data.samples)
    is_held, sides, population = _choose(numbering, held_out, seed)
    return Partition(_rows(data, ~is_held, sides[0]), _rows(data, is_held, sides[1]), population)


def partition_tokens(tokens: Tokens, held_out: float, seed: int) -> Partition[Tokens]:
    edges = tokens.boundaries()
    if tokens.is_stream or (len(edges) == 2 and tokens.loss_mask is None):
        return partition_by_blocks(tokens, held_out, seed)
    is_held, sides, population = _choose(tokens.numbering or Numbering.plain(len(edges) - 1), held_out, seed)
    if isinstance(held_out, float):
        _warn_if_lopsided(np.diff(edges), is_held, held_out)
    train = _pieces(tokens, edges, ~is_held, sides[0])
    return Partition(train, _pieces(tokens, edges, is_held, sides[1]), population)


def _warn_if_lopsided(lengths: np.ndarray, is_held: np.ndarray, share: float) -> None:
    held = lengths[is_held].sum() / lengths.sum()
    found = held * (1 - share)
    asked = share * (1 - held)
    if not asked / LOPSIDED <= found <= asked * LOPSIDED:
        notice(
            f"held_out={share} takes {is_held.sum():,} of {len(lengths):,} documents, which hold {held:.1%} of the "
            "tokens; if they are long files, split(mix(files, weights)) holds out blocks of each, or pass a count"
        )


def _count(held_out: float, total: int, what: str) -> int:
    count = held_out if isinstance(held_out, int) else max(min(round(held_out * total), total - 1), 1)
    if count >= total:
        raise ValueError(f"held_out={held_out} leaves none of the {total:,} {what} to train on; lower it, or add data")
    return count


def hashes_of(numbers: np.ndarray, seed: int) -> np.ndarray:
    """Hash with SplitMix64, which is written out because numpy's generators may change with its version."""
    key = int.from_bytes(hashlib.blake2b(f"split,{seed}".encode(), digest_size=8).digest(), "little")
    x = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _choose(numbering: Numbering, held_out: float, seed: int) -> tuple[np.ndarray, list[Numbering], str]:
    """Hold out the numbers with the lowest hashes. Returns that mask, each side's numbering, and the population."""
    numbers, units = numbering.numbers, numbering.units
    keys = numbers
    choices = units
    what = "documents or rows"
    if len(units) == 1 < len(numbers):  # one conversation or text, which has been cut
        keys = choices = np.arange(len(numbers))
        what = "parts of one document"
    count = _count(held_out, len(choices), what)
    hashes = hashes_of(choices, seed)
    highest = np.partition(hashes, count - 1)[count - 1]
    is_held = hashes_of(keys, seed) <= highest
    if is_held.all() or not is_held.any():
        raise ValueError(
            f"held_out={held_out} leaves one side with nothing that fits a row; raise seq_len, or add data"
        )
    sides = [
        Numbering(numbers[is_held == side], units[(hashes <= highest) == side] if choices is units else units)
        for side in (False, True)
    ]
    return is_held, sides, f"{len(choices):,} {what}"


def partition_by_blocks(tokens: Tokens, held_out: float, seed: int) -> Partition[Tokens]:
    """Cut the tokens into equal zones, and hold out one block at a random place in each."""
    size = len(tokens.ids)
    count = _count(held_out, size, "tokens")
    blocks = max(math.isqrt(min(count, size - count) // BLOCK_SCALE), 1)
    held_before, others_before = (
        np.array([n * at // blocks for at in range(blocks + 1)]) for n in (count, size - count)
    )
    shifts = hashes_of(np.arange(blocks), seed) % (np.diff(others_before) + 1).astype(np.uint64)
    starts = held_before[:-1] + others_before[:-1] + shifts.astype(np.int64)
    cuts = np.stack([starts, starts + np.diff(held_before)], axis=1).ravel()

    own = tokens.stretches.offsets if tokens.stretches else tokens.boundaries()
    edges = np.union1d(own, cuts)
    is_held = cuts.searchsorted(edges[:-1], "right") % 2 == 1
    if tokens.is_stream:
        before = own.searchsorted(edges[:-1], "right") - 1
        in_whole = edges[:-1] + ((tokens.stretches.starts - own[:-1])[before] if tokens.stretches else 0)
        train, held = (_stretches(tokens, edges, is_held == side, in_whole) for side in (False, True))
    else:
        documents = tokens.cut_at(edges)
        assert documents.numbering is not None
        numbers = [documents.numbering.numbers[is_held == side] for side in (False, True)]
        train, held = (
            _pieces(documents, edges, is_held == side, Numbering(own_numbers, np.unique(own_numbers)))
            for side, own_numbers in enumerate(numbers)
        )
    return Partition(train, held, f"a run of {size:,} tokens")


def _pieces(tokens: Tokens, edges: np.ndarray, is_kept: np.ndarray, numbering: Numbering | None) -> Tokens:
    kept = tokens.spans(edges[:-1][is_kept], edges[1:][is_kept])
    return replace(kept, seq_len=tokens.row_length(), numbering=numbering)  # both sides get the whole's row length


def _stretches(stream: Tokens, edges: np.ndarray, is_kept: np.ndarray, in_whole: np.ndarray) -> Tokens:
    stretches = Stretches(in_whole[is_kept], offsets_of(np.diff(edges)[is_kept]))
    return replace(_pieces(stream, edges, is_kept, None), stretches=stretches)


def _rows(table: Table, is_kept: np.ndarray, numbering: Numbering) -> Table:
    rows = np.flatnonzero(is_kept)
    return replace(
        table, columns={name: _taken(each, rows) for name, each in table.columns.items()}, numbering=numbering
    )


def _taken(column: Column, rows: np.ndarray) -> Column:
    starts, stops = (rows, rows + 1) if column.offsets is None else (column.offsets[rows], column.offsets[rows + 1])
    values = selected(column.values, starts * column.width, stops * column.width)
    offsets = None if column.offsets is None else offsets_of(stops - starts)
    return replace(column, values=values, rows=len(rows), offsets=offsets)


def _by_time(table: Table, windows: Windows, held_out: float) -> Partition[Table]:
    """Hold out the latest windows. Those that share a step, or a time, with them are in neither side."""
    counts = windows.counts
    total = int(counts.sum())
    count = _count(held_out, total, "windows")
    series = np.repeat(np.arange(len(counts)), counts)
    starts = np.arange(total) * windows.stride + windows.shifts[series]
    span = windows.past + windows.future
    if windows.times is None:  # each series gives its share
        held = np.diff(np.round(offsets_of(counts) * (count / total)).astype(np.int64))
        first_held = windows.offsets[:-1] + (counts - held) * windows.stride
        is_held = starts >= first_held[series]
        is_train = (held[series] == 0) | (starts + span <= first_held[series])
    else:
        cutoff = np.partition(windows.times[starts], total - count)[total - count]
        is_held = windows.times[starts] >= cutoff
        is_train = windows.times[starts + span - 1] < cutoff
    if not is_train.any():
        raise ValueError(f"every window shares a step with the latest {count:,}; lower held_out, past or future")

    def side(is_kept: np.ndarray) -> Table:
        _, firsts, sizes = np.unique(series[is_kept], return_index=True, return_counts=True)
        lengths = (sizes - 1) * windows.stride + span
        offsets = offsets_of(lengths)
        steps = np.arange(offsets[-1]) + np.repeat(starts[is_kept][firsts] - offsets[:-1], lengths)
        numbers = table.numbering.numbers[is_kept] if table.numbering else np.flatnonzero(is_kept)
        return replace(
            table,
            columns={name: _taken(each, steps) for name, each in table.columns.items()},
            windows=replace(windows, offsets=offsets, times=None if windows.times is None else windows.times[steps]),
            numbering=Numbering(numbers, numbers),
        )

    return Partition(side(is_train), side(is_held), f"{total:,} windows of {span} steps")
