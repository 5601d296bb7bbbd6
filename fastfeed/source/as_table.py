"""Read any data as a table of columns, even where it could be language-model data."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fastfeed.constants import IGNORE_INDEX
from fastfeed.source import boundaries, language, padding
from fastfeed.source.arrays import Array, to_numpy
from fastfeed.source.columns import from_columns, from_tuple
from fastfeed.source.dataset import is_dataset
from fastfeed.source.description import Description, SharedRead
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import is_paths_or_text, load, tokenize_table
from fastfeed.source.slices import Mapped, not_equal, ones
from fastfeed.source.table import Column, Columns, Table
from fastfeed.source.text.passages import text_columns
from fastfeed.source.text.tokenizing import check_tokenizer
from fastfeed.source.tokens import Tokens

ONE_STREAM = "the data is one stream of tokens; cut it into rows first, as with .view(-1, length)"
BUILT = "it was passed through a builder"
CUTTING = ("seq_len", "overflow")


@dataclass(frozen=True)
class TableDescription(Description):
    """Describes a table by the function that reads it."""

    reader: Callable[[ReadOptions, Reading], Table]
    in_memory: Table | Tokens | Columns | None = None  # what is known already, so that a builder can refuse it at once
    dataset: Any = None  # the map-style dataset inside, if a feed may hand it to a collator instead
    built_with: dict[str, Any] = field(default_factory=dict)  # the fields that the builders set in a Table

    def read(self, options: ReadOptions, reading: Reading) -> Table:
        return self.reader(options, reading)


def describe(data: Any, as_given: bool = False) -> TableDescription:
    """Convert what is in memory now, so that a dataset is read once and its faults are named at once.

    Paths, text and token ids wait for the feed's tokenizer and ids. With `as_given`, nothing is tokenized or labelled.
    """
    if isinstance(data, TableDescription):
        return data
    if is_paths_or_text(data) or isinstance(data, Description):
        return TableDescription(SharedRead(partial(_load, data, as_given)))
    if isinstance(data, Array) and (to_numpy(data[:0]).dtype.kind == "f" or (as_given and data.ndim != 2)):
        return of_table(from_tuple([data], [None]))
    found = load(data, ReadOptions(), Reading())
    if isinstance(found, Tokens) or (isinstance(found, dict) and not as_given and _is_text(found, ReadOptions())):
        return TableDescription(SharedRead(partial(_load, found, as_given)), found)
    return of_table(_as_table(found, as_given))


def around(data: Any, reader: Callable[[ReadOptions, Reading], Table], **built_with: Any) -> TableDescription:
    """Describe a builder's table. With a collator, a feed skips `reader` and sets `built_with` on what it collates."""
    if isinstance(data, TableDescription):
        return TableDescription(reader, None, data.dataset, data.built_with | built_with)
    is_samples = is_dataset(data) and not isinstance(data, Array)
    return TableDescription(reader, None, data if is_samples else None, built_with)


def describe_later(data: Any) -> TableDescription:
    """Like `describe`, but a dataset waits for the feed, whose collator may be the only one that can read it."""
    if not is_dataset(data) or isinstance(data, Array):
        return describe(data)
    return TableDescription(SharedRead(partial(_read_described, data)))


def _read_described(data: Any, options: ReadOptions, reading: Reading) -> Table:
    return describe(data).read(options, reading)


def of_table(found: Table) -> TableDescription:
    return TableDescription(partial(_unpadded_and_cut, found), found)


def _load(data: Any, as_given: bool, options: ReadOptions, reading: Reading) -> Table:
    found = data if isinstance(data, dict) else load(data, options, reading)
    if isinstance(found, dict) and options.tokenizer is not None and not as_given and _is_text(found, options):
        found = tokenize_table(found, options, reading)
    if not isinstance(found, Tokens):
        return _unpadded_and_cut(_as_table(found, as_given), options, reading)
    return _from_tokens(found, options, reading, as_given)


def _is_text(columns: Columns, options: ReadOptions) -> bool:
    """Whether to tokenize a table. Text beside features or ids is only what they were made from."""
    numbers = [column for column in columns.values() if isinstance(column, Column)]
    has_sequences = any(column.shape or column.offsets is not None for column in numbers)
    texts = [name for name, column in columns.items() if not isinstance(column, Column)]
    return not has_sequences and (not numbers or bool(text_columns(texts, options.column)))


def _as_table(found: Table | Columns, as_given: bool) -> Table:
    if isinstance(found, Table):
        return found
    if as_given:
        return from_columns(found, "it was passed through as_columns")
    language.refuse_shifted(found)
    return from_columns(found, BUILT)


