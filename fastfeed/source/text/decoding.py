"""Turn a file's bytes into a stream of text: decompress them, and decode them as they were saved.

A statistical detector would misread ordinary files. Even when it is restricted to the encodings below,
charset-normalizer takes "café" in Windows-1252, and "ÉTÉ À NOËL" in UTF-8, for UTF-16.
"""

import contextlib
import functools
import io
import json
import lzma
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from fastfeed.notices import notice

HEAD = 1 << 14  # bytes that are read to tell a file's format
BLOCK = 1 << 20  # characters that are checked at once
CODECS = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
    "xz": re.compile(rb"\xfd7zXZ"),
}
WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
CONTROL = re.compile("[\x00-\x08\x0e-\x19\x1c-\x1f]")  # all but tab, line ends, form feed, escape and DOS's end of file
INVALID_RUN = re.compile("[\udc80-\udcff]+")  # what "surrogateescape" makes of bytes that are not UTF-8


class TextFile:
    """A file that may hold text, and that can be read any number of times.

    `open_bytes` opens it, if that takes more than opening `path`, as for a member of a zip archive.
    """

    def __init__(self, path: Path, open_bytes: Callable[[], Any] | None = None) -> None:
        self.path = path
        self.suffix = path.suffix.lower()
        self._open_bytes = open_bytes or (lambda: path.open("rb"))
        with self._open_bytes() as file:
            self.head: bytes = file.read(HEAD)
        self.encoding = sniff(self.head)  # None if the file is not text

    @property
    def start(self) -> str:
        """The text of the first bytes, for recognizing a format. It is empty if they are not text."""
        return re.sub("\r\n?", "\n", self.head.decode(self.encoding, "replace")) if self.encoding else ""

    @contextlib.contextmanager
    def open(self) -> Iterator[TextIO]:
        """Open the text at its start. Every line end becomes a line feed."""
        try:
            with self._open_bytes() as file, io.TextIOWrapper(file, self._checked_encoding) as text:
                yield text
        except UnicodeError as error:
            raise ValueError(f"it is not valid {self._checked_encoding} ({error}); save it as UTF-8") from None

    @functools.cached_property
    def _checked_encoding(self) -> str:
        """Tell UTF-8 from Windows-1252. That takes the whole file, since its only accent may come last."""
        if self.encoding not in ("utf-8", None):
            return self.encoding
        line, first_invalid_line = 1, 0
        non_ascii = invalid = in_long_runs = 0
        with self._open_bytes() as file, io.TextIOWrapper(file, "utf-8", "surrogateescape") as text:
            while block := text.read(BLOCK):
                for run in () if block.isascii() else INVALID_RUN.finditer(block):
                    first_invalid_line = first_invalid_line or line + block.count("\n", 0, run.start())
                    invalid += len(run[0])
                    in_long_runs += len(run[0]) if len(run[0]) > 3 else 0
                non_ascii += len(block) - len(block.encode("ascii", "ignore"))
                line += block.count("\n")
        if not invalid:
            return "utf-8"
        # Windows-1252 has next to no valid UTF-8 sequences, and unlike Cyrillic, its accented letters seldom form runs.
        if non_ascii - invalid > invalid // 50 or in_long_runs > invalid // 4:
            raise ValueError(
                f"line {first_invalid_line} is not UTF-8, and the file is not Windows-1252 either; save it as UTF-8"
            )
        notice(f"{self.path} is not UTF-8 (line {first_invalid_line}), so it is read as Windows-1252")
        return "cp1252"


def sniff(head: bytes) -> str | None:
    """Return the encoding that a file's first bytes suggest, or None if they are not text."""
    declared = json.detect_encoding(head)
    for encoding in [declared] if declared in WITH_BOM else ["utf-8", "utf-16-le", "utf-16-be"]:
        text = head.decode(encoding, "replace")
        # Nearly any bytes decode as UTF-16, so without a BOM it must give mostly ASCII.
        is_plausible = encoding in (*WITH_BOM, "utf-8") or sum(map(str.isascii, text)) > 0.7 * len(text)
        if is_plausible and len(CONTROL.findall(text)) <= len(text) // 1000:
            return encoding
    return None


def codec_of(head: bytes) -> str | None:
    """Return the compression that a file's first bytes announce, if any."""
    return next((codec for codec, magic in CODECS.items() if magic.match(head)), None)


@contextlib.contextmanager
def decompressing(path: Path, codec: str) -> Iterator[Any]:
    """Open a compressed file as a stream of its bytes, with no copy on disk or in memory."""
    import pyarrow

    try:
        with lzma.open(path) if codec == "xz" else pyarrow.input_stream(path, compression=codec) as file:
            yield file
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise ValueError(f"it cannot be unpacked as {codec} ({error}); it is truncated or damaged") from error
