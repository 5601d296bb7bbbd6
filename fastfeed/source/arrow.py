"""Arrow tables and `datasets` objects. Integers are served as int64, as DataLoader serves them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from fastfeed.source.columns import Column, Columns, torch_dtype
from fastfeed.source.flat import joined, offsets_of


class Values(Sequence[Any]):
    """A column that holds no numbers, converted only as it is read."""

    def __init__(self, array: pa.ChunkedArray) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: Any) -> Any:
        return self._array[index].as_py()

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), 1024):
            yield from self._array.slice(start, 1024).to_pylist()


def from_dataset(dataset: Any) -> Columns:
    """`dataset.data` would ignore `select`, `filter` and `shuffle`."""
    shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    table = from_table(dataset.with_format("arrow", columns=shown)[:], on_disk=bool(dataset.cache_files))
    if dataset.format["type"] == "torch":  # that format rounds floats to 32 bits, unless it names a dtype
        stated = dataset.format["format_kwargs"].get("dtype")
        for name, column in table.items():
            if isinstance(column, Column) and (stated or column.dtype.is_floating_point):
                table[name] = replace(column, dtype=stated or torch.float32)
    return table


def from_table(table: pa.Table, on_disk: bool = False) -> Columns:
    if table.num_rows == 0:
        raise ValueError("the table is empty; there is nothing to serve")
    return {name: _column(name, array, on_disk) for name, array in zip(table.column_names, table.columns, strict=True)}


def _plain(array: pa.Array) -> pa.Array:
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def _column(name: str, array: pa.ChunkedArray, on_disk: bool) -> Column | Sequence[Any]:
    chunks = [_plain(chunk) for chunk in array.chunks if len(chunk)]
    levels = []
    missing = array.null_count
    while isinstance(chunks[0].type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        levels.append(np.concatenate([pc.list_value_length(chunk).fill_null(0).to_numpy() for chunk in chunks]))
        chunks = [_plain(chunk.flatten()) for chunk in chunks]
        missing += sum(chunk.null_count for chunk in chunks)
    kind = chunks[0].type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return Values(array)
    if missing:
        raise ValueError(f"column {name!r} has {missing} missing values; fill them, or filter out their rows")
    if any(len(lengths) and np.ptp(lengths) for lengths in levels[1:]):
        raise ValueError(f"column {name!r} is ragged inside a row; only a row's first dimension may vary")
    values = joined([chunk.to_numpy(zero_copy_only=False) for chunk in chunks])
    dtype = torch.int64 if pa.types.is_integer(kind) else torch_dtype(values[:1].dtype)
    shape = tuple(int(lengths.max(initial=0)) for lengths in levels[1:])
    return Column(values, dtype, len(array), shape, offsets_of(levels[0]) if levels else None, on_disk).tidied()
