"""Tell what the user's data is, and read it as Tokens or as a Table."""

import contextlib
import inspect
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset

from fastfeed.notices import notice, tentatively
from fastfeed.progress import progress
from fastfeed.source import arrays, boundaries, language
from fastfeed.source.columns import from_columns, from_mapping, from_tuple
from fastfeed.source.dataset import from_dataset, is_plain_tensors, items_of
from fastfeed.source.description import Composite, Description
from fastfeed.source.files import detect, paths
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.table import Column, Columns, Table, join_tables
from fastfeed.source.text.passages import LABELS, READ, passages_of, text_columns
from fastfeed.source.text.tokenizing import check_tokenizer, limited, tokenize
from fastfeed.source.text.values import is_missing, plain_name, tally
from fastfeed.source.tokens import Tokens, join_shards


def read(data: Any, options: ReadOptions, reading: Reading | None = None) -> Tokens | Table:
    """Read a feed's only source. Pass a `reading` to learn what was met on the way."""
    reading = reading or Reading()
    with tentatively():  # so that many shards give a notice once
        found = read_part(data, options, reading)
        warn_of_unused(options, reading)
    return found


def warn_of_unused(options: ReadOptions, reading: Reading) -> None:
    if unused := reading.unused_fields:
        notice(
            f"the text alone is learnt, so these fields are left out: {tally(unused, 'record')}. Join what the model "
            "should read into `text` or `prompt`; to classify, tokenize the table first"
        )
    if reading.bad_examples:
        notice(
            f"{reading.bad_examples:,} record(s) are labelled false, which marks a bad example in KTO data, and are "
            "left out; to learn them too, remove `label` and `kto_tag`"
        )
    if options.token_dtype is not None and "token_dtype" not in reading.used_options:
        notice(f"token_dtype='{options.token_dtype}' has no effect: it is for a file of ids with no header")


def read_part(data: Any, options: ReadOptions, reading: Reading) -> Tokens | Table:
    """Read one of a feed's sources."""
    if isinstance(data, Description):
        return data.read(options, reading)
    has_text = options.tokenizer is not None and not options.column
    return (options.text_reader if has_text and options.text_reader else read_plain)(data, options, reading)


def read_plain(data: Any, options: ReadOptions, reading: Reading) -> Tokens | Table:
    """Read a source without looking for chats in it."""
    first = data[0] if isinstance(data, list) and data and options.tokenizer is not None else None
    if isinstance(first, Mapping) and "input_ids" not in first and text_columns(first, options.column):
        return _tokenize(((f"row {at}", record) for at, record in enumerate(data)), options, reading)
    return _interpret(load(data, options, reading), options, reading)


def is_paths_or_text(data: Any) -> bool:
    first = data[0] if isinstance(data, list | tuple) and data else data
    return isinstance(first, str | os.PathLike)


def is_one_shot(data: Any) -> bool:
    """Tell an iterator from a dataset that is its own iterator and starts again in `__iter__`, as litdata's does."""
    start = getattr(type(data), "__iter__", None)
    return isinstance(data, Iterator) and (not inspect.isfunction(start) or start is Iterator.__iter__)


def load(data: Any, options: ReadOptions, reading: Reading) -> Tokens | Table | Columns:
    """Read `data` as arrays, without yet deciding whether a table is language-model data."""
    if isinstance(data, Description):
        return data.read(options, reading)
    if isinstance(data, list | tuple) and data and isinstance(data[0], Description | Composite):
        raise TypeError(
            f"tokens is a {type(data).__name__} of sources; unpack a split, as in `train, held_out = split(data)`, "
            "and join sources with mix(sources, weights)"
        )
    if _is(data, "datasets.arrow_dataset", "Column"):  # lazy, and slow to index
        data = list(data)
    if not is_paths_or_text(data):
        _check_columns(found := convert(data), options)
        return found
    items = data if isinstance(data, list | tuple) else [data]
    if options.tokenizer is None or paths.are_paths(data):
        return _read_files(paths.shards(items, options, reading), options, reading)
    tokens = _tokenize(((f"item {at}", text) for at, text in enumerate(items)), options, reading)
    return limited(tokens) if isinstance(data, str) else tokens


def convert(data: Any) -> Tokens | Table | Columns:
    if isinstance(data, Tokens | Table):
        return data
    if isinstance(data, tuple) or is_plain_tensors(data):
        return from_tuple(data if isinstance(data, tuple) else data.tensors)
    if isinstance(data, arrays.Array):
        return arrays.from_array(data)
    if _is(data, "datasets", "DatasetDict"):
        raise TypeError(f"tokens is a DatasetDict; choose one of its splits {list(data)}, as in data['train']")
    if _is(data, "datasets", "Dataset") and data.format["type"] == "custom":  # a transform runs on each access
        return from_dataset(data)
    if _is(data, "datasets", "Dataset") or _is(data, "pyarrow", "Table"):
        from fastfeed.source import arrow

        return arrow.from_table(data) if _is(data, "pyarrow", "Table") else arrow.from_dataset(data)
    if isinstance(data, dict) and any(hasattr(column, "fault") for column in data.values()):  # read from Arrow already
        return data
    if isinstance(data, Mapping) or _is(data, "pandas", "DataFrame"):
        return from_mapping(data)
    if isinstance(data, Sequence) and not isinstance(data, str | bytes):
        data = items_of(data) if data and inspect.isfunction(type(data).__getitem__) else data  # the user's own class
        first = data[0] if data else None
        records = isinstance(first, Mapping) or (
            isinstance(first, tuple) and any(getattr(x, "ndim", None) or isinstance(x, Mapping) for x in first)
        )
        return from_dataset(data) if records else arrays.from_list(data)
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, bytes | IterableDataset):
        return from_dataset(data)
    raise TypeError(
        f"tokens is a {type(data).__name__}; give a tensor, an array, a list, a table, a path or a finite dataset. "
        "For a streaming dataset, or a function that yields documents, use StreamFeed"
    )


