"""Tables on the host: a column is a flat run of values with a shape, whatever it came from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fastfeed.source.memory import lists
from fastfeed.source.memory.arrays import Raveled, check_dense
from fastfeed.source.refusals import Empty
from fastfeed.source.values.flat import Sliceable, Tokens, check_int64, chunks, joined, joined_offsets
from fastfeed.source.values.stamps import Stamp, stamps_of


@dataclass(frozen=True)
class Column:
    """Row i is `offsets[i + 1] - offsets[i]` items of `shape`. Without offsets, it is one."""

    values: Sliceable
    dtype: torch.dtype  # as batches have it
    rows: int
    shape: tuple[int, ...] = ()
    offsets: np.ndarray | None = None
    on_disk: bool = False
    maps: tuple[Stamp, ...] = ()  # of the files that it reads through memory maps
    classes: tuple[str, ...] | None = None  # what its numbers stand for, where a Dataset says so
    pad: float | None = None  # what a collator pads its ragged rows with; otherwise its name says

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def as_ragged(self) -> "Column":
        if self.offsets is not None or not self.shape:
            return self
        return replace(self, shape=self.shape[1:], offsets=np.arange(self.rows + 1) * self.shape[0])

    def as_tokens(self) -> Tokens:
        """A column of ids as documents if it is ragged, as rows if it has a shape, and else as a stream."""
        return Tokens(
            self.values, self.width if self.shape else None, self.offsets, on_disk=self.on_disk, maps=self.maps
        )

    def dense_if_uniform(self) -> "Column":
        """Dense, if every row has the same length."""
        if self.offsets is None or np.ptp(np.diff(self.offsets)):
            return self
        return replace(self, shape=(int(self.offsets[1]), *self.shape), offsets=None)


# What is not numbers stays a sequence of its values: text to tokenize, or something to drop.
Columns = dict[Any, Column | Sequence[Any]]


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype


def from_mapping(mapping: Mapping[Any, Any]) -> Columns:
    columns = {name: from_values(name, values) for name, values in mapping.items()}
    counts = {name: column.rows if isinstance(column, Column) else len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"the columns differ in their number of rows ({counts}); give each sample a value in each")
    if not any(counts.values()):
        raise Empty("the table is empty; there is nothing to serve")
    return columns


def from_values(name: Any, values: Any) -> Column | Sequence[Any]:
    if isinstance(values, Column):
        return values
    if hasattr(values, "to_numpy"):  # pandas
        values = values.to_numpy()
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"column {name!r} is a single {type(values).__name__}; give it one value for each row")
    if isinstance(values, torch.Tensor) or (isinstance(values, np.ndarray) and values.dtype.kind in "biufc"):
        check_dense(values, f"column {name!r}")
        dtype = values.dtype if isinstance(values, torch.Tensor) else torch_dtype(values.dtype)
        on_disk = isinstance(values, np.memmap)
        shape = tuple(values.shape[1:])
        return Column(Raveled(values), dtype, len(values), shape, on_disk=on_disk, maps=stamps_of(values))
    rows = list(values)
    numbers = lists.as_numbers(name, rows)
    if numbers is None:
        return rows
    dtype = torch.bfloat16 if lists.is_bfloat16(rows) else torch_dtype(numbers.dtype)
    return Column(numbers.values, dtype, len(rows), numbers.shape, numbers.offsets).dense_if_uniform()


def join(tables: Sequence[Columns]) -> Columns:
    """Shards of one table, one below the other."""
    if any(table.keys() != tables[0].keys() for table in tables):
        raise ValueError(f"the shards have different columns ({sorted({tuple(table) for table in tables})})")
    return {name: _join(name, [table[name] for table in tables]) for name in tables[0]}


def _join(name: Any, shards: list[Any]) -> Column | Sequence[Any]:
    if len(shards) == 1:
        return shards[0]
    if not any(isinstance(shard, Column) for shard in shards):
        return [value for shard in shards for value in shard]
    shards = [shard.as_ragged() if isinstance(shard, Column) else None for shard in shards]
    if len({shard and (shard.shape, shard.dtype.is_floating_point, shard.offsets is None) for shard in shards}) > 1:
        raise ValueError(f"column {name!r} has another shape or type in one shard than in the next")
    offsets = None if shards[0].offsets is None else joined_offsets([shard.offsets for shard in shards])
    values = joined([shard.values for shard in shards])
    rows = sum(shard.rows for shard in shards)
    dtypes = {shard.dtype for shard in shards}
    if len(dtypes) == 1:
        dtype = shards[0].dtype
    elif shards[0].dtype.is_floating_point:
        dtype = torch.float64
    else:
        dtype = torch.int64
        for shard in shards:
            for _, chunk in chunks(shard.values) if shard.dtype == torch.uint64 else ():
                check_int64(chunk, f"column {name!r}")
    maps = tuple(stamp for shard in shards for stamp in shard.maps)
    return replace(shards[0], values=values, dtype=dtype, rows=rows, offsets=offsets, maps=maps).dense_if_uniform()
