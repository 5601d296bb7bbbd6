"""The thread that builds a pass's windows, one ahead of the loop."""

import atexit
import contextlib
import queue
import threading
from collections.abc import Generator
from typing import TypeVar

Item = TypeVar("Item")

PATIENCE = 5.0  # seconds that a loop which is left waits for the thread: a source that blocks cannot be interrupted


def one_ahead(items: Generator[Item], abandoned: threading.Event) -> Generator[Item]:
    """Yields each item while the next is being made. An error is raised here, when its item is due.

    Closing it sets `abandoned`, which `items` should heed, and ends the thread. That is a daemon, where an executor's
    thread would keep the program from exiting for as long as its source blocks.
    """
    made: queue.SimpleQueue[Item | BaseException | None] = queue.SimpleQueue()
    asked = threading.Semaphore(0)
    thread = threading.Thread(target=_work, args=(items, made, asked, abandoned), name="fastfeed-stream", daemon=True)

    def stop() -> None:
        abandoned.set()
        asked.release()
        if thread is not threading.current_thread():  # the garbage collector runs in any thread
            thread.join(PATIENCE)

    thread.start()
    atexit.register(stop)  # the interpreter may abort if it ends a thread inside a tokenizer or Arrow
    try:
        while (item := made.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            asked.release()
            yield item
    finally:
        atexit.unregister(stop)
        stop()


def _work(
    items: Generator[Item],
    made: queue.SimpleQueue[Item | BaseException | None],
    asked: threading.Semaphore,
    abandoned: threading.Event,
) -> None:
    try:
        with contextlib.closing(items):
            for item in items:
                made.put(item)
                asked.acquire()
                if abandoned.is_set():
                    break
            else:
                made.put(None)
    except BaseException as error:
        if not abandoned.is_set():
            made.put(error)
    made.put(RuntimeError("the program is exiting, so the stream is read no further"))  # for a loop that goes on