def _check_columns(data: Any, options: ReadOptions) -> bool:
    """Refuse Arrow's numbers that cannot be served, unless only the table's text is read. Tell whether it has any."""
    columns = data.values() if isinstance(data, dict) else ()
    faults = [fault for column in columns if (fault := getattr(column, "fault", ""))]
    if faults and (options.tokenizer is None or "input_ids" in data):
        raise ValueError(faults[0])
    return bool(faults)


def _is(data: Any, module: str, name: str) -> bool:
    """Like isinstance, but without importing a library that the user has not."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _interpret(data: Tokens | Table | Columns, options: ReadOptions, reading: Reading) -> Tokens | Table:
    if isinstance(data, Table):
        return data
    if isinstance(data, Tokens):
        check_tokenizer(data, options.tokenizer)
        return data if data.is_settled else replace(boundaries.find_documents(data, options, reading), is_settled=True)
    if options.tokenizer is not None and "input_ids" not in data:
        return tokenize_table(data, options, reading)
    if (objection := language.why_not(data, options, reading)) is None:
        return replace(language.to_tokens(data, options, reading), is_settled=True)
    if objection.is_surprising:
        notice(f"the table is served as columns, and not as language-model data: {objection.reason}")
    return from_columns(data, objection.reason)


def tokenize_table(data: Columns, options: ReadOptions, reading: Reading) -> Tokens:
    texts = {name: values for name, values in data.items() if not isinstance(values, Column)}
    if not texts:
        raise ValueError(f"the table has no text for the tokenizer (only {list(data)}); leave `tokenizer` out")
    known = text_columns(texts, options.column)
    names = known or list(texts)
    # Any record may have its text in another of the usual fields, or a label that marks it as bad.
    beside = [name for name in data if known and plain_name(name) in (READ if name in texts else LABELS)]
    read = {name: values_of(data[name]) for name in (*names, *beside)}
    reading.unused_fields.update({name: len(texts[names[0]]) for name in data if name not in read})
    note_json(read, reading)

    def records() -> Iterator[tuple[str, Any]]:
        for at, row in enumerate(zip(*read.values(), strict=True)):
            record = dict(zip(read, row, strict=True))
            if is_missing(record[names[0]]):  # only then are the other columns decoded, since they may be large
                record = {name: values[at] for name, values in texts.items()} | record
            yield f"row {at}", record

    return _tokenize(records(), options, reading)


def values_of(column: Any) -> Any:
    """Return a column's values. A column of ids or arrays counts as empty, since no text is read from one."""
    if not isinstance(column, Column):
        return column
    is_scalar = column.offsets is None and not column.shape
    return column.values[:].tolist() if is_scalar else itertools.repeat([], column.rows)


def note_json(data: Any, reading: Reading) -> bool:
    """Tell whether a table has a column that Arrow stores as JSON, and note that as a trait."""
    has_json = isinstance(data, dict) and any(getattr(column, "holds_json", False) for column in data.values())
    if has_json:
        reading.traits.add("JSON columns")
    return has_json


def _tokenize(records: Iterator[tuple[str, Any]], options: ReadOptions, reading: Reading) -> Tokens:
    with progress("tokenizing") as reading.advance:
        return tokenize(passages_of(records, options, reading), options, reading)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Put the path before each error of the block."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def _read_files(names: list[Path], options: ReadOptions, reading: Reading) -> Tokens | Table | Columns:
    is_compressed = any(path.suffix.lower() in paths.COMPRESSED for path in names)
    bar = progress("tokenizing", None if is_compressed else sum(path.stat().st_size for path in names))
    shards = []
    has_faults = False
    with contextlib.nullcontext(reading.advance) if options.tokenizer is None else bar as reading.advance:
        for path in names:
            with naming(path):
                shard = detect.load(path, options, reading)
                has_faults |= _check_columns(shard, options)
                note_json(shard, reading)
                shards.append(convert(shard))
    tables = [shard for shard in shards if isinstance(shard, dict)]
    if len(tables) == len(shards) and not has_faults:
        return join_tables(tables)
    if len(shards) == 1:
        return shards[0]
    streams = [shard for shard in shards if isinstance(shard, Tokens) and shard.is_stream]
    if len(streams) == len(shards):  # they are joined before they are split, since a document may cross shards
        return join_shards(streams)
    parts = []
    for path, shard in zip(names, shards, strict=True):
        with naming(path):
            parts.append(language_only(_interpret(shard, options, reading)))
    return replace(join_shards(parts), is_settled=True)


def language_only(data: Tokens | Table) -> Tokens:
    if isinstance(data, Table):
        raise ValueError(f"the data is not language-model data: {data.reason}; give it a column `input_ids`, or `text`")
    return data
