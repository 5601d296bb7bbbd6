"""Read Arrow tables and `datasets` objects as columns. Integers are served as int64, as DataLoader serves them."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from fastfeed.backends.jit import LINE, compiled, copy_bytes, prefetch
from fastfeed.source.disk import Stamp
from fastfeed.source.options import Empty
from fastfeed.source.slices import Lazy, check_int64, joined, offsets_of, spans_touched
from fastfeed.source.table import Column, Columns, torch_dtype

AHEAD = 8  # rows: each read misses the cache, and this many can be on their way at once


def from_dataset(dataset: Any) -> Columns:
    shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    maps = tuple(Stamp(file["filename"]) for file in dataset.cache_files if os.path.exists(file["filename"]))
    table = _as_selected(dataset, shown, bool(dataset.cache_files), maps)
    for name, column in table.items():
        if isinstance(column, Column) and (classes := getattr(dataset.features.get(name), "names", None)):
            table[name] = replace(column, classes=tuple(classes))
    if dataset.format["type"] == "torch":  # that format rounds floats to 32 bits, unless it names a dtype
        stated = dataset.format["format_kwargs"].get("dtype")
        for name, column in table.items():
            if isinstance(column, Column) and (stated or column.dtype.is_floating_point):
                table[name] = replace(column, dtype=stated or torch.float32)
    return table


def _as_selected(dataset: Any, shown: list[str] | None, on_disk: bool, maps: tuple[Stamp, ...]) -> Columns:
    """Read the rows that `select`, `filter` or `shuffle` chose, from the private list in which they keep them.

    The public way to those rows builds a table out of one slice for each, which is a hundred times slower.
    """
    if len(dataset) and (indices := getattr(dataset, "_indices", None)) is not None:
        whole = dataset.data.table.select([name for name in dataset.column_names if shown is None or name in shown])
        with contextlib.suppress(ValueError):  # what is wrong may lie only in rows that are not selected
            picked = from_table(whole, on_disk, maps, indices.column(0).to_numpy().astype(np.int64))
            if not any(isinstance(column, Values) and column.fault for column in picked.values()):
                return picked
    return from_table(dataset.with_format("arrow", columns=shown)[:], on_disk, maps)


def from_table(
    table: pa.Table, on_disk: bool = False, maps: tuple[Stamp, ...] = (), rows: np.ndarray | None = None
) -> Columns:
    if table.num_rows == 0:
        raise Empty("the table is empty; there is nothing to serve")
    if len(set(table.column_names)) < table.num_columns:
        raise ValueError(f"two of the columns {table.column_names} have one name; rename one")
    columns = {name: _column(name, table[name], rows) for name in table.column_names}
    return {
        name: replace(column, on_disk=on_disk, maps=maps) if isinstance(column, Column) else column
        for name, column in columns.items()
    }


def _plain(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _column(name: str, array: pa.ChunkedArray, rows: np.ndarray | None) -> Column | Sequence[Any]:
    chunks = [_plain(chunk) for chunk in array.chunks if len(chunk)]
    levels = []
    missing = array.null_count
    while isinstance(chunks[0].type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        levels.append(np.concatenate([pc.list_value_length(chunk).fill_null(0).to_numpy() for chunk in chunks]))
        chunks = [_plain(chunk.flatten()) for chunk in chunks]
        missing += sum(chunk.null_count for chunk in chunks)
    kind = chunks[0].type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return Values(array, rows)
    if missing:
        return Values(array, rows, f"column {name!r} has {missing} missing values; fill them, or filter out their rows")
    if any(len(lengths) and np.ptp(lengths) for lengths in levels[1:]):
        return Values(array, rows, f"column {name!r} is ragged inside a row; only a row's first dimension may vary")
    arrays = [chunk.to_numpy(zero_copy_only=False) for chunk in chunks]
    for each in arrays:
        check_int64(each, f"column {name!r}")
    dtype = torch.int64 if pa.types.is_integer(kind) else torch_dtype(arrays[0].dtype)
    shape = tuple(int(lengths.max(initial=0)) for lengths in levels[1:])
    offsets = offsets_of(levels[0]) if levels else None
    if rows is None:
        return Column(joined(arrays), dtype, len(array), shape, offsets).dense_if_uniform()
    if offsets is None:
        return Column(np.concatenate(arrays)[rows], dtype, len(rows))
    picked = offsets_of(levels[0][rows])
    width = math.prod(shape)
    values = Picked(arrays, offsets[rows] * width, picked * width if shape else picked)
    return Column(values, dtype, len(rows), shape, picked).dense_if_uniform()


class Values(Sequence[Any]):
    """A column that holds no numbers, converted only as it is read. `rows` picks some of them, in any order.

    Numbers that cannot be served have a `fault`, which is raised unless only the table's text is read.
    """

    def __init__(self, array: pa.ChunkedArray, rows: np.ndarray | None, fault: str = "") -> None:
        self.fault = fault
        self._array = array
        self._rows = rows
        self.holds_json = _decoder(array.type) is not None

    def __len__(self) -> int:
        return len(self._array if self._rows is None else self._rows)

    def __getitem__(self, index: Any) -> Any:
        value = self._array[index if self._rows is None else int(self._rows[index])].as_py()
        return _decoded(_decoder(self._array.type), value)

    def __iter__(self) -> Iterator[Any]:
        decode = _decoder(self._array.type)
        return map(functools.partial(_decoded, decode), self._stored()) if decode else self._stored()

    def _stored(self) -> Iterator[Any]:
        if self._rows is not None:
            arrays = self._array.chunks
            edges = offsets_of([len(array) for array in arrays])
            holders = edges.searchsorted(self._rows, "right") - 1
            for holder, row in zip(holders, self._rows - edges[holders], strict=True):
                yield arrays[holder][row].as_py()
            return
        for start in range(0, len(self), 1024):
            yield from self._array.slice(start, 1024).to_pylist()


def _decoder(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """Return a function that parses the JSON in a value, if the type has any. `datasets` stores mixed types as JSON."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and (inner := _decoder(kind.value_type)):
        return lambda values: [_decoded(inner, value) for value in values]
    if isinstance(kind, pa.StructType) and any((fields := {each.name: _decoder(each.type) for each in kind}).values()):
        return lambda struct: {name: _decoded(fields[name], value) for name, value in struct.items()}
    return None


