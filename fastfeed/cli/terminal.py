"""Prints text that comes from data or from file names, without letting it control the terminal."""

import re
import shlex
import sys

# Control characters except tab and newline, the marks that reorder a line, and the bytes of an undecodable name.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Spells out control characters: an escape becomes the four characters `\x1b`."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def quoted(word: object) -> str:
    """Quotes a word of a printed command for the user's shell. Windows' cmd knows only double quotes."""
    text = str(word)
    if sys.platform == "win32":
        return text if re.fullmatch(r"[\w./\\:-]+", text) else f'"{text}"'
    return shlex.quote(text)


def write(text: str) -> None:
    """Prints without buffering. A character that the output's encoding lacks becomes a question mark."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)


def say(line: str) -> None:
    write(f"{printable(line)}\n")
