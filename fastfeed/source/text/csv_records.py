"""Stream the records in a CSV or TSV file: find its delimiter, its header, and whether it quotes its cells."""

import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastfeed.notices import notice
from fastfeed.source.options import Reading
from fastfeed.source.text.decoding import TextFile
from fastfeed.source.text.passages import NoText, text_columns
from fastfeed.source.text.values import Record

DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # of two that fit equally well, the first is taken
OFTEN_UNQUOTED = "\t|"  # these are so rare in text that many writers quote nothing
HEADER_SEARCH = 50  # rows that are searched for the header, which may stand below titles
LONGEST_CELL = 1 << 26  # characters; this keeps an unclosed quote from swallowing a large file
LONGEST_NAME = 64  # characters; a first row with a longer cell is surely data
QUOTED_CELL = re.compile(r'"[^"]*(?:""[^"]*)*"')

Row = tuple[int, list[str]]  # the line on which it ends, and its cells


class _InvalidCSV(ValueError):
    """The text does not parse with this delimiter and quoting. Unlike a damaged file, it may parse with others."""


class Header(NamedTuple):
    delimiter: str
    line: int
    names: list[str]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as in a file that was typed by hand."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])

    def fits(self, row: list[str]) -> bool:
        """Tell whether a row has a cell for each named column, and no text beyond the last column."""
        named = max(at for at, name in enumerate(self.names) if name.strip()) + 1
        return len(row) >= named and not any(cell.strip() for cell in row[len(self.names) :])


def text_records(file: TextFile, column: str | None, reading: Reading) -> Iterator[Record]:
    """Yield the records of a table that has a column of text. `column` is its name, if the user chose one."""
    header = find_header(file, lambda names: bool(text_columns(names, column)))
    if header is None:
        raise _no_header(file, column or "text")
    lowered = [name.strip().lower() for name in header.names]
    for name in text_columns(lowered, column):
        if lowered.count(name) > 1:
            raise ValueError(f"two columns are named {name!r}; rename one")
    return records(file, header, reading)


def records(file: TextFile, header: Header, reading: Reading) -> Iterator[Record]:
    """Yield each row below the header, as a dict."""
    names = [name.strip() for name in header.names]
    keys = [name or f"column {at + 1}" for at, name in enumerate(names)]
    quoted = header.delimiter not in OFTEN_UNQUOTED or _uses_quotes(file, header)
    if not quoted:
        reading.traits.add("bare quotes")
    for line, row in _rows(file, header.delimiter, header.is_spaced, quoted):
        if line < header.line and not row[0].lower().startswith("sep="):
            notice(f"what stands above the header on line {header.line} is taken for a title, and left out")
        if line <= header.line or (len(names) > 1 and [cell.strip("\ufeff ") for cell in row] == names):
            continue  # titles, the header, and the header again where files were joined
        if not header.fits(row):
            raise ValueError(
                f"line {line} has {len(row)} cells and the header has {len(names)}; "
                f"put quotes around text that holds {header.delimiter!r}, and remove notes below the table"
            )
        yield f"line {line}", dict(zip(keys, row, strict=False))


def find_header(file: TextFile, is_header: Callable[[list[str]], bool]) -> Header | None:
    """Find the widest row that `is_header` accepts. Ties go to the earliest, then to the one that most rows fit."""
    candidates = []
    for delimiter in DELIMITERS[file.suffix]:
        rows = _first_rows(file, delimiter)
        widths = [sum(map(bool, row)) for _, row in rows]
        for at, (line, names) in enumerate(rows):
            is_below_titles = max(widths[:at], default=0) < widths[at]
            if is_header(names) and (is_below_titles or len(names) == 1):
                header = Header(delimiter, line, names)
                fitting = sum(header.fits(row) for _, row in rows[at + 1 :])
                candidates.append(((widths[at], -line, fitting), header))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def likeliest_table(file: TextFile) -> tuple[Header, list[list[str]]]:
    """Guess the header of a table with unknown names, and return it with the first rows, itself included.

    The delimiter is the first that gives most rows the same width. The guess serves only to word errors.
    """
    delimiters = DELIMITERS[file.suffix]
    for delimiter in delimiters:
        rows = _first_rows(file, delimiter, quoted=delimiter not in OFTEN_UNQUOTED)
        table = list(itertools.dropwhile(lambda row: len(row[1]) == 1 or not all(row[1][1:]), rows))
        if 2 * sum(len(cells) == len(table[0][1]) for _, cells in table) > len(rows):
            break
    else:
        delimiter = delimiters[0]
        table = _first_rows(file, delimiter, quoted=delimiter not in OFTEN_UNQUOTED) or [(1, [""])]
    return Header(delimiter, *table[0]), [cells for _, cells in table]


