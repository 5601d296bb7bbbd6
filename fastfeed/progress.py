"""Show a progress bar on a terminal. Anywhere else, and for work in the background, nothing is printed."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO


class Forgiving:
    """Wraps a stream, and drops what it cannot take, so that work goes on when a terminal or a pipe is gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances the bar. Without a total, the bar only shows that work goes on."""
    from rich.console import Console
    from rich.progress import Progress

    stderr: Any = Forgiving(sys.stderr)
    console = Console(file=stderr)
    if not console.is_terminal or threading.current_thread() is not threading.main_thread():
        yield lambda amount: None
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)
