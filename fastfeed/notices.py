"""Tell the user about a choice that was made for them, or about a command to run."""

import contextlib
import inspect
import re
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

PASSED_THROUGH = ("fastfeed", "contextlib", "torch", "transformers", "peft")  # a warning points past their frames

_held: ContextVar[list[str] | None] = ContextVar("held", default=None)


def notice(message: str) -> None:
    """Gives a UserWarning that points at the user's line, however deep in fastfeed it is raised."""
    if (held := _held.get()) is not None:
        held.append(message)
        return
    frame = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in PASSED_THROUGH:
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Yields a list that collects the block's notices, which are then not given."""
    held: list[str] = []
    token = _held.set(held)
    try:
        yield held
    finally:
        _held.reset(token)


@contextlib.contextmanager
def tentatively(silent: bool = False, prefix: str = "") -> Iterator[None]:
    """Gives the block's notices when it ends, each once. If it raises, or with `silent`, they are dropped."""
    with collected() as held:
        yield
    for message in () if silent else dict.fromkeys(held):
        notice(prefix + message)


def quoted(word: object) -> str:
    """Quotes a word of a printed command for the user's shell. Windows' cmd knows only double quotes."""
    text = str(word)
    if sys.platform == "win32":
        return text if re.fullmatch(r"[\w./\\:=-]+", text) else f'"{text}"'
    return shlex.quote(text)
