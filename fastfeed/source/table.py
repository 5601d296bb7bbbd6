"""Table: data that is served as columns. A column is a flat run of values with a shape, whatever it came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fastfeed.source.collated.batches import CollatedFormat
from fastfeed.source.disk import Stamp
from fastfeed.source.slices import Sliceable, check_int64, chunks, joined, joined_offsets
from fastfeed.source.tokens import Numbering, Tokens


@dataclass(frozen=True)
class Column:
    """Row i is `offsets[i + 1] - offsets[i]` items of `shape`. Without offsets, each row is one item."""

    values: Sliceable
    dtype: torch.dtype  # the dtype in batches
    rows: int
    shape: tuple[int, ...] = ()
    offsets: np.ndarray | None = None
    on_disk: bool = False
    maps: tuple[Stamp, ...] = ()  # the files that it reads through memory maps
    classes: tuple[str, ...] | None = None  # what its numbers stand for, where a Dataset says so
    pad: float | None = None  # what a collator pads its ragged rows with; if None, the column's name decides

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def as_ragged(self) -> "Column":
        if self.offsets is not None or not self.shape:
            return self
        return replace(self, shape=self.shape[1:], offsets=np.arange(self.rows + 1) * self.shape[0])

    def as_tokens(self) -> Tokens:
        """View a column of ids as documents if it is ragged, as rows if it has a shape, and else as a stream."""
        return Tokens(
            self.values, self.width if self.shape else None, self.offsets, on_disk=self.on_disk, maps=self.maps
        )

    def dense_if_uniform(self) -> "Column":
        """Drop the offsets if every row has the same length."""
        if self.offsets is None or np.ptp(np.diff(self.offsets)):
            return self
        return replace(self, shape=(int(self.offsets[1]), *self.shape), offsets=None)


# A column that is not numbers stays a sequence of its values: text to tokenize, or something to drop.
Columns = dict[Any, Column | Sequence[Any]]


@dataclass(frozen=True)
class Masking:
    """How `masked` chooses and replaces tokens."""

    probability: float
    mask_id: int
    pad_id: int
    vocab_size: int
    special_ids: tuple[int, ...]


@dataclass(frozen=True)
class Windows:
    """How `windows` cuts series, which lie end to end in the columns."""

    past: int
    future: int
    stride: int
    offsets: np.ndarray  # int64 [series + 1], in time steps
    times: np.ndarray | None = None  # the time of each step, where there is a time column
    features: tuple[Any, ...] | None = None  # the columns of a table that is served as one array

    @property
    def counts(self) -> np.ndarray:
        """The number of windows in each series."""
        return np.maximum((np.diff(self.offsets) - self.past - self.future) // self.stride + 1, 0)

    @property
    def shifts(self) -> np.ndarray:
        """Window i, if it is in series s, starts at step `i * stride + shifts[s]`."""
        counts = self.counts
        return self.offsets[:-1] - (counts.cumsum() - counts) * self.stride


@dataclass(frozen=True)
class Table:
    """Batches are dicts. They are tuples if the names are 0, 1, ..., and a bare tensor if the only name is None."""

    columns: dict[Any, Column]
    positional: bool = False
    masking: Masking | None = None
    windows: Windows | None = None
    by_length: bool = False
    stored_as: torch.dtype | None = None  # the 16-bit type in which float columns are stored
    reason: str = "it is no table of token ids"  # why this is not language-model data
    takes: tuple[str, ...] = ()  # the arguments for documents, such as seq_len, that were applied to make it
    derived: tuple[str, ...] = ()  # columns that were made from the others, which a saved state need not match
    traits: tuple[str, ...] = ()  # see `Reading.traits`
    numbering: Numbering | None = None
    layout: CollatedFormat | None = None  # how a collator's batches are rebuilt; nothing is added to their columns

    @property
    def samples(self) -> int:
        return int(self.windows.counts.sum()) if self.windows else next(iter(self.columns.values())).rows

    @property
    def main_ragged(self) -> Any:
        """The name of the column by whose lengths rows are grouped, or None. Saved states depend on it."""
        ragged = [name for name, column in self.columns.items() if column.offsets is not None and name != "labels"]
        return "input_ids" if "input_ids" in ragged else next(iter(ragged), None)


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype.newbyteorder("="))).dtype


def join_tables(tables: Sequence[Columns]) -> Columns:
    """Stack the shards of one table."""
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
