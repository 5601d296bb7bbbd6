"""Stream the records in a file of JSON: one to a line, indented, in a list, inside an object, or as columns."""

import collections
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from fastfeed.notices import notice
from fastfeed.source.text.decoding import TextFile
from fastfeed.source.text.values import Record, as_written

DEEPEST = 100  # levels of nesting that are sure to be read
AT_ONCE = 1 << 16  # the fewest characters that are read on for a value of several lines
NAMED = 20  # keys that one message lists
NOT_A_GAP = re.compile(r"[^\ufeff\x1a \t\r\n]")  # joined files have a BOM in the middle, and DOS's have an end mark


def records(file: TextFile, is_record: Callable[[Any], bool], has_text: bool = True) -> Iterator[Record]:
    """Yield the file's records. `is_record` tells whether an object or a list is one record, and holds no others."""
    with file.open() as text:
        found = values(text, as_written if has_text else float)
        first = list(itertools.islice(found, 2))
        # A file's only value may be a whole table. Among several, each is a record or a list of them.
        if len(first) == 1:
            whole = first[0][1]
            if isinstance(whole, list) and not is_record(whole):
                yield from _items(whole, "")
                return
            if isinstance(whole, dict) and (table := _table(whole, is_record)):
                yield from table
                return
        for line, value in itertools.chain(first, found):
            if _lists_records(value, is_record):
                yield from _items(value, f" on line {line}")
            else:
                yield f"line {line}", value


def values(file: TextIO, parse_float: Callable[[str], float] = float) -> Iterator[tuple[int, Any]]:
    """Yield each top-level value, with the line on which it begins.

    An unfinished value is parsed again with four times the text, so the cost stays linear.
    """
    repeated: dict[str, int] = {}  # the keys that an object has twice, with the first line for each

    def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built = dict(pairs)
        if len(built) < len(pairs):
            repeated.setdefault(collections.Counter(key for key, _ in pairs).most_common(1)[0][0], line)
        return built

    decode = json.JSONDecoder(object_pairs_hook=as_object, parse_float=parse_float).raw_decode
    line = 1
    while text := file.readline():
        end = 0
        while token := NOT_A_GAP.search(text, end):
            start = token.start()
            line += text.count("\n", end, start)
            try:
                value, end = decode(text, start)
            except json.JSONDecodeError as error:
                is_unfinished = not NOT_A_GAP.search(text, error.pos)
                if not (is_unfinished and (more := file.readlines(max(3 * (len(text) - start), AT_ONCE)))):
                    raise _invalid(error, text[start : error.pos], line) from None
                text, end = "".join([text[start:], *more]), 0
                continue
            except RecursionError:
                raise too_deep(f"line {line}") from None
            yield line, value
            line += text.count("\n", start, end)
        line += text.count("\n", end)
    for key, first_line in itertools.islice(repeated.items(), NAMED):
        notice(f"the JSON on line {first_line} has the key {key!r} twice, and only the last is read; remove one")


def _invalid(error: json.JSONDecodeError, before: str, first_line: int) -> ValueError:
    """The parser meets a missing comma or bracket only on the next line, so name the line of the last good token."""
    is_missing_mark = error.msg.startswith(("Expecting ','", "Expecting value", "Expecting property"))
    line = first_line + (before.rstrip() if is_missing_mark else before).count("\n")
    met = first_line + before.count("\n")
    where = f", at the start of line {met}" if met != line else ""
    return ValueError(f"line {line} is not valid JSON ({error.msg}{where}); mend it, or write the file again")


def too_deep(what: str) -> ValueError:
    return ValueError(f"{what} is nested too deeply, past the limit of {DEEPEST} levels; flatten or remove it")


def lists_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int | float)


def _lists_records(value: Any, is_record: Callable[[Any], bool]) -> bool:
    if not isinstance(value, list) or not value or is_record(value):
        return False
    return isinstance(value[0], dict) or is_record(value[0])


def _items(listed: list[Any], where: str) -> list[Record]:
    return [(f"item {at}{where}", record) for at, record in enumerate(listed)]


def _table(whole: dict[str, Any], is_record: Callable[[Any], bool]) -> list[Record]:
    """Return the records that an object holds, or none if it is a record itself."""
    if _is_pandas_split(whole):
        return _rows(list(map(str, whole["columns"])), whole["data"])
    has_known_names = is_record(whole)
    numbers = list(map(lists_numbers, whole.values()))
    if "input_ids" in whole or all(numbers) or (any(numbers) and not has_known_names):  # one row of ids
        return []
    if not has_known_names:
        if wrapped := _wrapped(whole, is_record):
            return wrapped
        if all(isinstance(value, dict) and is_record(value) for value in whole.values()):
            return [(f"item {key!r}", record) for key, record in whole.items()]
    columns = list(whole.values())
    if _is_pandas_columns(whole):
        columns = [[column[number] for number in columns[0]] for column in columns]
    elif any(isinstance(column, list) and column and isinstance(column[0], dict) for column in columns):
        return []  # a list of objects is one field's value, such as the parts of a text
    is_table = all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns)
    return _rows(list(whole), list(zip(*columns, strict=True))) if is_table else []


def _wrapped(whole: dict[str, Any], is_record: Callable[[Any], bool]) -> list[Record]:
    """Return the items of an object's one list of records, as in {"data": [...]}."""
    keys = [key for key, value in whole.items() if _lists_records(value, is_record)]
    if len(keys) > 1:
        raise ValueError(f"it holds several lists of records, {keys[:NAMED]}; put the one to read in a file of its own")
    if not keys:
        return []
    if others := [key for key in whole if key not in keys]:
        notice(f"a JSON file has {others[:NAMED]} beside its records, and only the records are read")
    return _items(whole[keys[0]], f" of {keys[0]!r}")


def _rows(names: list[str], rows: list[Any]) -> list[Record]:
    return [(f"row {at}", dict(zip(names, row, strict=True))) for at, row in enumerate(rows)]


def _is_pandas_split(whole: dict[str, Any]) -> bool:
    """Recognize `to_json(orient="split")`: the columns' names, and a list for each row."""
    if whole.keys() - {"index"} != {"columns", "data"} or not all(isinstance(each, list) for each in whole.values()):
        return False
    return all(isinstance(row, list) and len(row) == len(whole["columns"]) for row in whole["data"])


def _is_pandas_columns(whole: dict[str, Any]) -> bool:
    """Recognize `to_json()`: an object for each column, whose keys are the row numbers."""
    first = next(iter(whole.values()))
    is_numbered = isinstance(first, dict) and all(key.isdigit() for key in first)
    return is_numbered and all(isinstance(each, dict) and each.keys() == first.keys() for each in whole.values())
