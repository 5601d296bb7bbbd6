"""Table: data that is served as columns. A column is a flat run of values with a shape, whatever it came from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fastfeed.notices import notice
from fastfeed.source.arrays import Listed, Raveled, check_dense, to_numpy
from fastfeed.source.collated.batches import CollatedFormat
from fastfeed.source.disk import Stamp, stamps_of
from fastfeed.source.options import Empty
from fastfeed.source.slices import Sliceable, check_int64, chunks, joined, joined_offsets, offsets_of
from fastfeed.source.tokens import Numbering, Tokens

NUMBERS = "biufc"  # numpy's kinds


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
    if isinstance(values, torch.Tensor) or (isinstance(values, np.ndarray) and values.dtype.kind in NUMBERS):
        check_dense(values, f"column {name!r}")
        dtype = values.dtype if isinstance(values, torch.Tensor) else torch_dtype(values.dtype)
        on_disk = isinstance(values, np.memmap)
        shape = tuple(values.shape[1:])
        return Column(Raveled(values), dtype, len(values), shape, on_disk=on_disk, maps=stamps_of(values))
    rows = list(values)
    return _from_rows(name, rows) or rows


def _from_rows(name: Any, rows: list[Any]) -> Column | None:
    """Read a list as a column. Returns None if the rows hold text, or something else that is no number."""
    first = next((row for row in rows if row is not None), None)
    if first is None or isinstance(first, str | bytes | Mapping):
        return None
    if type(first) in (bool, int, float) and (scalars := _as_array(name, rows)).dtype.kind in NUMBERS:
        return Column(scalars, torch_dtype(scalars.dtype), len(rows))
    arrays = (_as_array(name, row) for row in rows)
    model = next((array for array in arrays if array.size), _as_array(name, first))
    if model.dtype.kind not in NUMBERS and rows[0] is not None:
        return None
    common = _common_dtype(name, rows, model)
    is_bfloat16 = isinstance(first, torch.Tensor) and first.dtype is torch.bfloat16  # numpy reads it as float32
    dtype = torch.bfloat16 if is_bfloat16 else torch_dtype(common)
    if model.ndim == 0:
        return Column(np.fromiter(map(to_numpy, rows), common, len(rows)), dtype, len(rows))
    if model.ndim == 1:  # these may be millions, so no array is kept for each
        listed = Listed(rows, lambda part, _: _as_dtype(part, common))
        return Column(listed, dtype, len(rows), (), listed.offsets).dense_if_uniform()
    nested = [to_numpy(row) for row in rows]
    offsets = offsets_of([len(array) for array in nested])
    return Column(joined(list(map(Raveled, nested))), dtype, len(rows), model.shape[1:], offsets).dense_if_uniform()


def _common_dtype(name: Any, rows: list[Any], model: np.ndarray) -> np.dtype:
    """Check that each row is like `model` but for its length, and return the dtype that holds them all."""
    dtypes = {model.dtype}
    for at, row in enumerate(rows):
        array = _as_array(name, row)
        is_alike = array.shape[1:] == model.shape[1:] and array.ndim == model.ndim
        if array.dtype.kind not in NUMBERS or not (is_alike or (array.shape == (0,) and model.ndim)):
            raise ValueError(
                f"row {at} of column {name!r} is {row!r:.40}, unlike the others; "
                "rows hold numbers, and only their first dimension may vary"
            )
        if array.size:
            dtypes.add(array.dtype)
    common = np.result_type(*dtypes)
    if common.kind != "f" or any(dtype.kind == "f" for dtype in dtypes):
        return common
    for row in rows:  # numpy would promote uint64 beside a signed type to float64
        check_int64(to_numpy(row), f"column {name!r}")
    return np.dtype(np.int64)


def _as_array(name: Any, values: Any) -> np.ndarray:
    try:
        array = to_numpy(values)
    except ValueError:
        raise ValueError(f"column {name!r} is ragged inside a row; only a row's first dimension may vary") from None
    may_be_huge = array.dtype == object or (array.dtype in (np.float64, np.uint64) and (np.abs(array) >= 2.0**63).any())
    if may_be_huge and _has_huge_integer(values):
        raise ValueError(f"column {name!r} holds an integer that does not fit in int64; remove it")
    return array


def _as_dtype(values: Any, dtype: np.dtype) -> np.ndarray:
    return np.fromiter(values, dtype, len(values)) if type(values) is list else np.asarray(to_numpy(values), dtype)


def _has_huge_integer(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return any(map(_has_huge_integer, values))
    return isinstance(values, int) and not -(2**63) <= values < 2**63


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
    dtype = shards[0].dtype
    if any(shard.dtype != dtype for shard in shards):
        dtype = torch.float64 if dtype.is_floating_point else torch.int64
        for shard in shards:
            for _, chunk in chunks(shard.values) if shard.dtype == torch.uint64 else ():
                check_int64(chunk, f"column {name!r}")
    maps = tuple(stamp for shard in shards for stamp in shard.maps)
    return replace(shards[0], values=values, dtype=dtype, rows=rows, offsets=offsets, maps=maps).dense_if_uniform()


def from_columns(given: Columns, reason: str = Table.reason) -> Table:
    """Make a table for transformers' models: `label` becomes `labels`, and what they cannot take is dropped."""
    kept = {name: column for name, column in given.items() if isinstance(column, Column) and column.width}
    if "label" in kept and "labels" not in kept:
        label = kept.pop("label")
        kept["labels"] = replace(label, dtype=torch.float32 if label.dtype.is_floating_point else torch.int64)
        if "input_ids" in kept:
            kept.pop("idx", None)  # GLUE's row numbers
    if not kept:
        raise ValueError(f"no column holds numbers (only {list(given)}); pass tokenizer= to train on text")
    is_renamed = isinstance(given.get("label"), Column)
    if dropped := [name for name in given if name not in kept and not (name == "label" and is_renamed)]:
        is_nested = any(isinstance(column, list) and isinstance(column[0], Mapping) for column in given.values())
        cure = "; to serve nested samples, pass collate_fn=default_collate" if is_nested else ""
        notice(f"batches leave out the columns {dropped}: they hold text, or nothing that a model takes{cure}")
    return Table(kept, reason=reason)


def from_tuple(members: Sequence[Any], names: Sequence[Any] | None = None) -> Table:
    given = from_mapping(dict(zip(names or range(len(members)), members, strict=True)))
    kept = {}
    for name, column in given.items():
        if not isinstance(column, Column) or column.offsets is not None or not column.width:
            raise ValueError(
                f"member {name or 0} is not numbers of one shape; for ragged rows or text pass a dict of columns, "
                "for documents a list, and for other samples your DataLoader's collate_fn"
            )
        kept[name] = column
    return Table(kept, positional=True, reason="it is a tuple")
