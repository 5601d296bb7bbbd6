"""Turn what the user has into arrays. One small reader a format."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset, TensorDataset

from fastfeed.notices import notice
from fastfeed.source import arrays, columns, documents, files, language, table
from fastfeed.source.columns import Column, Columns
from fastfeed.source.description import Description
from fastfeed.source.flat import Tokens
from fastfeed.source.options import ReadOptions
from fastfeed.source.table import Table
from fastfeed.source.tokenizing import check_tokenizer, limited, passages_of, text_columns, tokenize


def read(data: Any, options: ReadOptions) -> Tokens | Table:
    if isinstance(data, Description):
        return data.read(options)
    items = data if isinstance(data, list | tuple) else [data]
    if items and isinstance(items[0], str | os.PathLike):
        if options.tokenizer is None or files.are_paths(items):
            data = read_files(items, options)
        else:
            tokens = tokenize(passages_of(((f"item {at}", text) for at, text in enumerate(items)), None), options)
            data = limited(tokens) if isinstance(data, str) else tokens
    return _interpret(convert(data), options)


def convert(data: Any) -> Tokens | Table | Columns:
    if isinstance(data, Tokens | Table):
        return data
    if isinstance(data, tuple | TensorDataset):
        return table.from_tuple(data if isinstance(data, tuple) else data.tensors)
    if isinstance(data, arrays.Array):
        return arrays.from_array(data)
    if _is(data, "datasets", "DatasetDict"):
        raise TypeError(f"tokens is a DatasetDict; choose one of its splits {list(data)}, as in data['train']")
    if _is(data, "datasets", "Dataset") and data.format["type"] == "custom":  # a transform runs on each access
        return table.from_dataset(data)
    if _is(data, "datasets", "Dataset") or _is(data, "pyarrow", "Table"):
        from fastfeed.source import arrow

        return arrow.from_table(data) if _is(data, "pyarrow", "Table") else arrow.from_dataset(data)
    if isinstance(data, Mapping) or _is(data, "pandas", "DataFrame"):
        return columns.from_mapping(data)
    if _is(data, "datasets.arrow_dataset", "Column"):  # lazy, and slow to index
        data = list(data)
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        first = data[0] if data else None
        records = isinstance(first, Mapping) or (
            isinstance(first, tuple) and any(getattr(x, "ndim", None) for x in first)
        )
        return table.from_dataset(data) if records else arrays.from_list(data)
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, bytes | IterableDataset):
        return table.from_dataset(data)
    raise TypeError(
        f"tokens is a {type(data).__name__}; give a tensor, an array, a list, a table, a path or a finite dataset"
    )


def _is(data: Any, module: str, name: str) -> bool:
    """isinstance, without importing a library that the user has not."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _interpret(data: Tokens | Table | Columns, options: ReadOptions) -> Tokens | Table:
    if isinstance(data, Table):
        return data
    if isinstance(data, Tokens):
        check_tokenizer(data, options.tokenizer)
        return documents.find(data, options.pad_id, options.eos_id)
    if options.tokenizer is not None and "input_ids" not in data:
        texts = {name: values for name, values in data.items() if not isinstance(values, Column)}
        if not (names := text_columns(texts, options.column) or list(texts)):
            raise ValueError(f"the table has no text for the tokenizer (only {list(data)}); leave `tokenizer` out")
        if "label" in data or "labels" in data:
            notice("with a tokenizer, the text alone is learnt; to classify, tokenize the table first")
        rows = zip(*(texts[name] for name in names), strict=True)
        records = ((f"row {at}", dict(zip(names, row, strict=True))) for at, row in enumerate(rows))
        return tokenize(passages_of(records, options.column), options)
    try:
        return language.to_tokens(data, options.pad_id, options.eos_id)
    except language.NotLanguage as reason:
        return table.from_columns(data, str(reason))


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def read_files(paths: Sequence[Any], options: ReadOptions) -> Tokens | Table | Columns:
    shards = []
    for path in (names := files.shards(paths)):
        with _naming(path):
            shards.append(convert(files.load(path, options)))
    tables = [shard for shard in shards if isinstance(shard, dict)]
    if len(tables) == len(shards):
        return columns.join(tables)
    if len(shards) == 1:
        return shards[0]
    # Streams are joined before they are split, since a document may cross shards.
    streams = all(isinstance(shard, Tokens) and shard.is_stream for shard in shards)
    parts = []
    for path, shard in zip(names, shards, strict=True):
        with _naming(path):
            parts.append(language_only(shard if streams and isinstance(shard, Tokens) else _interpret(shard, options)))
    return documents.join(parts)


def language_only(data: Tokens | Table) -> Tokens:
    if isinstance(data, Table):
        raise ValueError(f"the data is not language-model data: {data.reason}; give it a column `input_ids`, or `text`")
    return data
