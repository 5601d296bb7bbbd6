"""Plain text and JSON, read a little at a time."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, TextIO

from fastfeed.source.files.formats import delimited, json_shapes
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text import passages
from fastfeed.source.text.passages import Passage, Record, passages_of
from fastfeed.source.text.tokenizing import limited, tokenize

JSON = (".json", ".jsonl", ".ndjson")
LOOKS_LIKE_JSON = re.compile(r'\s*\{\s*"[^"\n]*"\s*:.*(\}[ \t]*(\n|$)|.{4096})')
LOOKED_AT = 1 << 16  # characters


def read(file: TextIO, suffix: str, options: ReadOptions, reading: Reading) -> Any:
    """Tokens, or the columns of JSON that holds ids."""
    if (records := _records(file, suffix, options, reading)) is None:
        return limited(tokenize(_plain(file), options, reading))
    first = [] if suffix in delimited.DELIMITERS else list(itertools.islice(records, 1))
    records = itertools.chain(first, records)
    if first and _holds_numbers(first[0][1], options):
        rows = [record if isinstance(record, dict) else {} for _, record in records]
        names = dict.fromkeys(itertools.chain.from_iterable(rows))
        return {name: [row.get(name) for row in rows] for name in names}
    return tokenize(passages_of(records, options, reading), options, reading)


def check_start(file: TextIO, suffix: str, options: ReadOptions, reading: Reading) -> None:
    """Raises if the first record holds neither text nor ids."""
    first = next(_records(file, suffix, options, reading) or iter(()), None)
    if first and not _holds_numbers(first[1], options):
        next(passages_of([first], options, reading))


def looks_like_json(file: TextIO) -> bool:
    """Whether it begins as JSON Lines do. Other JSON under another name may be text that is to be learnt."""
    start = file.read(LOOKED_AT)
    file.seek(0)
    return bool(LOOKS_LIKE_JSON.match(start))


def _records(file: TextIO, suffix: str, options: ReadOptions, reading: Reading) -> Iterator[Record] | None:
    """CSV is told by its name, since prose has commas too."""
    if suffix in delimited.DELIMITERS:
        return delimited.records(file, suffix, options, reading)
    if suffix not in JSON and not looks_like_json(file):
        return None
    return json_shapes.records(file, reading, [options.column] if options.column else [], of_chats=False)


def _holds_numbers(record: Any, options: ReadOptions) -> bool:
    """Whether a record is a row of a table of ids, and no text to tokenize."""
    if not isinstance(record, dict):
        return False
    has_ids = any(isinstance(value, list) and value and isinstance(value[0], int | float) for value in record.values())
    return "input_ids" in record or (has_ids and not passages.text_columns(record, options.column))


def _plain(file: TextIO) -> Iterator[Passage]:
    """The whole file is one document."""
    rest = ""
    while block := file.read(passages.PIECE):
        rest += block
        if len(rest) >= passages.PIECE:
            cut = passages.cut_point(rest)
            yield Passage(rest[:cut], ends=False)
            rest = rest[cut:]
    yield Passage(rest)
