"""Read tensors, arrays, memory maps and Python lists a slice at a time, without a copy of the whole."""

import contextlib
import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from fastfeed.source.disk import stamps_of
from fastfeed.source.options import Empty
from fastfeed.source.slices import Lazy, concatenate, offsets_of, spans_touched
from fastfeed.source.tokens import Tokens, of_integers

Array = torch.Tensor | np.ndarray
NUMBERS = "biufc"  # numpy's kinds


def to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy(force=True)
    return np.asarray(values)


class Raveled(Lazy):
    """Reads an array of any strides, on any device, in row-major order."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._width = math.prod(array.shape[1:])
        self.size = len(array) * self._width

    def read(self, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return to_numpy(self._array[:0]).reshape(-1)
        first, skipped = divmod(start, self._width)
        end = -(-stop // self._width)
        if self._width <= stop - start:
            return to_numpy(self._array[first:end]).reshape(-1)[skipped : skipped + stop - start]
        pieces = [  # from one or two rows, which may be far too long to copy whole
            Raveled(self._array[row])[max(start - row * self._width, 0) : stop - row * self._width]
            for row in range(first, end)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def mapping(self) -> np.ndarray | None:
        """Return all the values as a memory map, if they are one."""
        array = self._array
        return array.reshape(-1) if isinstance(array, np.memmap) and array.flags.c_contiguous else None


def check_dense(array: Array, name: str) -> None:
    if isinstance(array, torch.Tensor) and (array.is_meta or array.is_nested or array.layout != torch.strided):
        raise TypeError(f"{name} is a meta, nested or sparse tensor; pass a dense tensor, or a list of sequences")


def from_array(array: Array) -> Tokens:
    check_dense(array, "tokens")
    if array.ndim not in (1, 2):
        raise ValueError(f"tokens has shape {tuple(array.shape)}; give a 1-D stream or 2-D rows")
    if 0 in array.shape:
        raise Empty(f"tokens is empty (shape {tuple(array.shape)}); there is nothing to serve")
    width = array.shape[1] if array.ndim == 2 else None
    return of_integers(Tokens(Raveled(array), width, on_disk=isinstance(array, np.memmap), maps=stamps_of(array)))


class Listed(Lazy):
    """Reads flat rows end to end. Without a `dtype`, each slice finds its own, and must be plain numbers."""

    def __init__(self, rows: Sequence[Any], offsets: np.ndarray, dtype: np.dtype | None = None) -> None:
        self._rows = rows
        self._offsets = offsets
        self._dtype = dtype
        self.size = int(offsets[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        if start == stop:
            return np.empty(0, self._dtype or np.int64)
        rows = self._rows_between(start, stop)[1]
        if isinstance(rows[0], Array):
            arrays = [to_numpy(row) for row in rows if len(row)]
            values = np.concatenate(arrays if self._dtype is not None else list(map(plain_numbers, arrays)))
        elif self._dtype is not None:
            values = np.fromiter(chain.from_iterable(rows), self._dtype, stop - start)
        else:
            values = np.array(list(chain.from_iterable(rows)))
        return plain_numbers(values) if self._dtype is None else values.astype(self._dtype, copy=False)

    def _rows_between(self, start: int, stop: int) -> tuple[int, list[Any]]:
        """Return the number of the first row that these flat indices touch, and the touched part of each row."""
        first, end = spans_touched(self._offsets, start, stop)
        rows = list(self._rows[first:end])
        bounds = self._offsets[[first, end - 1]].tolist()
        if len(rows) == 1:
            return first, [rows[0][start - bounds[0] : stop - bounds[0]]]
        return first, [rows[0][start - bounds[0] :], *rows[1:-1], rows[-1][: stop - bounds[1]]]


def plain_numbers(values: np.ndarray) -> np.ndarray:
    """Raise unless the values are flat numbers. Huge floats may be integers that had no common type, so they fail."""
    if values.ndim != 1 or values.dtype.kind not in NUMBERS or values.dtype == np.uint64:
        raise TypeError
    if values.dtype == np.float64 and (np.abs(values[np.isfinite(values)]) >= 2**53).any():
        raise TypeError
    return values


class _ListedIds(Listed):
    """Reads lists of token ids. If a slice is not all integers, it goes row by row, to name what is wrong."""

    def __init__(self, rows: Sequence[Any], offsets: np.ndarray, place: str) -> None:
        super().__init__(rows, offsets)
        self._place = place  # has a gap for the row's number

    def read(self, start: int, stop: int) -> np.ndarray:
        with contextlib.suppress(ValueError, TypeError, RuntimeError):
            if (ids := super().read(start, stop)).dtype.kind in "iu":
                return ids
        first, rows = self._rows_between(start, stop)
        return concatenate([_integers(row, self._place.format(at)) for at, row in enumerate(rows, first) if len(row)])


def _integers(values: Any, where: str) -> np.ndarray:
    """Convert `values` to a 1-D array of integers, or name the first that is not one."""
    try:
        array = to_numpy(values)
    except ValueError:  # ragged below this level
        array = np.empty((0, 0))
    if array.ndim != 1:
        raise ValueError(f"{where} is not a flat sequence of ids; give one id for each token")
    if array.dtype.kind in "iu":
        return array
    items = array.tolist() if isinstance(values, Array) else values
    odd = next(
        (at for at, item in enumerate(items) if not isinstance(item, int | np.integer) or abs(int(item)) >> 32), 0
    )
    raise TypeError(f"{where} holds {items[odd]!r}, which is not a token id; ids are integers below 2^32")


def from_list(items: Sequence[Any]) -> Tokens:
    """Read a list of ids as a stream, and a list of sequences as documents."""
    if len(items) == 0:
        raise Empty("tokens is empty; there is nothing to serve")
    if not _is_sequence(items[0]):
        return Tokens(_ListedIds([items], offsets_of([len(items)]), "tokens"))
    try:
        offsets = offsets_of(np.fromiter(map(len, items), np.int64, len(items)))
    except TypeError:
        odd = next(at for at, item in enumerate(items) if not _is_sequence(item))
        raise TypeError(f"document {odd} is {items[odd]!r}, not a sequence of ids; give each one as a list") from None
    return Tokens(_ListedIds(items, offsets, "document {}"), offsets=offsets)


def _is_sequence(item: Any) -> bool:
    return item.ndim > 0 if isinstance(item, Array) else isinstance(item, Sequence)
