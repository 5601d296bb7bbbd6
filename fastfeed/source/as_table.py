"""Any data as a table of columns, even where it could be language-model data."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from fastfeed import source
from fastfeed.constants import IGNORE_INDEX
from fastfeed.source import documents, language, overflow, padding, table
from fastfeed.source.arrays import Array, to_numpy
from fastfeed.source.columns import Column, Columns
from fastfeed.source.description import Description
from fastfeed.source.flat import Tokens, mapped, ones
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.passages import text_columns
from fastfeed.source.table import Table
from fastfeed.source.tokenizing import check_tokenizer

ONE_STREAM = "the data is one stream of tokens; cut it into rows first, as with .view(-1, length)"


class TableDescription(Description):
    @abstractmethod
    def read(self, options: ReadOptions) -> Table: ...


@dataclass(frozen=True)
class Ready(TableDescription):
    """Columns that no argument of a feed can change."""

    table: Table

    def read(self, options: ReadOptions) -> Table:
        return self.table


@dataclass(frozen=True)
class Unread(TableDescription):
    """Paths, text or token ids, which need the feed's tokenizer and ids."""

    data: Any
    as_given: bool  # whether the user said that it is not language-model data
    _read: dict[ReadOptions, tuple[Table, Reading]] = field(default_factory=dict)  # for feeds that share it

    def read(self, options: ReadOptions) -> Table:
        if options not in self._read:
            self._read[options] = self._load(options), options.reading
        found, reading = self._read[options]
        options.reading.revisions |= reading.revisions
        options.reading.used_token_dtype |= reading.used_token_dtype
        return found

    def _load(self, options: ReadOptions) -> Table:
        found = self.data if isinstance(self.data, dict) else source.load(self.data, options)
        if isinstance(found, dict) and options.tokenizer is not None and not self.as_given and _is_text(found, options):
            found = source.tokenize_table(found, options)
        if not isinstance(found, Tokens):
            return _from_columns(found, self.as_given)
        was_text = options.reading.ids.count > 0
        return _from_tokens(found, options, was_text, wants_labels=was_text and not self.as_given)


def describe(data: Any, as_given: bool = False) -> TableDescription:
    """What is in memory is converted now, so that a dataset is read once, and its faults are named at once."""
    if isinstance(data, TableDescription):
        return data
    if source.is_paths_or_text(data):
        return Unread(data, as_given)
    if isinstance(data, Array) and (to_numpy(data[:0]).dtype.kind == "f" or (as_given and data.ndim != 2)):
        return Ready(table.from_tuple([data], [None]))
    found = source.load(data, ReadOptions())
    if isinstance(found, Tokens) or (isinstance(found, dict) and not as_given and _is_text(found, ReadOptions())):
        return Unread(found, as_given)
    return Ready(_from_columns(found, as_given))


def _is_text(columns: Columns, options: ReadOptions) -> bool:
    """Beside features or ids, text is only what they were made from."""
    numbers = [column for column in columns.values() if isinstance(column, Column)]
    has_sequences = any(column.shape or column.offsets is not None for column in numbers)
    texts = [name for name, column in columns.items() if not isinstance(column, Column)]
    return not has_sequences and (not numbers or bool(text_columns(texts, options.column)))


def _from_columns(found: Table | Columns, as_given: bool) -> Table:
    if isinstance(found, Table):
        return found
    if as_given:
        return table.from_columns(found, "it was passed through as_columns")
    language.refuse_shifted(found)
    return table.from_columns(found)


def _from_tokens(tokens: Tokens, options: ReadOptions, was_text: bool, wants_labels: bool) -> Table:
    if callable(getattr(options.tokenizer, "get_vocab", None)):
        check_tokenizer(tokens, options.tokenizer)
    if tokens.is_stream:
        tokens = documents.split_stream(tokens, options.eos_id)
        if tokens.is_stream:
            raise ValueError(f"{ONE_STREAM}, or pass the eos_id that ends each document")
    elif options.strips_padding and not tokens.is_settled:
        tokens = padding.strip(tokens, options)

    takes: tuple[str, ...] = ("seq_len",)
    if not (was_text and options.for_encoder):  # those rows are cut already, each with its own special tokens
        takes += ("overflow",)
        if was_text or options.seq_len or options.overflow:
            tokens = _cut(tokens, options.seq_len or tokens.row_length(), options.overflow)
    edges = tokens.boundaries()
    ids = Column(tokens.ids, torch.int64, len(edges) - 1, (), edges).tidied()
    found = Table({"input_ids": ids}, takes=takes)
    if tokens.loss_mask is None and not (wants_labels and not options.for_encoder):
        return found
    loss_mask = ones(len(tokens.ids)) if tokens.loss_mask is None else tokens.loss_mask
    labels = replace(ids, values=mapped(_labels, tokens.ids, loss_mask))
    return replace(found, columns=found.columns | {"labels": labels}, derived=("labels",))


def _cut(tokens: Tokens, seq_len: int, rule: str | None) -> Tokens:
    """No document longer than `seq_len`, and no empty one."""
    tokens = overflow.apply(tokens, seq_len, rule)
    edges = tokens.boundaries()
    long = np.flatnonzero(np.diff(edges) > seq_len)
    cuts = [np.arange(edges[document], edges[document + 1], seq_len) for document in long]
    return replace(tokens, width=None, offsets=np.unique(np.concatenate([edges, *cuts])))


def _labels(ids: np.ndarray, loss_mask: np.ndarray) -> np.ndarray:
    return np.where(loss_mask != 0, ids.astype(np.int64), IGNORE_INDEX)
