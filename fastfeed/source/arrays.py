"""Read tensors, arrays, memory maps and Python lists a slice at a time, without a copy of the whole."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fastfeed.source.disk import stamps_of
from fastfeed.source.options import Empty
from fastfeed.source.slices import Sliceable, concatenate, offsets_of, overlaps
from fastfeed.source.tokens import Tokens, of_integers

Array = torch.Tensor | np.ndarray


def to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy(force=True)
    return np.asarray(values)


class Raveled:
    """Reads an array of any strides, on any device, in row-major order."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self._width = math.prod(array.shape[1:])

    def __len__(self) -> int:
        return len(self._array) * self._width

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        if start >= stop:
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
    is_on_host = isinstance(array, np.ndarray) or array.is_cpu
    is_flat = is_on_host and to_numpy(array).flags.c_contiguous
    ids: Sliceable = to_numpy(array).reshape(-1) if is_flat else Raveled(array)
    return of_integers(Tokens(ids, width, on_disk=isinstance(array, np.memmap), maps=stamps_of(array)))


class Listed:
    """Reads flat rows end to end. `convert` is given a part of a row and the row's number, and returns an array."""

    def __init__(self, rows: Sequence[Any], convert: Callable[[Any, int], np.ndarray]) -> None:
        self._rows = rows
        self._convert = convert
        self.offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, span: slice) -> np.ndarray:
        return concatenate([self._convert(self._rows[at][part], at) for at, part in overlaps(self.offsets, span)])


def from_list(items: Sequence[Any]) -> Tokens:
    """Read a list of ids as a stream, and a list of sequences as documents."""
    if len(items) == 0:
        raise Empty("tokens is empty; there is nothing to serve")
    if not _is_sequence(items[0]):
        return Tokens(Listed([items], lambda ids, _: _integers(ids, "tokens")))
    try:
        documents = Listed(items, lambda ids, at: _integers(ids, f"document {at}"))
    except TypeError:
        odd = next(at for at, item in enumerate(items) if not _is_sequence(item))
        raise TypeError(f"document {odd} is {items[odd]!r}, not a sequence of ids; give each one as a list") from None
    return Tokens(documents, offsets=documents.offsets)


def _is_sequence(item: Any) -> bool:
    return item.ndim > 0 if isinstance(item, Array) else isinstance(item, Sequence)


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
    odd = next((item for item in items if not isinstance(item, int | np.integer) or abs(int(item)) >> 32), items[0])
    raise TypeError(f"{where} holds {odd!r}, which is not a token id; ids are integers below 2^32")
