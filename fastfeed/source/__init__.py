"""Turn what the user has into arrays. One small reader a format."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fastfeed.source import arrays, columns, documents, files, language
from fastfeed.source.columns import Column, Columns
from fastfeed.source.flat import Tokens
from fastfeed.source.tokenizing import Recipe, identity, limited, passages_of, text_columns, tokenize


def read(data: Any, recipe: Recipe) -> Tokens:
    items = data if isinstance(data, list | tuple) else [data]
    if items and isinstance(items[0], str | os.PathLike):
        if recipe.tokenizer is None or all(map(files.names_a_path, items)):
            data = _read_files(items, recipe)
        else:
            tokens = tokenize(passages_of(((f"item {at}", text) for at, text in enumerate(items)), None), recipe)
            data = limited(tokens) if isinstance(data, str) else tokens
    return _interpret(_convert(data), recipe)


def _convert(data: Any) -> Tokens | Columns:
    if isinstance(data, Tokens):
        return data
    if isinstance(data, arrays.Array):
        return arrays.from_array(data)
    if _is(data, "datasets", "DatasetDict"):
        raise TypeError(f"tokens is a DatasetDict; choose one of its splits {list(data)}, as in data['train']")
    if _is(data, "datasets", "Dataset") or _is(data, "pyarrow", "Table"):
        from fastfeed.source import arrow

        return arrow.from_table(data) if _is(data, "pyarrow", "Table") else arrow.from_dataset(data)
    if isinstance(data, Mapping):
        return columns.from_mapping(data)
    if _is(data, "datasets.arrow_dataset", "Column"):  # lazy, and slow to index
        data = list(data)
    if isinstance(data, Sequence) and not isinstance(data, str | bytes | tuple):
        return arrays.from_list(data)
    raise TypeError(f"tokens is a {type(data).__name__}; give a tensor, an array, a list, a table or a path")


def _is(data: Any, module: str, name: str) -> bool:
    """isinstance, without importing a library that the user has not."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _interpret(data: Tokens | Columns, recipe: Recipe) -> Tokens:
    if isinstance(data, Tokens):
        if (
            data.tokenizer
            and recipe.tokenizer is not None
            and data.tokenizer["hash"] != identity(recipe.tokenizer)["hash"]
        ):
            raise ValueError(
                f"the data was tokenized by {data.tokenizer['name']!r}, whose vocabulary is not that of "
                f"{recipe.tokenizer.name_or_path!r}; run `fastfeed prepare` again with this model"
            )
        return documents.find(data, recipe.pad_id, recipe.eos_id)
    if recipe.tokenizer is not None and "input_ids" not in data:
        texts = {name: values for name, values in data.items() if not isinstance(values, Column)}
        if not (names := text_columns(texts, recipe.column) or list(texts)):
            raise ValueError(f"the table has no text for the tokenizer (only {list(data)}); leave `tokenizer` out")
        rows = zip(*(texts[name] for name in names), strict=True)
        records = ((f"row {at}", dict(zip(names, row, strict=True))) for at, row in enumerate(rows))
        return tokenize(passages_of(records, recipe.column), recipe)
    return language.to_tokens(data, recipe.pad_id, recipe.eos_id)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def _read_files(paths: Sequence[Any], recipe: Recipe) -> Tokens | Columns:
    shards = {}
    for at, path in enumerate(files.shards(paths)):
        with _naming(path):
            shards[at, path] = _convert(files.load(path, recipe))
    tables = [shard for shard in shards.values() if not isinstance(shard, Tokens)]
    if len(tables) == len(shards):
        return columns.join(tables)
    streams = all(isinstance(shard, Tokens) and not shard.width and shard.offsets is None for shard in shards.values())
    parts = []
    for (_, path), shard in shards.items():
        with _naming(path):  # streams are joined before they are split, since a document may cross shards
            parts.append(shard if streams and isinstance(shard, Tokens) else _interpret(shard, recipe))
    return documents.join(parts)
