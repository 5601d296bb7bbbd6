"""What every source turns into: one long run of values that can be read a slice at a time, and how to cut it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import numpy as np

CONTEXT = 1024  # GPT-2's: the row length for text that has no length of its own
CHUNK = 1 << 21  # values read at once: 16 MB as int64, which bounds the memory that loading takes


class Sliceable(Protocol):
    """A 1-D array, or something that makes slices of one on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """int64 [n + 1]: where each of n consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def chunks(part: Sliceable) -> Iterator[tuple[int, np.ndarray]]:
    """All of `part` in bounded slices, each with its start."""
    for start in range(0, len(part), CHUNK):
        yield start, part[start : start + CHUNK]


def probes(part: Sliceable) -> Iterator[tuple[int, np.ndarray]]:
    """A fixed sample: 64 evenly spaced slices of 64 values. Saved states depend on which."""
    last = max(len(part) - 64, 0)
    for start in sorted({last * probe // 63 for probe in range(64)}):
        yield start, part[start : start + 64]


class Joined:
    """Runs laid end to end. `read(run, start, stop)` gives a slice of one run."""

    def __init__(self, offsets: np.ndarray, read: Callable[[int, int, int], np.ndarray]) -> None:
        self._offsets = offsets
        self._read = read

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        first = int(self._offsets.searchsorted(start, "right")) - 1
        edges = self._offsets[first : int(self._offsets.searchsorted(stop)) + 1].tolist()
        pieces = [
            self._read(run, max(start - low, 0), min(stop, high) - low)
            for run, (low, high) in enumerate(pairwise(edges), first)
            if high > low
        ]
        if len(pieces) == 1:
            return pieces[0]
        # Named outright, or numpy would promote uint64 beside a signed type to float64.
        mixed = len({piece.dtype for piece in pieces}) > 1 and all(piece.dtype.kind in "iu" for piece in pieces)
        return np.concatenate(pieces or [np.empty(0, np.int64)], dtype=np.int64 if mixed else None, casting="unsafe")


def joined(parts: Sequence[Sliceable]) -> Sliceable:
    if len(parts) == 1:
        return parts[0]
    return Joined(offsets_of([len(part) for part in parts]), lambda run, start, stop: parts[run][start:stop])


def joined_offsets(runs: Sequence[np.ndarray]) -> np.ndarray:
    return runs[0] if len(runs) == 1 else offsets_of(np.concatenate([np.diff(offsets) for offsets in runs]))


def whole_runs(offsets: np.ndarray) -> Iterator[tuple[int, int]]:
    """Ranges of runs that hold about a chunk of values each."""
    first = 0
    while first < len(offsets) - 1:
        stop = max(int(offsets.searchsorted(offsets[first] + CHUNK, "right")) - 1, first + 1)
        yield first, stop
        first = stop


class Selected:
    """Ascending, disjoint spans of `part`, end to end. Span i starts at `starts[i]` there and `offsets[i]` here."""

    def __init__(self, part: Sliceable, starts: np.ndarray, offsets: np.ndarray) -> None:
        self._part = part
        self._starts = starts
        self._offsets = offsets

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        if start >= stop:
            return self._part[:0]
        first = self._offsets.searchsorted(start, "right") - 1
        end = self._offsets.searchsorted(stop)
        edges = self._offsets[first : end + 1]
        at = np.arange(start, stop) + np.repeat(self._starts[first:end] - edges[:-1], np.diff(edges.clip(start, stop)))
        groups = np.split(at, at.searchsorted(np.arange(at[0] + CHUNK, at[-1] + 1, CHUNK)))
        return np.concatenate([self._part[g[0] : g[-1] + 1][g - g[0]] for g in groups if len(g)])

    def of(self, part: Sliceable) -> "Selected":
        """The same spans of another part."""
        return Selected(part, self._starts, self._offsets)


def mapped(function: Callable[..., np.ndarray], *parts: Sliceable) -> Sliceable:
    """An elementwise function of parts of one length, not computed yet."""
    return Joined(offsets_of([len(parts[0])]), lambda _, low, high: function(*(part[low:high] for part in parts)))


def window(part: Sliceable, low: int, high: int) -> Sliceable:
    """`part[low:high]`, not read yet."""
    return Joined(offsets_of([high - low]), lambda _, start, stop: part[low + start : low + stop])


@dataclass(frozen=True)
class Tokens:
    """Language-model data on the host: rows if `width` is set, documents if `offsets` is, else a stream."""

    ids: Sliceable
    width: int | None = None
    offsets: np.ndarray | None = None  # int64 [documents + 1]
    loss_mask: Sliceable | None = None  # beside `ids`: nonzero where a token is a target
    seq_len: int | None = None  # the row length that suits these documents, if that is not the longest one's
    on_disk: bool = False  # whether `ids` reads a file or a memory map
    tokenizer: dict[str, str] | None = None  # the name and hash of the one that made the ids, where known
    whole: tuple["Tokens", int] | None = None  # what this was cut from, and where

    @property
    def is_stream(self) -> bool:
        return self.width is None and self.offsets is None

    def row_length(self) -> int:
        """The default `seq_len`."""
        if self.offsets is None:
            return self.width or CONTEXT
        return self.seq_len or int(np.diff(self.offsets).max())

    def boundaries(self) -> np.ndarray:
        """`offsets`, with each row, or the whole stream, taken as a document."""
        if self.offsets is not None:
            return self.offsets
        return np.arange(0, len(self.ids) + 1, self.width or len(self.ids))

    def between(self, low: int, high: int) -> "Tokens":
        """The tokens at these flat indices. A document that crosses either end is cut there."""
        offsets = self.offsets
        if offsets is not None:
            offsets = np.concatenate([[low], offsets[(offsets > low) & (offsets < high)], [high]]) - low
        learnt = None if self.loss_mask is None else window(self.loss_mask, low, high)
        return replace(self, ids=window(self.ids, low, high), offsets=offsets, loss_mask=learnt, whole=(self, low))

    def place(self, index: int) -> str:
        """Where the user finds the token at a flat index."""
        if self.whole:
            return self.whole[0].place(self.whole[1] + index)
        if self.width:
            return f"row {index // self.width}, column {index % self.width}"
        if self.offsets is not None:
            document = int(self.offsets.searchsorted(index, "right")) - 1
            return f"document {document}, position {index - self.offsets[document]}"
        return f"position {index}"