def _from_tokens(tokens: Tokens, options: ReadOptions, reading: Reading, as_given: bool) -> Table:
    was_text = reading.ids.count > 0
    if callable(getattr(options.tokenizer, "get_vocab", None)):
        check_tokenizer(tokens, options.tokenizer)
    if tokens.is_stream:
        tokens = boundaries.split_stream(tokens, options.eos_id)
        if tokens.is_stream:
            raise ValueError(f"{ONE_STREAM}, or pass the eos_id that ends each document")
    if was_text and not options.for_encoder:
        options = replace(options, seq_len=options.seq_len or tokens.row_length())

    edges = tokens.boundaries()
    ids = Column(tokens.ids, torch.int64, len(edges) - 1, (), edges).dense_if_uniform()
    found = Table({"input_ids": ids}, reason=BUILT, numbering=tokens.numbering)
    if tokens.loss_mask is not None or (was_text and not as_given and not options.for_encoder):
        loss_mask = ones(len(tokens.ids)) if tokens.loss_mask is None else tokens.loss_mask
        labels = replace(ids, values=Mapped(_labels, tokens.ids, loss_mask))
        found = replace(found, columns=found.columns | {"labels": labels}, derived=("labels",))
    if was_text and options.for_encoder:  # its rows are cut already, each with its own special tokens
        return replace(found, takes=CUTTING)
    is_unpadded = tokens.tokenizer is not None or tokens.is_settled
    return _unpadded_and_cut(found, replace(options, strips_padding=False) if is_unpadded else options, reading)


def _unpadded_and_cut(found: Table, options: ReadOptions, reading: Reading) -> Table:
    """Strip the padding from `input_ids` and cut them, if the feed asks for that, with each column that lies beside."""
    reading.traits.update(found.traits)
    ids = found.columns.get("input_ids")
    if ids is None or ids.as_ragged().offsets is None or ids.as_ragged().shape:
        return found
    beside = [name for name, column in found.columns.items() if language.alike(column, ids)]
    columns = dict(found.columns)

    def set_rows(name: str, tokens: Tokens) -> None:
        edges = tokens.boundaries()
        ragged = replace(columns[name], values=tokens.ids, rows=len(edges) - 1, shape=(), offsets=edges)
        columns[name] = ragged.dense_if_uniform()

    if options.strips_padding and "attention_mask" not in columns:
        stripped = padding.strip(ids.as_tokens(), options, reading)
        if len(stripped.ids) < len(ids.values):
            reading.traits.add("padding")
            for name in beside:
                set_rows(name, replace(stripped, ids=padding.alongside(stripped, columns[name].values)))
    can_be_cut = _can_be_cut(found, beside, options)
    if can_be_cut:
        reading.used_options |= set(CUTTING)
    if not (can_be_cut and (options.seq_len or options.overflow)):
        return replace(found, columns=columns)
    loss_mask = not_equal(columns["labels"].values, IGNORE_INDEX) if "labels" in columns else None
    for name in beside:
        tokens = replace(columns[name].as_tokens(), loss_mask=loss_mask if name == "input_ids" else None)
        cut = _cut(replace(tokens, numbering=found.numbering), options.seq_len or tokens.row_length(), options.overflow)
        set_rows(name, cut)
    return replace(found, columns=columns, takes=CUTTING, numbering=cut.numbering)


def _can_be_cut(found: Table, beside: list[str], options: ReadOptions) -> bool:
    """Whether rows may be cut: not a classifier's, nor padded ones, nor an encoder's, which have special tokens."""
    is_padded = "attention_mask" in found.columns and found.columns["input_ids"].offsets is None
    return found.reason == BUILT and len(beside) == len(found.columns) and not options.for_encoder and not is_padded


def _cut(tokens: Tokens, seq_len: int, rule: str | None) -> Tokens:
    """Cut documents so that none is longer than `seq_len`, and drop the empty ones."""
    tokens = boundaries.apply_overflow(tokens, seq_len, rule)
    edges = tokens.boundaries()
    long = np.flatnonzero(np.diff(edges) > seq_len)
    cuts = [np.arange(edges[document], edges[document + 1], seq_len) for document in long]
    return tokens.cut_at(np.unique(np.concatenate([edges, *cuts])))


def _labels(ids: np.ndarray, loss_mask: np.ndarray) -> np.ndarray:
    return np.where(loss_mask != 0, ids.astype(np.int64), IGNORE_INDEX)
