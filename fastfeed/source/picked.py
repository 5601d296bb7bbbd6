"""Rows of a table in another order, read from where they lie."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from fastfeed.backends.jit import compiled
from fastfeed.source.flat import offsets_of


class Picked:
    """Row i is at `offsets[i]` here, and at `starts[i]` in `arrays` laid end to end. No row crosses two arrays.

    A dataset has a thousand arrays for each million rows, and a shuffled slice touches them all. So rows are copied by
    their addresses, which takes the same time however many arrays there are.
    """

    def __init__(self, arrays: Sequence[np.ndarray], starts: np.ndarray, offsets: np.ndarray) -> None:
        self._arrays = [np.ascontiguousarray(array) for array in arrays]
        self._starts = starts
        self._offsets = offsets
        self._edges = offsets_of([len(array) for array in arrays])
        self._addresses = np.array([array.ctypes.data for array in self._arrays], np.intp)

    def __reduce__(self) -> tuple[Any, ...]:
        return Picked, (self._arrays, self._starts, self._offsets)  # a copy has other addresses

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        out = np.empty(max(stop - start, 0), self._arrays[0].dtype)
        if len(out):
            first = int(self._offsets.searchsorted(start, "right")) - 1
            _copy_rows(out, start, first, self._starts, self._offsets, self._edges, self._addresses)
        return out


@intrinsic
def _copy_bytes(_: Any, destination: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate


@compiled
def _copy_rows(
    out: np.ndarray, start: int, row: int, starts: np.ndarray, offsets: np.ndarray, edges: np.ndarray, addresses: Any
) -> None:
    done = 0
    while done < len(out):
        skipped = start + done - offsets[row]
        count = min(offsets[row + 1] - offsets[row] - skipped, len(out) - done)
        if count:
            low = 0  # bisect for the array that holds the row
            size = len(addresses)
            while size > 1:
                half = size // 2
                low += half * (edges[low + half] <= starts[row])
                size -= half
            source = addresses[low] + (starts[row] + skipped - edges[low]) * out.itemsize
            _copy_bytes(np.intp(out.ctypes.data) + done * out.itemsize, source, count * out.itemsize)
            done += count
        row += 1
