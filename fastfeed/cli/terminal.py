"""Text from data and from file names, made safe to print."""

import re
import sys

# Control characters but for tab and newline, the marks that reorder a line, and the bytes of an undecodable name.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""An escape character becomes the four characters `\x1b`, which no terminal obeys."""
    return UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def write(text: str) -> None:
    """At once, and with a question mark for what the output's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
