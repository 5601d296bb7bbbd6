"""Classify, copy, measure and checksum a source's items, before they are read as tokens."""

import functools
import json
import os
import zlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import torch

from fastfeed.source import language
from fastfeed.source.arrays import Array, to_numpy
from fastfeed.source.files.paths import are_paths
from fastfeed.source.slices import offsets_of
from fastfeed.source.table import Column
from fastfeed.source.text.values import is_missing
from fastfeed.source.tokens import Tokens

CHARACTERS_PER_TOKEN = 4  # roughly, in English. Windows are cut by this estimate, so saved states depend on it


class Kind(StrEnum):
    """The kind of a stream's items, which its first item decides."""

    ID = "id"  # one id of a flat stream
    DOCUMENT = "document"  # a sequence of ids
    ROW = "row"  # a dict with `input_ids`
    TEXT = "text"
    PATH = "path"
    RECORD = "record"  # a dict of texts, or a conversation


def kind_of(item: Any, has_tokenizer: bool) -> Kind:
    if isinstance(item, int | np.integer) or getattr(item, "ndim", None) == 0:
        return Kind.ID
    if isinstance(item, Mapping):
        return Kind.ROW if "input_ids" in item else Kind.RECORD
    if isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.isfile(item) and are_paths([item])):
        return Kind.PATH
    if not isinstance(item, str):
        is_chat = isinstance(item, list) and item and isinstance(item[0], Mapping)
        return Kind.RECORD if is_chat else Kind.DOCUMENT
    if not has_tokenizer:
        raise ValueError(f"the source's first item is {item!r:.60}, which names no file; for text, pass tokenizer=")
    return Kind.TEXT


def trimmer(kind: Kind, fields: Mapping[str, str]) -> Callable[[Any], Any]:
    """Return a function that drops what nothing reads of a dict, such as an image. The name stays, for the warning."""

    @functools.lru_cache(64)
    def unread(names: tuple[Any, ...]) -> set[Any]:
        if kind is Kind.ROW:
            return set(names) - language.READ
        from fastfeed.chat import roles

        return roles.unread(names, fields)

    def trimmed(item: Any) -> Any:
        if not (isinstance(item, Mapping) and (names := unread(tuple(item)))):
            return item
        large = (name for name in names if not (is_missing(item[name]) or isinstance(item[name], int | float)))
        return {**item, **dict.fromkeys(large, "...")}

    return trimmed


def own_copy(item: Any) -> Any:
    """Copy an item, since a source may fill the same dict, list or array again for its next item."""
    if type(item) is list:
        return item.copy() if not item or isinstance(item[0], int) else list(map(own_copy, item))
    if isinstance(item, Mapping):
        return {name: own_copy(value) for name, value in item.items()}
    if isinstance(item, np.ndarray):
        return item.copy()
    return item.clone() if isinstance(item, torch.Tensor) else item


def kept(item: Any, kind: Kind) -> Any:
    """Copy an item to keep until its window is built. Lists of ids become arrays, which are cheaper to hold."""
    if kind is Kind.ROW and type(item) is dict:
        return {name: _kept_ids(value) for name, value in item.items()}
    return _kept_ids(item) if kind is Kind.DOCUMENT else own_copy(item)


def _kept_ids(value: Any) -> Any:
    if type(value) is list:
        try:
            return _as_array(value)
        except (OverflowError, TypeError):
            pass  # the reader names what is wrong with it
    return own_copy(value)


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(_characters, value.values()))
    return sum(map(_characters, value)) if isinstance(value, list | tuple) else 1


SIZES: dict[Kind, Callable[[Any], int]] = {  # each estimates an item's tokens
    Kind.DOCUMENT: len,
    Kind.ROW: lambda row: len(row["input_ids"]),
    Kind.TEXT: lambda text: len(text) // CHARACTERS_PER_TOKEN,
    Kind.PATH: lambda path: os.path.getsize(path) // CHARACTERS_PER_TOKEN,
    Kind.RECORD: lambda record: _characters(record) // CHARACTERS_PER_TOKEN,
}


def gathered(items: list[Any], kind: Kind) -> Any:
    """Put items in a form that `source.read` takes. Lists of ids become arrays once here, and not at each read."""
    if kind is Kind.ID and (column := _as_column([items])):
        return Tokens(column.values)
    if kind is Kind.DOCUMENT and (column := _as_column(items)):
        return column.as_tokens()
    if kind is Kind.ROW and len(set(map(frozenset, items))) == 1:
        columns = {name: [item[name] for item in items] for name in items[0]}
        return {name: ids.dense_if_uniform() if (ids := _as_column(rows)) else rows for name, rows in columns.items()}
    if kind is Kind.TEXT:
        return [{"text": text} for text in items]  # or a window of one word would be taken for a path
    return items


def _as_column(rows: list[Any]) -> Column | None:
    """Return None unless all rows are flat sequences of integers. `source.read` names what is wrong with others."""
    if not set(map(type, rows)) <= {list, np.ndarray, torch.Tensor}:
        return None
    try:
        values = np.concatenate(list(map(_as_array, rows)), dtype=np.int64, casting="safe")
    except (OverflowError, TypeError, ValueError):
        return None
    if values.ndim != 1:
        return None
    return Column(values, torch.int64, len(rows), offsets=offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))))


def _as_array(ids: Any) -> np.ndarray:
    """An unsigned `array` converts a list of ids twice as fast as a signed one, and 4x as fast as numpy."""
    if type(ids) is not list:
        return to_numpy(ids)
    values = array("I")
    try:
        values.fromlist(ids)
    except OverflowError:  # labels hold -100
        values = array("q", ids)
    return np.asarray(values, np.int64)


def checksum(data: Any, before: int = 0) -> int:
    """Return the CRC-32 of what `gathered` returned, continuing from the checksum `before`."""
    if isinstance(data, dict):
        for name in sorted(data, key=str):
            before = checksum(data[name], before)
        return before
    if isinstance(data, Tokens | Column):
        values = data.ids if isinstance(data, Tokens) else data.values
        before = zlib.crc32(values[:].data, before)
        return before if data.offsets is None else zlib.crc32(data.offsets.data, before)
    return zlib.crc32(json.dumps(data, default=_plain, skipkeys=True).encode(), before)


def _plain(value: Any) -> Any:
    """Convert a value for JSON. An unknown object becomes its type's name, since its repr may hold an address."""
    if isinstance(value, Array | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.path.basename(value)
    if isinstance(value, Mapping):
        return dict(value)
    return list(value) if isinstance(value, Sequence) else type(value).__name__
