"""What every source turns into: one long run of values that can be read a slice at a time, and how to cut it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

import numpy as np

CHUNK = 1 << 21  # values read at once: 16 MB as int64, which bounds the memory that loading takes


class Part(Protocol):
    """A 1-D array, or something that makes slices of one on demand."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> np.ndarray: ...


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """int64 [n + 1]: where each of n consecutive runs starts, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def chunks(part: Part) -> Iterator[tuple[int, np.ndarray]]:
    """All of `part` in bounded slices, each with its start."""
    for start in range(0, len(part), CHUNK):
        yield start, part[start : start + CHUNK]


class Joined:
    """Runs laid end to end. `read(run, start, stop)` gives a slice of one run."""

    def __init__(self, offsets: np.ndarray, read: Callable[[int, int, int], np.ndarray]) -> None:
        self._offsets, self._read = offsets, read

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


def joined(parts: Sequence[Part]) -> Part:
    if len(parts) == 1:
        return parts[0]
    return Joined(offsets_of([len(part) for part in parts]), lambda run, start, stop: parts[run][start:stop])


def window(part: Part, low: int, high: int) -> Part:
    """`part[low:high]`, not read yet."""
    return Joined(offsets_of([high - low]), lambda _, start, stop: part[low + start : low + stop])


@dataclass(frozen=True)
class Tokens:
    """Language-model data on the host: rows if `width` is set, documents if `offsets` is, else a stream."""

    ids: Part
    width: int | None = None
    offsets: np.ndarray | None = None  # int64 [documents + 1]
    learnt: Part | None = None  # beside `ids`: nonzero where a token is a target

    def between(self, low: int, high: int) -> "Tokens":
        """The tokens at these flat indices. A document that crosses either end is cut there."""
        offsets = self.offsets
        if offsets is not None:
            offsets = np.concatenate([[low], offsets[(offsets > low) & (offsets < high)], [high]]) - low
        learnt = None if self.learnt is None else window(self.learnt, low, high)
        return replace(self, ids=window(self.ids, low, high), offsets=offsets, learnt=learnt)

    def place(self, index: int) -> str:
        """Where the user finds the token at a flat index."""
        if self.width:
            return f"row {index // self.width}, column {index % self.width}"
        if self.offsets is not None:
            document = int(self.offsets.searchsorted(index, "right")) - 1
            return f"document {document}, position {index - self.offsets[document]}"
        return f"position {index}"
