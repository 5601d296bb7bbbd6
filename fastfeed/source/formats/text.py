"""Plain text, JSON Lines and CSV, read a little at a time."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from fastfeed.source.options import ReadOptions
from fastfeed.source.tokenizing import Passage, limited, passages_of, text_columns, tokenize

DELIMITERS = ",;\t|"
HEADER_SEARCH = 50  # rows in which a header may stand below titles
LONGEST_FIELD = 1 << 26  # characters in a CSV cell or a JSON line
PIECE = 1 << 16  # characters of plain text that are tokenized at once
# Tokenizers begin a new word at a lone space, or after a lone line end, so cutting there changes no token.
WORD_START = re.compile(r".*\S(?= \S)|.*\S\n(?=\S)", re.DOTALL)


def read(path: Path, file: TextIO, options: ReadOptions) -> Any:
    """JSON is told by content. CSV is told by its name, since prose has commas too."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        return tokenize(passages_of(_csv_records(file, options.column), options.column), options)
    start = file.read(PIECE)
    file.seek(0)
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"[^"\n]*"\s*:.*(\}[ \t]*(\n|$)|.{4096})', start):
        records = _json_records(file, start.lstrip().startswith("["))
        first = list(itertools.islice(records, 1))
        records = itertools.chain(first, records)
        if first and isinstance(first[0][1], dict) and "input_ids" in first[0][1]:
            rows = [record if isinstance(record, dict) else {} for _, record in records]
            return {name: [row.get(name) for row in rows] for name in dict.fromkeys(itertools.chain(*rows))}
        return tokenize(passages_of(records, options.column), options)
    return limited(tokenize(_plain(file), options))


def _plain(file: TextIO) -> Iterator[Passage]:
    """The whole file is one document."""
    rest = ""
    while block := file.read(PIECE):
        rest += block
        if len(rest) >= PIECE:
            match = WORD_START.match(rest)
            cut = match.end() if match else len(rest) if len(rest) >= 16 * PIECE else 0
            yield Passage(rest[:cut], ends=False)
            rest = rest[cut:]
    yield Passage(rest)


def _json_records(file: TextIO, is_array: bool) -> Iterator[tuple[str, Any]]:
    line = 1
    try:
        if is_array:
            yield from ((f"item {at}", record) for at, record in enumerate(json.load(file)))
        for line, text in enumerate(iter(lambda: file.readline(LONGEST_FIELD), ""), 1):
            if text := text.strip("\ufeff\x1a \t\n"):
                yield f"line {line}", json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {line + error.lineno - 1} is not valid JSON ({error.msg}); put one whole object on each line"
        ) from None


def _rows(lines: Iterable[str], delimiter: str, spaced: bool = False) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_FIELD))
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    try:
        yield from ((reader.line_num, row) for row in reader if any(cell.strip("\x1a \t\xa0") for cell in row))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} is not valid CSV ({error}); check its quotes") from None


def _fits(row: list[str], header: list[str]) -> bool:
    named = max(at for at, name in enumerate(header) if name.strip()) + 1
    return len(row) >= named and not any(cell.strip() for cell in row[len(header) :])


def _find_header(file: TextIO, column: str | None) -> tuple[str, int, list[str]]:
    """The delimiter, line and names of the header: the widest row that names a text column and fits the rows below."""
    candidates = []
    seen = []
    for delimiter in DELIMITERS:
        file.seek(0)
        rows: list[tuple[int, list[str]]] = []
        try:
            for row in itertools.islice(_rows(file, delimiter), HEADER_SEARCH):
                rows.append(row)
        except ValueError:  # a wrong delimiter misplaces quotes; with the right one, reading will say so again
            pass
        seen += [names for _, names in rows[:1]]
        for at, (line, names) in enumerate(rows):
            below_titles = all(sum(map(bool, row)) < sum(map(bool, names)) for _, row in rows[:at])
            if text_columns(names, column) and (below_titles or len(names) == 1):
                fitting = sum(_fits(row, names) for _, row in rows[at + 1 :])
                candidates.append(((sum(map(bool, names)), -line, fitting), delimiter, line, names))
    if not candidates:
        raise ValueError(
            f"no header names a column {column or 'text'!r} (it begins with {max(seen, key=len, default=[])!r:.99}); "
            "rename the column, or name it with --column in `fastfeed prepare`"
        )
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _csv_records(file: TextIO, column: str | None) -> Iterator[tuple[str, Mapping[str, str]]]:
    delimiter, header_line, header = _find_header(file, column)
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    names = [name.strip() for name in header]
    if twice := [name for name in text_columns(names, column) if [n.lower() for n in names].count(name.lower()) > 1]:
        raise ValueError(f"two columns are named {twice[0]!r}; rename one")
    file.seek(0)
    for line, row in _rows(file, delimiter, spaced):
        if line <= header_line or (len(names) > 1 and [cell.strip("\ufeff ") for cell in row] == names):
            continue  # titles, the header, and the header again where files were joined
        if not _fits(row, header):
            raise ValueError(
                f"line {line} has {len(row)} cells and the header has {len(header)}; "
                f"put quotes around text that holds {delimiter!r}, and remove notes below the table"
            )
        yield f"line {line}", dict(zip(names, row, strict=False))