def _decoded(decode: Callable[[Any], Any] | None, value: Any) -> Any:
    return decode(value) if decode and value is not None else value


def records_of(table: pa.Table | pa.RecordBatch) -> Iterator[dict[str, Any]]:
    """Yield a table's rows, with their JSON parsed."""
    decode = _decoder(pa.struct(table.schema))
    for start in range(0, len(table), 1024):
        yield from (_decoded(decode, row) for row in table.slice(start, 1024).to_pylist())


class Picked(Lazy):
    """Rows in another order. Row i is at `offsets[i]` here, and at `starts[i]` in `arrays` laid end to end.

    No row crosses two arrays.
    A dataset has a thousand arrays for each million rows, and a shuffled slice touches them all. So rows are copied by
    their addresses, which takes the same time however many arrays there are.
    """

    def __init__(self, arrays: Sequence[np.ndarray], starts: np.ndarray, offsets: np.ndarray) -> None:
        self._arrays = [np.ascontiguousarray(array) for array in arrays]
        self._starts = starts
        self._offsets = offsets
        self.size = int(offsets[-1])
        self._edges = offsets_of([len(array) for array in arrays])
        self._addresses = np.array([array.ctypes.data for array in self._arrays], np.intp)

    def __reduce__(self) -> tuple[Any, ...]:
        return Picked, (self._arrays, self._starts, self._offsets)  # a copy has other addresses

    def read(self, start: int, stop: int) -> np.ndarray:
        out = np.empty(stop - start, self._arrays[0].dtype)
        if len(out):
            first, end = spans_touched(self._offsets, start, stop)
            sources = _addresses_of(self._starts[first:end], self._edges, self._addresses, out.itemsize)
            _copy_rows(out, sources, self._offsets[first : end + 1] - start)
        return out


@compiled
def _addresses_of(starts: np.ndarray, edges: np.ndarray, addresses: np.ndarray, itemsize: int) -> np.ndarray:
    """Find each row's address by bisection. All rows take each step together, so that their cache misses overlap."""
    holders = np.zeros(len(starts), np.int64)
    size = len(addresses)
    while size > 1:
        half = size // 2
        for row in range(len(starts)):
            holders[row] += half * (edges[np.uint64(holders[row] + half)] <= starts[row])
        size -= half
    for row in range(len(starts)):
        holders[row] = addresses[holders[row]] + (starts[row] - edges[holders[row]]) * itemsize
    return holders


@compiled
def _copy_rows(out: np.ndarray, sources: np.ndarray, offsets: np.ndarray) -> None:
    """Copy row i to `offsets[i]`. The first may begin before `out` does, and the last may end after it."""
    for row in range(len(sources)):
        coming = sources[min(row + AHEAD, len(sources) - 1)]
        for line in range(3):
            prefetch(coming + line * LINE)
        low = max(offsets[row], 0)
        high = min(offsets[row + 1], len(out))
        source = sources[row] + (low - offsets[row]) * out.itemsize
        copy_bytes(np.intp(out.ctypes.data) + low * out.itemsize, source, (high - low) * out.itemsize)
