"""The values in a file of JSON, a little at a time, however they are spread over its lines."""

import collections
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

LONGEST_LINE = 1 << 26  # characters
DEEPEST = 100  # levels of lists and objects in a conversation
AT_ONCE = 1 << 16  # characters, at least, that are read for a value of several lines
GAP = re.compile(r"[\ufeff\x1a \t\r\n]*")  # joined files have a BOM in the middle, and DOS's have an end mark


class _Lines:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._count = 0
        self.is_limited = True

    def read(self, least: int) -> str:
        """Whole lines, of at least so many characters unless the file ends."""
        lines = []
        while least > 0 and (line := self._file.readline(LONGEST_LINE + 1 if self.is_limited else -1)):
            self._count += 1
            if self.is_limited and len(line) > LONGEST_LINE and not line.endswith("\n"):
                raise ValueError(
                    f"line {self._count} is longer than the limit of {LONGEST_LINE:,} characters; "
                    "put each record on a line of its own, and shorten or remove one that is so long"
                )
            lines.append(line)
            least -= len(line)
        return "".join(lines)


class _Objects:
    """Builds objects as `json` does, and notes the keys of which that loses a value."""

    def __init__(self) -> None:
        self.repeated: list[str] = []

    def __call__(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        built = dict(pairs)
        if len(built) < len(pairs):
            self.repeated += [key for key, count in collections.Counter(key for key, _ in pairs).items() if count > 1]
        return built


def values(file: TextIO, on_repeated: Callable[[str, int], None] | None = None) -> Iterator[tuple[int, Any]]:
    """Each with the line on which it begins. `on_repeated` gets that line, after a key that an object has twice.

    A value that is not whole yet is parsed again with four times the text, so the cost is linear.
    """
    lines = _Lines(file)
    lines.is_limited = not _start(file).startswith("[")  # a whole array is often one line
    objects = _Objects()
    decode = json.JSONDecoder(object_pairs_hook=objects if on_repeated else None).raw_decode
    text, end, line = "", 0, 1
    while True:
        start = _after_gap(text, end)
        line += text.count("\n", end, start)
        if start == len(text):
            text, end = lines.read(1), 0
            if not text:
                return
            continue
        objects.repeated.clear()
        try:
            value, end = decode(text, start)
        except json.JSONDecodeError as error:
            is_unfinished = _after_gap(text, error.pos) == len(text)
            if not (is_unfinished and (more := lines.read(max(3 * (len(text) - start), AT_ONCE)))):
                raise _invalid(error, text[start : error.pos], line) from None
            text, end = text[start:] + more, 0
            continue
        except RecursionError:
            raise ValueError(
                f"line {line} is nested too deeply, past the limit of {DEEPEST} levels; flatten it"
            ) from None
        if on_repeated:
            for key in objects.repeated:
                on_repeated(key, line)
        yield line, value
        line += text.count("\n", start, end)
        lines.is_limited = True


def is_json(file: TextIO) -> bool:
    """Whether it begins with a whole list or object."""
    try:
        return _start(file).startswith(("[", "{")) and bool(next(values(file)))
    except ValueError:
        return False
    finally:
        file.seek(0)


def _start(file: TextIO) -> str:
    start = file.read(AT_ONCE)
    file.seek(0)
    return start[_after_gap(start, 0) :]


def _after_gap(text: str, at: int) -> int:
    gap = GAP.match(text, at)
    return gap.end() if gap else at


def _invalid(error: json.JSONDecodeError, before: str, first_line: int) -> ValueError:
    """A missing comma or bracket is met only on the next line, so the line of the last good token is named."""
    is_missing_mark = error.msg.startswith(("Expecting ','", "Expecting value", "Expecting property"))
    line = first_line + (before.rstrip() if is_missing_mark else before).count("\n")
    met = first_line + before.count("\n")
    where = f", at the start of line {met}" if met != line else ""
    return ValueError(f"line {line} is not valid JSON ({error.msg}{where}); mend it, or write the file again")
