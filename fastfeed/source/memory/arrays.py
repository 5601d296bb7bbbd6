"""Tensors, arrays, memory maps and lists, read without a copy of the whole."""

import contextlib
import functools
import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from fastfeed.source.refusals import Empty
from fastfeed.source.values.flat import Joined, Tokens, check_int64, offsets_of
from fastfeed.source.values.stamps import stamps_of

Array = torch.Tensor | np.ndarray
MANY = 64  # documents


def to_numpy(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return (values.float() if values.is_floating_point() and values.itemsize < 4 else values).numpy(force=True)
    return np.asarray(values)


class Raveled:
    """An array of any strides, on any device, in row-major order."""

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
        """All of it as a memory map, if it is one."""
        array = self._array
        return array.reshape(-1) if isinstance(array, np.memmap) and array.flags.c_contiguous else None


def _integers(values: Any, where: str) -> np.ndarray:
    """`values` as a 1-D array of integers, or an error that names the first one that is not."""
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


def of_integers(tokens: Tokens) -> Tokens:
    """Floats are refused even where they are whole, since a narrow float has already rounded the larger ids."""
    head = tokens.ids[:4096]
    if head.dtype.kind not in "iu":
        odd = np.flatnonzero(head != np.floor(head)) if head.dtype.kind == "f" else head[:0]
        example = f" ({head[odd[0]]} at {tokens.place(int(odd[0]))})" if len(odd) else ""
        raise TypeError(
            f"the ids have dtype {head.dtype}{example}; token ids are integers, so convert them if they are"
        )
    return tokens


def from_list(items: Sequence[Any]) -> Tokens:
    """A list of ids is a stream, and a list of sequences is documents."""
    if len(items) == 0:
        raise Empty("tokens is empty; there is nothing to serve")
    if not _is_sequence(items[0]):
        return Tokens(Joined(offsets_of([len(items)]), functools.partial(_from_stream, items)))
    try:
        offsets = offsets_of(np.fromiter(map(len, items), np.int64, len(items)))
    except TypeError:
        odd = next(at for at, item in enumerate(items) if not _is_sequence(item))
        raise TypeError(f"document {odd} is {items[odd]!r}, not a sequence of ids; give each one as a list") from None
    return Tokens(Documents(items, offsets), offsets=offsets)


def _from_stream(ids: Sequence[Any], _: int, start: int, stop: int) -> np.ndarray:
    return _integers(ids[start:stop], "tokens")


def _from_document(documents: Sequence[Any], at: int, start: int, stop: int) -> np.ndarray:
    return _integers(documents[at][start:stop], f"document {at}")


class Documents(Joined):
    """Many short ones are converted in one call. One by one is for the few, and for naming what is wrong."""

    def __init__(self, items: Sequence[Any], offsets: np.ndarray) -> None:
        super().__init__(offsets, functools.partial(_from_document, items))
        self._items = items

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        if start >= stop:
            return np.empty(0, np.int64)
        first = int(self._offsets.searchsorted(start))
        last = int(self._offsets.searchsorted(stop, "right")) - 1
        if last - first >= MANY and self._offsets[last] > self._offsets[first]:
            whole = self._items[first:last]
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                ids = np.concatenate(whole) if isinstance(whole[0], Array) else np.array(list(chain(*whole)))
                if ids.ndim == 1 and ids.dtype.kind in "iu" and ids.dtype != np.uint64:
                    head = self[start : self._offsets[first]]
                    tail = self[self._offsets[last] : stop]
                    for part in (head, tail):
                        check_int64(part, "tokens")
                    return np.concatenate([head, ids, tail], dtype=np.int64, casting="unsafe")
        return super().__getitem__(span)


def _is_sequence(item: Any) -> bool:
    return item.ndim > 0 if isinstance(item, Array) else isinstance(item, Sequence)
