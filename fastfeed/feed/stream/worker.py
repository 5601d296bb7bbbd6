"""Build a pass's windows in a thread, one ahead of the training loop."""

import atexit
import contextlib
import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any, TypeVar

Item = TypeVar("Item")

PATIENCE = 1.0  # seconds to wait for the thread when a pass ends early, since a blocked source cannot be interrupted


class Abandoned(BaseException):
    """Unwinds the worker's thread once the training loop has left its pass."""


class Worker:
    """Serves one pass. Its thread is a daemon: an executor's would keep a program alive while its source blocks."""

    def __init__(self) -> None:
        self.is_abandoned = False
        self._made: queue.SimpleQueue[Any] = queue.SimpleQueue()  # items, and then None or an error
        self._asked = threading.Semaphore(0)
        self._is_busy = threading.Lock()

    def one_ahead(self, items: Generator[Item]) -> Generator[Item]:
        """Yield each item while the next is being made. An error is raised here, when its item is due."""
        thread = threading.Thread(target=self._work, args=(items,), name="fastfeed-stream", daemon=True)

        def stop() -> None:
            self.is_abandoned = True
            self._asked.release()
            if thread is not threading.current_thread():  # the garbage collector runs in any thread
                with self._is_busy:
                    pass
                thread.join(PATIENCE)

        thread.start()
        atexit.register(stop)  # the interpreter may abort if it ends a thread inside a tokenizer or Arrow
        try:
            while (item := self._made.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                self._asked.release()
                yield item
        finally:
            atexit.unregister(stop)
            stop()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Mark work that is sure to end, so that a pass which ends early waits for it however long it takes."""
        with self._is_busy:
            if self.is_abandoned:
                raise Abandoned
            yield

    def _work(self, items: Generator[Item]) -> None:
        try:
            with contextlib.closing(items):
                for item in items:
                    self._made.put(item)
                    self._asked.acquire()
                    if self.is_abandoned:
                        raise Abandoned
            self._made.put(None)
        except Abandoned:  # only a loop that goes on while the program exits sees this
            self._made.put(RuntimeError("the program is exiting, so the stream is read no further"))
        except BaseException as error:
            self._made.put(error)
