"""Long runs of values that are read a slice at a time, wherever they lie. Joining or selecting them copies nothing."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

CHUNK = 1 << 21  # values read at once: 16 MB as int64, which bounds the memory that loading takes
WORTH_A_READ = 1 << 12  # values: spans that lie this far apart are read one by one


class Sliceable(Protocol):
    """A 1-D array, or something that makes slices of one on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


class Lazy(ABC):
    """A Sliceable of `size` values, which reads them only when a slice is asked for."""

    size: int

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(self.size)
        return self.read(start, max(start, stop))

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray: ...


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return int64 [n + 1]: where each of n consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def chunks(part: Sliceable) -> Iterator[tuple[int, np.ndarray]]:
    """Yield all of `part` in bounded slices, each with its start."""
    for start in range(0, len(part), CHUNK):
        yield start, part[start : start + CHUNK]


def probes(part: Sliceable) -> Iterator[tuple[int, np.ndarray]]:
    """Yield 64 evenly spaced slices of 64 values. Saved states hold their hash, so the choice must not change."""
    last = max(len(part) - 64, 0)
    for start in sorted({last * probe // 63 for probe in range(64)}):
        yield start, part[start : start + 64]


def spans_touched(offsets: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """Return the spans `first:end` that positions `start:stop` lie in, where span i begins at `offsets[i]`."""
    first = int(offsets.searchsorted(start, "right")) - 1
    end = int(offsets.searchsorted(stop))
    return first, end


def check_int64(values: np.ndarray, where: str) -> None:
    if values.dtype == np.uint64 and values.size and (largest := int(values.max())) >> 63:
        raise ValueError(f"{where} holds {largest}, which does not fit in the int64 that it is served as; remove it")


def concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Join integers of different types as int64, where numpy would promote uint64 beside a signed type to float64."""
    if len(arrays) == 1:
        return arrays[0]
    is_mixed = len({array.dtype for array in arrays}) > 1 and all(array.dtype.kind in "iu" for array in arrays)
    for array in arrays if is_mixed else ():
        check_int64(array, "the data")
    return np.concatenate(arrays or [np.empty(0, np.int64)], dtype=np.int64 if is_mixed else None, casting="unsafe")


class Reads(NamedTuple):
    """Many short reads. Read i takes `counts[i]` values from `starts[i]` on, to `places[i]` in the result."""

    starts: np.ndarray
    counts: np.ndarray
    places: np.ndarray

    def cut_at(self, offsets: np.ndarray) -> tuple[np.ndarray, "Reads"]:
        """Cut the reads at `offsets`. Returns the run that each then lies in, and the reads relative to their runs."""
        stops = self.starts + self.counts
        firsts = offsets.searchsorted(self.starts, "right") - 1
        parts = offsets.searchsorted(stops) - firsts
        piece = np.repeat(np.arange(len(parts)), parts)
        runs = firsts[piece] + np.arange(len(piece)) - (parts.cumsum() - parts)[piece]
        starts = np.maximum(self.starts[piece], offsets[runs])
        counts = np.minimum(stops[piece], offsets[runs + 1]) - starts
        cut = Reads(starts - offsets[runs], counts, self.places[piece] + starts - self.starts[piece])
        return runs[counts > 0], cut.chosen(counts > 0)  # a run may be empty

    def chosen(self, which: np.ndarray) -> "Reads":
        return Reads(self.starts[which], self.counts[which], self.places[which])


def piece_dtype(part: Any) -> np.dtype | None:
    """Return the dtype of a part that offers `read_pieces(pieces, out)`, as files do, and None for any other."""
    return getattr(part, "piece_dtype", None)


def read_many(part: Any, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Read many short pieces, none of them empty, and return them end to end."""
    if (dtype := piece_dtype(part)) is None:
        spans = zip(starts.tolist(), (starts + counts).tolist(), strict=True)
        return np.concatenate([part[low:high] for low, high in spans])
    counts = counts.astype(np.int64)
    ends = counts.cumsum()
    out = np.empty(ends[-1], dtype)
    part.read_pieces(Reads(starts, counts, ends - counts), out)
    return out


class Joined(Lazy):
    """Several parts, laid end to end."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts = parts
        self._offsets = offsets_of([len(part) for part in parts])
        dtypes = set(map(piece_dtype, parts))
        self.piece_dtype = dtypes.pop() if len(dtypes) == 1 else None
        self.size = int(self._offsets[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        first, end = spans_touched(self._offsets, start, stop)
        edges = self._offsets[first : end + 1].tolist()
        return concatenate(
            [
                self._parts[at][max(start - low, 0) : min(stop, high) - low]
                for at, (low, high) in enumerate(pairwise(edges), first)
                if high > low
            ]
        )

    def read_pieces(self, pieces: Reads, out: np.ndarray) -> None:
        shards, pieces = pieces.cut_at(self._offsets)
        for shard in np.unique(shards).tolist():
            self._parts[shard].read_pieces(pieces.chosen(shards == shard), out)


def joined(parts: Sequence[Sliceable]) -> Sliceable:
    return parts[0] if len(parts) == 1 else Joined(parts)


def joined_offsets(runs: Sequence[np.ndarray]) -> np.ndarray:
    return runs[0] if len(runs) == 1 else offsets_of(np.concatenate([np.diff(offsets) for offsets in runs]))


class Selected(Lazy):
    """Ascending, disjoint spans of `part`, end to end. Span i starts at `starts[i]` there and `offsets[i]` here."""

    def __init__(self, part: Sliceable, starts: np.ndarray, offsets: np.ndarray) -> None:
        self._part: Any = part
        self._starts = starts
        self._offsets = offsets
        self.piece_dtype = piece_dtype(part)
        self.size = int(self._offsets[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return self._part[:0]
        first, end = spans_touched(self._offsets, start, stop)
        if end == first + 1:
            shift = int(self._starts[first] - self._offsets[first])
            return self._part[start + shift : stop + shift]
        edges = self._offsets[first : end + 1]
        shifts = self._starts[first:end] - edges[:-1]
        edges = edges.clip(start, stop)
        if stop - start + shifts[-1] - shifts[0] >= WORTH_A_READ * (end - first):
            spans = zip((edges[:-1] + shifts).tolist(), (edges[1:] + shifts).tolist(), strict=True)
            return np.concatenate([self._part[low:high] for low, high in spans if high > low])
        at = np.arange(start, stop) + np.repeat(shifts, np.diff(edges))
        groups = np.split(at, at.searchsorted(np.arange(at[0] + CHUNK, at[-1] + 1, CHUNK)))
        return np.concatenate([self._part[g[0] : g[-1] + 1][g - g[0]] for g in groups if len(g)])

    def read_pieces(self, pieces: Reads, out: np.ndarray) -> None:
        spans, pieces = pieces.cut_at(self._offsets)
        self._part.read_pieces(pieces._replace(starts=pieces.starts + self._starts[spans]), out)

    def of(self, part: Sliceable) -> "Selected":
        """Select the same spans of another part."""
        return Selected(part, self._starts, self._offsets)


def selected(part: Sliceable, starts: np.ndarray, stops: np.ndarray) -> Selected:
    """Select at least one span. Spans that touch become one, which is quicker to read."""
    is_apart = starts[1:] != stops[:-1]
    starts = starts[np.append(True, is_apart)]
    stops = stops[np.append(is_apart, True)]
    return Selected(part, starts, offsets_of(stops - starts))


def window(part: Sliceable, low: int, high: int) -> Sliceable:
    """Return `part[low:high]` without reading it."""
    return Selected(part, np.array([low]), offsets_of([min(high, len(part)) - low]))


class Mapped(Lazy):
    """An elementwise function of parts of one length, computed for each slice that is read."""

    def __init__(self, function: Callable[..., np.ndarray], *parts: Sliceable) -> None:
        self._function = function
        self._parts = parts
        self.size = len(parts[0])

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._function(*(part[start:stop] for part in self._parts))


def not_equal(part: Sliceable, value: int) -> Sliceable:
    return Mapped(functools.partial(operator.ne, value), part)


def ones(count: int) -> Sliceable:
    """Return `count` true values, which take no memory until they are read."""
    return Mapped(np.copy, np.broadcast_to(True, count))


class Bits(Lazy):
    """A loss mask that is stored as one bit for each token, and is read as one byte for each."""

    def __init__(self, packed: Sliceable, size: int) -> None:
        self._packed = packed
        self.size = size
        self.piece_dtype = np.dtype(np.uint8)

    def read(self, start: int, stop: int) -> np.ndarray:
        first, skipped = divmod(start, 8)
        return np.unpackbits(self._packed[first : -(-stop // 8)], bitorder="little")[skipped : skipped + stop - start]

    def read_pieces(self, wanted: Reads, out: np.ndarray) -> None:
        firsts, skipped = np.divmod(wanted.starts, 8)
        sizes = -(-(skipped + wanted.counts) // 8)
        bits = np.unpackbits(read_many(self._packed, firsts, sizes), bitorder="little")
        starts = 8 * offsets_of(sizes)[:-1] + skipped
        for start, count, place in zip(starts.tolist(), wanted.counts.tolist(), wanted.places.tolist(), strict=True):
            out[place : place + count] = bits[start : start + count]


class Extents(NamedTuple):
    """Where the true values of each run lie. A run with none starts and stops at its own start."""

    starts: np.ndarray  # the flat index of its first true value
    stops: np.ndarray  # one past the index of its last
    counts: np.ndarray  # of true values


def extents(flags: Sliceable, offsets: np.ndarray) -> Extents:
    starts = offsets[:-1].copy()
    stops = starts.copy()
    counts = np.zeros_like(starts)
    for low, chunk in chunks(flags):
        at = np.flatnonzero(chunk) + low
        first = offsets.searchsorted(low, "right") - 1
        before = at.searchsorted(offsets[first : offsets.searchsorted(low + len(chunk)) + 1])  # true values, by edge
        found = np.flatnonzero(np.diff(before))
        runs = first + found
        starts[runs] = np.where(counts[runs] == 0, at[before[found]], starts[runs])
        stops[runs] = at[before[found + 1] - 1] + 1
        counts[runs] += before[found + 1] - before[found]
    return Extents(starts, stops, counts)


def changes(values: Sliceable, begins: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """Find the indices at which `begins(the value before, the value)` is true."""
    found = [np.empty(0, np.int64)]
    for start in range(0, len(values), CHUNK):
        chunk = values[start : start + CHUNK + 1]
        found.append(np.flatnonzero(begins(chunk[:-1], chunk[1:])) + (start + 1))
    return np.concatenate(found)
