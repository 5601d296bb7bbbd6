"""Values that stay on disk: notice a file that changes, read many pieces of one at once, and spool new values."""

import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numba import types

from fastfeed.backends.jit import compiled
from fastfeed.source.slices import Lazy, Reads, Sliceable, chunks

_pread = types.ExternalFunction("pread", types.intp(types.int32, types.intp, types.intp, types.int64))


class Stamp:
    """Records a file's inode, size and time of change, to notice a change while a feed still reads from it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._status = self.path.stat()

    def check(self, status: os.stat_result) -> None:
        then = self._status
        if (status.st_ino, status.st_size, status.st_mtime_ns) != (then.st_ino, then.st_size, then.st_mtime_ns):
            raise self.error()

    def check_map(self) -> None:
        """Check only for a change in place, since a memory map keeps a file that is deleted or replaced."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return
        if status.st_ino == self._status.st_ino:
            self.check(status)

    def error(self) -> OSError:
        return OSError(
            f"{self.path} was rewritten, truncated or replaced while it was being read; build the feed again"
        )


def stamps_of(array: Any) -> tuple[Stamp, ...]:
    """Return the stamp of the file behind a memory map, or none for any other array."""
    name = array.filename if isinstance(array, np.memmap) else None
    return (Stamp(name),) if name and os.path.exists(name) else ()


@contextlib.contextmanager
def unchanged(maps: Sequence[Stamp]) -> Iterator[None]:
    """Check memory maps before a read, which a truncated file would crash, and after it, for a write meanwhile."""
    for stamp in maps:
        stamp.check_map()
    yield
    for stamp in maps:
        stamp.check_map()


def from_file(file: Any, offset: int, pieces: Reads, out: np.ndarray, part: Sliceable) -> None:
    """Read each piece with one system call and no Python. The values begin at byte `offset`.

    From the first piece that does not arrive whole, they are sliced from `part`, which raises if the file changed.
    """
    whole = _read_whole(file.fileno(), offset, *pieces, out.ctypes.data, out.itemsize) if hasattr(os, "pread") else 0
    for start, count, place in zip(*(column[whole:].tolist() for column in pieces), strict=True):
        out[place : place + count] = part[start : start + count]


@compiled
def _read_whole(
    file: int, offset: int, starts: np.ndarray, counts: np.ndarray, places: np.ndarray, address: int, itemsize: int
) -> int:
    for piece in range(len(starts)):
        size = counts[piece] * itemsize
        if _pread(np.int32(file), address + places[piece] * itemsize, size, offset + starts[piece] * itemsize) != size:
            return piece
    return len(starts)


class Spool:
    """A growing array in a temporary file that has no name, so that not even a killed process leaves it behind.

    All the shards of one source share a spool, so they take one file handle between them.
    """

    def __init__(self, dtype: str) -> None:
        self._dtype = np.dtype(dtype)
        self._file: Any = None
        self._lock = threading.Lock()
        self.count = 0

    def extend(self, values: list[int] | np.ndarray) -> None:
        try:
            with self._lock:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(prefix="fastfeed-")  # noqa: SIM115
                    weakref.finalize(self, self._file.close)
                self._file.seek(0, os.SEEK_END)
                self._file.write(np.asarray(values, self._dtype).data)
                self._file.flush()
        except OSError as error:
            raise OSError(
                f"cannot keep the tokens in {tempfile.gettempdir()} ({error}); make room, or set TMPDIR"
            ) from error
        self.count += len(values)

    def read(self, start: int, stop: int) -> np.ndarray:
        offset = start * self._dtype.itemsize
        size = (stop - start) * self._dtype.itemsize
        if hasattr(os, "pread"):  # a forked child shares the file's position, and this does not use it
            return np.frombuffer(bytearray(os.pread(self._file.fileno(), size, offset)), self._dtype)
        with self._lock:
            self._file.seek(offset)
            return np.frombuffer(bytearray(self._file.read(size)), self._dtype)

    def since(self, start: int) -> Sliceable:
        """Return what has been added from `start` on."""
        return _Stretch(self, start, self.count - start)


class _Stretch(Lazy):
    """A part of a spool."""

    def __init__(self, spool: Spool, start: int, size: int) -> None:
        self._spool = spool
        self._start = start
        self.size = size
        self.piece_dtype = spool._dtype

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._spool.read(self._start + start, self._start + stop)

    def read_pieces(self, pieces: Reads, out: np.ndarray) -> None:
        from_file(self._spool._file, self._start * out.itemsize, pieces, out, self)

    def __reduce__(self) -> tuple[Any, ...]:
        """No other process can open the file, so a pickle holds the values."""
        return np.concatenate, ([values for _, values in chunks(self)],)
