"""Find the records in JSON: a record, a list of them, an object around that list, or columns."""

import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from fastfeed.chat import roles, turns
from fastfeed.chat.account import Account, Reason
from fastfeed.notices import notice
from fastfeed.source.files.formats import json_values
from fastfeed.source.options import Reading
from fastfeed.source.text.passages import Record, by_plain_name, plain_name, text_columns

NAMED = 20  # keys in a message


def records(file: TextIO, reading: Reading, names: Collection[str], of_chats: bool) -> Iterator[Record]:
    """`names` are fields that the user says a record has. For chats, a list of turns is one record."""
    on_repeated = functools.partial(_count_repeated, reading.chats.account) if reading.chats else None
    values = json_values.values(file, on_repeated)
    for line, value in itertools.islice(values, 1):
        if isinstance(value, list) and not (of_chats and turns.are_turns(value)):
            yield from _items(value)
            break
        found = _in_object(value, names) if isinstance(value, dict) else None
        second = list(itertools.islice(values, 1)) if found else []
        if found and not second:  # only a file's one object can be a table
            yield from _unwrapped(*found, reading)
        else:
            values = itertools.chain([(line, value)], second, values)
    for line, value in values:
        if _lists_records(value):
            yield from _items(value, f" on line {line}")
        else:
            yield f"line {line}", value


def _count_repeated(account: Account, key: str, line: int) -> None:
    reason = Reason("object", f"have the key {key!r} twice, and only the last is read", "remove one")
    account.add(reason, f"in the JSON that begins on line {line}")


def _items(listed: list[Any], where: str = "") -> Iterator[Record]:
    return ((f"item {at}{where}", record) for at, record in enumerate(listed))


def _unwrapped(found: list[Record], beside: list[str], reading: Reading) -> list[Record]:
    if beside and reading.chats:
        reason = Reason("file", f"have {beside[:NAMED]} beside their records, and only the records are read")
        reading.chats.account.add(reason, "line 1")
    elif beside:
        notice(f"a JSON file has {beside[:NAMED]} beside its records, and only the records are read")
    return found


def _in_object(whole: dict[str, Any], names: Collection[str]) -> tuple[list[Record], list[str]] | None:
    """The records that it holds, and its keys beside them. None if it is a record itself."""
    if _is_pandas_split(whole):
        rows = [dict(zip(map(str, whole["columns"]), row, strict=True)) for row in whole["data"]]
        return [(f"row {at}", row) for at, row in enumerate(rows)], []
    is_named = _is_named(whole, names)
    numbers = list(map(_lists_numbers, whole.values()))
    if "input_ids" in whole or all(numbers) or (any(numbers) and not is_named):  # a row of ids
        return None
    lists = [key for key, value in whole.items() if _lists_records(value)]
    if is_named:  # only as in {"conversations": [{"messages": ...}]}
        is_text = any(isinstance(whole[key], str) for key in _texts(whole, names))
        lists = [key for key in lists if not is_text and _lists_conversations(key, whole[key][0])]
    if len(lists) == 1:
        return list(_items(whole[lists[0]], f" of {lists[0]!r}")), [key for key in whole if key not in lists]
    if lists:
        raise ValueError(
            f"it holds several lists of records, {lists[:NAMED]}; put the one to read in a file of its own"
        )
    if not is_named and all(_is_named(value, names) for value in whole.values()):
        return [(f"item {key!r}", record) for key, record in whole.items()], []
    return ([(f"row {at}", row) for at, row in enumerate(rows)], []) if (rows := _rows(whole)) else None


def _is_named(value: Any, names: Collection[str]) -> bool:
    """Whether it has the fields of a record."""
    return isinstance(value, dict) and (bool(_texts(value, names)) or roles.is_layout(value))


def _texts(record: dict[str, Any], names: Collection[str]) -> list[str]:
    given = set(map(plain_name, names))
    return [*text_columns(record, None), *(key for key in record if plain_name(key) in given)]


def _lists_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def _lists_records(value: Any) -> bool:
    if not isinstance(value, list) or not value:
        return False
    is_object = isinstance(value[0], dict) and by_plain_name(value[0]).keys().isdisjoint(turns.SPEAKERS)
    return is_object or turns.are_turns(value[0])


def _lists_conversations(key: str, first: Any) -> bool:
    return roles.is_layout([key]) and isinstance(first, dict) and roles.is_layout(first)


def _rows(whole: dict[str, Any]) -> list[dict[str, Any]]:
    """Of a list for each column, or of what pandas writes: an object for each column, by row number."""
    columns = list(whole.values())
    if _is_pandas(whole):
        columns = [[column[key] for key in columns[0]] for column in columns]
    if not all(isinstance(column, list) and len(column) == len(columns[0]) > 0 for column in columns):
        return []
    if any(isinstance(column[0], dict) for column in columns):  # turns, or parts of a text
        return []
    return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_pandas_split(whole: dict[str, Any]) -> bool:
    """The columns' names, and a list for each row."""
    if whole.keys() - {"index"} != {"columns", "data"} or not all(isinstance(each, list) for each in whole.values()):
        return False
    return all(isinstance(row, list) and len(row) == len(whole["columns"]) for row in whole["data"])


def _is_pandas(whole: dict[str, Any]) -> bool:
    first = next(iter(whole.values()))
    is_numbered = isinstance(first, dict) and all(key.isdigit() for key in first)
    return is_numbered and all(isinstance(each, dict) and each.keys() == first.keys() for each in whole.values())
