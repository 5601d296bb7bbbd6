"""CSV and TSV: find the delimiter, the header, and whether quotation marks are markup or text."""

import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TextIO

from fastfeed.chat import mapping
from fastfeed.notices import notice
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text.passages import Record, text_columns

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # where two fit as well, the first is taken
OFTEN_UNQUOTED = "\t|"  # these are so rare in text that many writers quote nothing
HEADER_SEARCH = 50  # rows in which a header may stand below titles
LONGEST_FIELD = 1 << 26  # characters in a cell
LONGEST_NAME = 64  # characters of a column's name that an error repeats
QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')


class Header(NamedTuple):
    delimiter: str
    line: int
    names: list[str]


def records(
    file: TextIO, suffix: str, options: ReadOptions, reading: Reading, header: Header | None = None
) -> Iterator[Record]:
    if (header := header or find_header(file, suffix, options)) is None:
        raise ValueError(_no_header(file, DELIMITERS[suffix], options.column or "text"))
    spaced = len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:])
    names = [name.strip() for name in header.names]
    lowered = [name.lower() for name in names]
    if twice := [name for name in text_columns(names, options.column) if lowered.count(name.lower()) > 1]:
        raise ValueError(f"two columns are named {twice[0]!r}; rename one")
    quoted = header.delimiter not in OFTEN_UNQUOTED or _uses_quotes(file, header, spaced)
    if not quoted:
        reading.traits.add("bare quotes")
    keys = [name or f"column {at + 1}" for at, name in enumerate(names)]

    file.seek(0)
    for line, row in _rows(file, header.delimiter, spaced, quoted):
        if line < header.line and not row[0].lower().startswith("sep="):
            notice(f"what stands above the header on line {header.line} is taken for a title, and left out")
        if line <= header.line or (len(names) > 1 and [cell.strip("\ufeff ") for cell in row] == names):
            continue  # titles, the header, and the header again where files were joined
        if not _fits(row, header.names):
            raise ValueError(
                f"line {line} has {len(row)} cells and the header has {len(names)}; "
                f"put quotes around text that holds {header.delimiter!r}, and remove notes below the table"
            )
        yield f"line {line}", dict(zip(keys, row, strict=False))


def _rows(
    lines: Iterable[str], delimiter: str, spaced: bool = False, quoted: bool = True
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_FIELD))
    quote = '"' if quoted else None
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced, quotechar=quote)
    try:
        yield from ((reader.line_num, row) for row in reader if any(cell.strip("\x1a \t\xa0") for cell in row))
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(
                f"line {reader.line_num} has a cell past the limit of {LONGEST_FIELD:,} characters; "
                "shorten it, or close its quotes"
            ) from None
        raise ValueError(f"line {reader.line_num} is not valid CSV ({error}); check its quotes") from None


def _fits(row: list[str], names: list[str]) -> bool:
    named = max(at for at, name in enumerate(names) if name.strip()) + 1
    return len(row) >= named and not any(cell.strip() for cell in row[len(names) :])


def _uses_quotes(file: TextIO, header: Header, spaced: bool) -> bool:
    """Quotation marks are markup where the table needs them to be, or where they look as a CSV writer leaves them.

    Such a writer quotes a whole cell, doubles the marks inside it, and has a reason: a mark, a comma, or a habit that
    shows in the header too. So `"Soon" he said`, `12"` and a lone `"Hello"` are all text.
    """
    file.seek(0)
    has_marks = has_bare_marks = has_reason = False
    for line, row in _rows(file, header.delimiter, spaced, quoted=False):
        if line > header.line and not _fits(row, header.names):
            return True  # a cell holds the delimiter or a line end
        for cell in row if line >= header.line else ():
            if '"' in cell:
                has_marks = True
                has_bare_marks |= not QUOTED_CELL.fullmatch(cell)
                has_reason |= line == header.line or '""' in cell or "," in cell
    if has_bare_marks and len(header.names) == 1:
        return _has_cells_of_several_lines(file, header)
    return not has_marks or (has_reason and not has_bare_marks)


def _has_cells_of_several_lines(file: TextIO, header: Header) -> bool:
    """With one column every line fits, so a cell of two lines and two stray marks look the same."""
    file.seek(0)
    try:
        lines = [line for line, row in _rows(file, header.delimiter) if "\n" in row[0]]
    except ValueError:
        return False
    if lines:
        notice(
            f"{len(lines):,} quoted cell(s) span several lines, the first up to line {lines[0]}, and each is one "
            "document. If every line is one, add a second column, such as a number"
        )
    return bool(lines)


def find_header(
    file: TextIO, suffix: str, options: ReadOptions, is_layout: Callable[[list[str]], bool] = lambda names: False
) -> Header | None:
    """The widest row that names a text column, or a conversation's, and fits the rows below."""
    candidates = []
    for delimiter in DELIMITERS[suffix]:
        rows = _first_rows(file, delimiter)
        for at, (line, names) in enumerate(rows):
            width = sum(map(bool, names))
            below_titles = all(sum(map(bool, row)) < width for _, row in rows[:at])
            is_named = text_columns(names, options.column) or is_layout(names)
            if is_named and (below_titles or len(names) == 1):
                fitting = sum(_fits(row, names) for _, row in rows[at + 1 :])
                candidates.append(((width, -line, fitting), Header(delimiter, line, names)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def likeliest_header(file: TextIO, suffix: str) -> Header | None:
    """Where no name is known: the first full row of the table that most lines belong to."""
    candidates = []
    for delimiter in DELIMITERS[suffix]:
        rows = _first_rows(file, delimiter)
        for at, (line, names) in enumerate(rows):
            if len(names) > 1 and all(name.strip() for name in names[1:]):
                fitting = sum(len(row) == len(names) for _, row in rows[at:])
                candidates.append(((fitting, -line), Header(delimiter, line, names)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def _first_rows(file: TextIO, delimiter: str, quoted: bool = True) -> list[tuple[int, list[str]]]:
    file.seek(0)
    rows = []
    with contextlib.suppress(ValueError):  # a wrong delimiter misplaces quotes; the right one will say so again
        for row in itertools.islice(_rows(file, delimiter, quoted=quoted), HEADER_SEARCH):
            rows.append(row)
    return rows


def _no_header(file: TextIO, delimiters: str, column: str) -> str:
    """Offers a header that calls the longest column the text."""
    tables = {each: [row for _, row in _first_rows(file, each, each not in OFTEN_UNQUOTED)] for each in delimiters}
    even = [each for each, rows in tables.items() if len({len(row) for row in rows}) == 1 and len(rows[0]) > 1]
    delimiter = (even or delimiters)[0]
    rows = tables[delimiter] or [[""]]
    sizes = [sum(map(len, cells)) for cells in zip(*rows, strict=False)]
    names = [column if at == sizes.index(max(sizes)) else f"column{at + 1}" for at in range(len(sizes))]
    roles = mapping.guess(dict(zip(rows[0], rows[-1], strict=False)))
    is_pair = len(rows[0]) > 1 and max(map(len, rows[0])) <= LONGEST_NAME
    return (
        f"no header names a column {column!r} (it begins with {rows[0]!r:.99}). If that is data, put the line "
        f"{delimiter.join(names)!r} above it. If it is the header, rename the column, or name it with --column in "
        "`fastfeed prepare`"
    ) + (f". For conversations, say which column is which, as in {mapping.example(roles)}" if is_pair else "")
