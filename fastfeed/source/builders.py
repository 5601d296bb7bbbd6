"""Small functions that describe a source for FastFeed. They can be nested.

Data in memory is taken as it is at the call, so a dataset is read once however many feeds share it, and what is wrong
with it is said at once. Paths and text wait for the feed, which brings the tokenizer.
"""

import os
from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fastfeed import arguments, source
from fastfeed.arguments import integer
from fastfeed.source import language, table
from fastfeed.source.arrays import Array, to_numpy
from fastfeed.source.columns import Column, Columns
from fastfeed.source.description import Description
from fastfeed.source.flat import Tokens
from fastfeed.source.options import ReadOptions
from fastfeed.source.series import from_series
from fastfeed.source.table import Masking, Table


def masked(data: Any, tokenizer: Any, probability: float = 0.15) -> Description:
    """Masked-language-model batches from a table with `input_ids`, or from rows of ids.

    Each token but the tokenizer's special ones is chosen with `probability`. Of those, 80% become the mask token, 10%
    a random token, and 10% stay. `labels` holds the chosen tokens, and -100 elsewhere. The choice is a function of the
    seed, the epoch, the row and the column: new in each epoch, and the same after a resume on any number of ranks.
    """
    tokenizer = arguments.tokenizer(tokenizer)
    if getattr(tokenizer, "mask_token_id", None) is None:
        raise ValueError("the tokenizer has no mask token; use that of a masked language model, such as BERT's")
    if not 0 < probability <= 1:
        raise ValueError(f"probability={probability} is not a share; pass a value above 0, up to 1")
    pad_id = tokenizer.pad_token_id or 0
    special_ids = tuple(sorted({pad_id, *tokenizer.all_special_ids}))
    masking = Masking(float(probability), tokenizer.mask_token_id, pad_id, len(tokenizer), special_ids)
    inner = as_table(data)
    if isinstance(inner, InMemory):
        _maskable_ids(inner.table)
    return Masked(inner, masking)


def by_length(data: Any) -> Description:
    """A table whose shuffled batches hold rows of about one length, so that they need little padding."""
    return Served(as_table(data), {"by_length": True})


def in_16_bits(data: Any, dtype: torch.dtype = torch.float16) -> Description:
    """A table whose float columns, except `labels`, are stored in `dtype`. Batches have their own dtype again."""
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"dtype={dtype} is not a 16-bit float; pass torch.float16 or torch.bfloat16")
    return Served(as_table(data), {"stored_as": dtype})


def windows(series: Any, past: int, future: int, *, stride: int = 1, groups: Any = None) -> Description:
    """Batches of `(past, future)`: [B, past, ...] and the [B, future, ...] that follows it, never across two series.

    `series` is one array [time, ...], or a list of them. With `groups`, it is one array of many series, and `groups`
    names each row's. A series shorter than `past + future` gives no window.
    """
    past = integer("past", past, 1)
    future = integer("future", future, 1)
    stride = integer("stride", stride, 1)
    return InMemory(from_series(series, past, future, stride, groups))


class TableDescription(Description):
    """Data that is served as columns, even where it could be language-model data."""

    @abstractmethod
    def read(self, options: ReadOptions) -> Table: ...


def as_table(data: Any) -> TableDescription:
    if isinstance(data, TableDescription):
        return data
    if isinstance(data, str | os.PathLike):
        return OnDisk(data)
    if isinstance(data, Array) and to_numpy(data[:0]).dtype.kind == "f":
        return InMemory(table.from_tuple([data], [None]))
    return InMemory(_to_table(source.convert(data)))


@dataclass(frozen=True)
class InMemory(TableDescription):
    table: Table

    def read(self, options: ReadOptions) -> Table:
        return self.table


@dataclass(frozen=True)
class OnDisk(TableDescription):
    path: str | os.PathLike[str]
    _tables: dict[ReadOptions, Table] = field(default_factory=dict)  # so that feeds which share it read it once

    def read(self, options: ReadOptions) -> Table:
        if options not in self._tables:
            self._tables[options] = _to_table(source.read_files([self.path], options))
        return self._tables[options]


@dataclass(frozen=True)
class Served(TableDescription):
    inner: TableDescription
    changes: dict[str, Any]  # to the fields of its Table

    def read(self, options: ReadOptions) -> Table:
        return replace(self.inner.read(options), **self.changes)


@dataclass(frozen=True)
class Masked(TableDescription):
    inner: TableDescription
    masking: Masking

    def read(self, options: ReadOptions) -> Table:
        found = self.inner.read(options)
        kept = {name: column for name, column in found.columns.items() if name not in ("labels", "special_tokens_mask")}
        kept["input_ids"] = replace(_maskable_ids(found), dtype=torch.int64)
        return replace(found, columns=kept, masking=self.masking)


def _maskable_ids(found: Table) -> Column:
    ids = found.columns.get("input_ids")
    if ids is None or ids.dtype.is_floating_point or ids.as_ragged().offsets is None or ids.as_ragged().shape:
        raise ValueError(f"masked() needs a column `input_ids` with a row of ids each (found {list(found.columns)})")
    return ids


def _to_table(found: Tokens | Table | Columns) -> Table:
    if isinstance(found, Table):
        return found
    if not isinstance(found, Tokens):
        language.refuse_shifted(found)
        return table.from_columns(found)
    if found.is_stream:
        raise ValueError("the data is one stream of tokens; cut it into rows first, as with .view(-1, length)")
    edges = found.boundaries()
    return Table({"input_ids": Column(found.ids, torch.int64, len(edges) - 1, (), edges).tidied()})
