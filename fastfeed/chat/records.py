"""Take records out of whatever holds them: lists, tables and files."""

import functools
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastfeed.chat import roles, turns
from fastfeed.source.files import detect
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import note_json, values_of
from fastfeed.source.text import csv_records, json_records
from fastfeed.source.text.decoding import TextFile
from fastfeed.source.text.passages import text_columns
from fastfeed.source.text.values import Record, by_plain_name, plain_name

TABLES = (".parquet", ".arrow")
BEGINS_AS_JSON = re.compile(r"\s*(\[\s*)*\{")


class Listing(NamedTuple):
    """The records of one file or table."""

    records: list[Record]
    is_arrow: bool  # if so, the objects in them may have nulls for each other's fields


def as_paths(data: Any) -> list[Path] | None:
    items = data if isinstance(data, list | tuple) else [data]
    are_paths = bool(items) and all(isinstance(item, str | os.PathLike) for item in items)
    return [Path(item).expanduser() for item in items] if are_paths else None


def check(data: Any) -> None:
    """Refuse what can hold no records. A function returns the records of a stream."""
    if type(data).__name__ in ("DatasetDict", "IterableDatasetDict"):
        raise TypeError(f"data is a DatasetDict; choose one of its splits {list(data)}, as in data['train']")
    if isinstance(data, Mapping) and any(isinstance(values, str) for values in data.values()):
        raise TypeError("data is one record, and a mapping is taken for columns; put the record in a list")
    if not (hasattr(data, "__iter__") or hasattr(data, "__getitem__") or callable(data) or as_paths(data)):
        raise TypeError(f"data is a {type(data).__name__}; give records, a table, or paths")


def in_memory(data: Any) -> Iterator[Record]:
    check(data)
    if hasattr(data, "to_pylist") and hasattr(data, "schema"):
        from fastfeed.source import arrow

        data = arrow.records_of(data)
    elif isinstance(data, Mapping) or hasattr(data, "iloc"):
        names = list(data)
        rows = zip(*(values_of(data[name]) for name in names), strict=True)
        data = (dict(zip(names, row, strict=True)) for row in rows)
    elif not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
        raise TypeError("data is a function, which only a StreamFeed calls; use one, or pass what the function returns")
    return ((f"row {at}", record) for at, record in enumerate(data))


def is_arrow(data: Any) -> bool:
    """Tell whether Arrow stores the records' objects as structs. The `Json` feature of `datasets` does not."""
    if hasattr(data, "iloc"):  # pandas keeps Arrow's lists as arrays
        return any(isinstance(cell, np.ndarray) for name in data for cell in data[name])
    if hasattr(data, "to_batches"):
        return "arrow.json" not in str(data.schema.types)
    return hasattr(data, "features") and "Json(" not in repr(data.features)


def in_file(path: Path, fields: Mapping[str, str], options: ReadOptions, reading: Reading) -> Listing:
    shard = detect.open_shard(path, options, reading)
    found = [(f"{place} of {path}", record) for place, record in in_shard(shard, fields, reading)]
    return Listing(found, is_arrow=not (isinstance(shard, TextFile) or note_json(shard, reading)))


def in_shard(shard: Any, fields: Mapping[str, str], reading: Reading) -> Iterator[Record]:
    """Yield the records of what `detect.open_shard` returned. `fields` is the argument of `chats`."""
    if isinstance(shard, dict):
        return in_memory(shard)
    if isinstance(shard, TextFile) and shard.suffix in csv_records.DELIMITERS:
        return csv_records.records(shard, _csv_header(shard, fields), reading)
    if isinstance(shard, TextFile) and (detect.holds_records(shard) or BEGINS_AS_JSON.match(shard.start)):
        return json_records.records(shard, functools.partial(_is_record, fields))
    raise ValueError("it holds no conversations: no records, and no WhatsApp or Telegram export")


def _csv_header(file: TextFile, fields: Mapping[str, str]) -> csv_records.Header:
    """Find the header. One with unknown names is accepted too, so that the error can say how to give them roles."""
    header = csv_records.find_header(file, functools.partial(_has_known_names, fields))
    header = header or csv_records.likeliest_table(file)[0]
    names = [name.strip() for name in header.names]
    read = {*itertools.chain(*roles.NAMES.values()), *map(plain_name, fields.values())}
    if twice := [name for name in names if plain_name(name) in read and names.count(name) > 1]:
        raise ValueError(f"two columns are named {twice[0]!r}; rename one")
    return header


def _has_known_names(fields: Mapping[str, str], names: Any) -> bool:
    has_given_name = not by_plain_name(names).keys().isdisjoint(map(plain_name, fields.values()))
    return has_given_name or roles.is_layout(names) or bool(text_columns(names, None))


def _is_record(fields: Mapping[str, str], value: Any) -> bool:
    """Tell a conversation from a list or an object that holds many."""
    if isinstance(value, list):
        return turns.are_turns(value)
    if not isinstance(value, dict):
        return False
    for name, listed in value.items():
        first = listed[0] if isinstance(listed, list) and listed else None
        if roles.is_layout([name]) and isinstance(first, dict) and roles.is_layout(first):
            return False  # as in {"conversations": [{"messages": ...}, ...]}
    return _has_known_names(fields, value) or any(map(turns.are_turns, value.values()))
