"""Prints text from data or file names without letting it control the terminal, and outlives the terminal's loss."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import TextIO

from fastfeed.progress import Forgiving

# Control characters except tab and newline, the marks that reorder a line, and the bytes of an undecodable name.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Spells out control characters: an escape becomes the four characters `\x1b`."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def write(text: str) -> None:
    """Prints without buffering. A character that the output's encoding lacks becomes a question mark."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def say(line: str) -> None:
    write(f"{printable(line)}\n")


@contextlib.contextmanager
def outlived() -> Iterator[None]:
    """Lets the block go on in silence if stdout or stderr is closed, as by `| head` or a lost ssh connection."""
    with contextlib.ExitStack() as stack:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            stack.callback(setattr, sys, name, stream)
            stream = stream or stack.enter_context(open(os.devnull, "w"))  # it is None if it was closed from the start
            stack.callback(discard_if_closed, stream)
            setattr(sys, name, Forgiving(stream))
        yield


def discard_if_closed(stream: TextIO) -> None:
    """Points a stream that has lost its reader at nothing. Python would else fail to flush it, and exit with 120."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
