"""Records from whatever holds them."""

import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from fastfeed.chat import exports, roles
from fastfeed.notices import notice
from fastfeed.source.files import detect, paths
from fastfeed.source.files.formats import delimited, json_shapes, json_values, text
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.tables.columns import Column
from fastfeed.source.text.passages import Record, plain_name

TABLES = (".parquet", ".arrow")

Finder = Callable[[TextIO, str, ReadOptions, Reading], Iterator[Record] | None]  # of a text file's records, by suffix


class Kind(Enum):
    EXPORT = "a chat export"
    CHATS = "conversations"  # that cannot be read as plain text
    PROMPTS = "prompts and completions"
    TEXT_AND_CHATS = "conversations beside their text"
    TURNS = "the turns of conversations"  # that can be read as plain text too


class Listing(NamedTuple):
    records: list[Record]
    is_arrow: bool


def as_paths(data: Any) -> list[Path] | None:
    items = data if isinstance(data, list | tuple) else [data]
    are_paths = bool(items) and all(isinstance(item, str | os.PathLike) for item in items)
    return [Path(item).expanduser() for item in items] if are_paths else None


def in_memory(data: Any) -> Iterator[Record]:
    if type(data).__name__ in ("DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"data is a DatasetDict; choose one of its splits {list(data)}, as in data['train']")
    if hasattr(data, "to_batches"):  # pyarrow
        data = (row for batch in data.to_batches(1024) for row in batch.to_pylist())
    elif isinstance(data, Mapping) or hasattr(data, "iloc"):
        data = _rows({name: data[name] for name in data})
    if not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
        raise TypeError(f"data is a {type(data).__name__}; give records, a table, or paths")
    return ((f"row {at}", record) for at, record in enumerate(data))


def _rows(table: dict[Any, Any]) -> Iterator[dict[Any, Any]]:
    if any(isinstance(values, str) for values in table.values()):
        raise TypeError("data is one record, and a mapping is taken for columns; put the record in a list")
    columns = [_values(values) for values in table.values()]
    return (dict(zip(table, row, strict=True)) for row in zip(*columns, strict=True))


def _values(column: Any) -> Any:
    if not isinstance(column, Column):
        return column
    is_scalar = column.offsets is None and not column.shape
    return column.values[:].tolist() if is_scalar else itertools.repeat([], column.rows)


def is_arrow(data: Any) -> bool:
    """Whether the objects in these records may have nulls for the fields of others. `datasets`' Json has none."""
    if hasattr(data, "iloc"):  # pandas keeps Arrow's lists as arrays
        return any(isinstance(cell, np.ndarray) for name in data for cell in data[name])
    return hasattr(data, "to_batches") or (hasattr(data, "features") and "Json(" not in repr(data.features))


def in_file(path: Path, options: ReadOptions, reading: Reading, finder: Finder, most: int = sys.maxsize) -> Listing:
    def first_records(file: TextIO, suffix: str, options: ReadOptions, reading: Reading) -> list[Record] | None:
        records = finder(file, suffix, options, reading)
        return None if records is None else list(itertools.islice(records, most))

    found = detect.load(path, options, reading, first_records)
    if not isinstance(found, list | dict):
        raise ValueError("it holds no conversations: no records, and no WhatsApp or Telegram export")
    records = itertools.islice(in_memory(found), most) if isinstance(found, dict) else found
    return Listing([(f"{place} of {path}", record) for place, record in records], isinstance(found, dict))


def in_text(
    fields: Mapping[str, str], file: TextIO, suffix: str, options: ReadOptions, reading: Reading
) -> Iterator[Record] | None:
    """CSV is told by its name, and JSON is whatever parses as that."""
    if suffix in delimited.DELIMITERS:
        return delimited.records(file, suffix, options, reading, _header(fields, file, suffix, options))
    if suffix not in text.JSON and not (text.looks_like_json(file) or json_values.is_json(file)):
        return None
    return json_shapes.records(file, reading, fields.values(), of_chats=True)


def _header(fields: Mapping[str, str], file: TextIO, suffix: str, options: ReadOptions) -> delimited.Header | None:
    """Unknown columns are read too, so that the error can say how to map them."""
    header = delimited.find_header(file, suffix, options, functools.partial(roles.is_layout, fields=fields))
    if header := header or delimited.likeliest_header(file, suffix):
        names = [name.strip() for name in header.names]
        read = {*itertools.chain(*roles.NAMES.values()), *map(plain_name, fields.values())}
        if twice := [name for name in names if plain_name(name) in read and names.count(name) > 1]:
            raise ValueError(f"two columns are named {twice[0]!r}; rename one")
    return header


def files_of(given: list[Path], options: ReadOptions, reading: Reading) -> list[Path]:
    """Of a folder with exports, only those are read: the rest is their media."""
    found = []
    for path in given:
        exported = exports.in_folder(path, options) if path.is_dir() else []
        found += exported or paths.shards([path], options, reading)
        beside = sorted(set(path.iterdir()) - set(exported)) if exported else []
        if others := [other.name for other in beside if other.suffix.lower() in (*paths.TEXT, *TABLES, ".zip")]:
            notice(
                f"{path} holds chat exports, so {others[: paths.NAMED]} are not read; to read one, pass its path too"
            )
    return found
