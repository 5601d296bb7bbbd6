"""Show a progress bar on a terminal. Anywhere else, and for work in the background, nothing is printed."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances the bar. Without a total, the bar only shows that work goes on."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not console.is_terminal or threading.current_thread() is not threading.main_thread():
        yield lambda amount: None
        return
    with Progress(console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)