def _no_header(file: TextFile, column: str) -> NoText:
    header, rows = likeliest_table(file)
    may_be_names = len(header.names) > 1 and max(map(len, header.names)) <= LONGEST_NAME
    return NoText(
        f"no header names a column {column!r} (it begins with {header.names!r:.99}). If that is data, put a line of "
        "names above it. If it is the header, rename the column, or name it with --column in `fastfeed prepare`",
        dict(zip(header.names, rows[-1], strict=False)) if may_be_names else None,
    )


def _rows(file: TextFile, delimiter: str, spaced: bool = False, quoted: bool = True) -> Iterator[Row]:
    """Yield the rows that are not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    with file.open() as lines:
        quote = '"' if quoted else None
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced, quotechar=quote)
        try:
            yield from ((reader.line_num, row) for row in reader if any(cell.strip("\x1a \t\xa0") for cell in row))
        except csv.Error as error:
            raise _InvalidCSV(f"line {reader.line_num} is not valid CSV ({error}); check its quotes") from None


def _first_rows(file: TextFile, delimiter: str, quoted: bool = True) -> list[Row]:
    rows = []
    with contextlib.suppress(_InvalidCSV):  # if this is the right delimiter, reading the records raises it again
        for row in itertools.islice(_rows(file, delimiter, quoted=quoted), HEADER_SEARCH):
            rows.append(row)
    return rows


def _uses_quotes(file: TextFile, header: Header) -> bool:
    """Tell whether quotation marks are markup: the table needs them to be, or they look as a CSV writer leaves them.

    Such a writer quotes a whole cell, doubles the marks inside it, and has a reason: a mark, a comma, or a habit that
    shows in the header too. So `"Soon" he said`, `12"` and a lone `"Hello"` are all text.
    """
    has_marks = has_bare_marks = has_reason = False
    for line, row in _rows(file, header.delimiter, header.is_spaced, quoted=False):
        if line > header.line and not header.fits(row):
            return True  # a cell holds the delimiter or a line end
        for cell in row if line >= header.line else ():
            if '"' in cell:
                has_marks = True
                has_bare_marks |= not QUOTED_CELL.fullmatch(cell)
                has_reason |= line == header.line or '""' in cell or "," in cell
    if has_bare_marks:
        return _has_cells_of_several_lines(file, header)
    return has_reason or not has_marks


def _has_cells_of_several_lines(file: TextFile, header: Header) -> bool:
    """Tell a quoted cell of several lines from two stray marks, when each of its lines could be a row.

    Between stray marks in two rows lies a delimiter. With one column there is none, so take it for a cell, and say so.
    """
    is_one_column = len(header.names) == 1
    lines = []
    try:
        for line, row in _rows(file, header.delimiter, header.is_spaced):
            spans_lines = any("\n" in cell and (is_one_column or header.delimiter not in cell) for cell in row)
            if spans_lines and header.fits(row):
                lines.append(line)
    except _InvalidCSV:
        return False
    if lines and is_one_column:
        notice(
            f"{len(lines):,} quoted cell(s) span several lines, the first up to line {lines[0]}, and each is one "
            "document. If every line is one, add a second column, such as a number"
        )
    return bool(lines)
