"""Write files so that a crash, a full disk or a second writer leaves either the old ones or the new ones."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from fastfeed.notices import notice

PARTIAL = ".partial-"  # starts the name of everything temporary
STAGED = f"{PARTIAL}staged"  # a folder of files that are being written
COMMITTED = f"{PARTIAL}committed"  # the same folder once they are whole, until each has moved into place
OBSOLETE = ".obsolete"  # a folder within either, with an empty file named after each file that is to be deleted
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)  # what some network file systems answer


@contextlib.contextmanager
def locked(lock_file: Path, guarded: Path) -> Iterator[None]:
    """Refuses a second holder. The lock is the operating system's, so it ends with its process, however that ends."""
    lock = filelock.FileLock(lock_file, timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise BlockingIOError(
            f"{guarded} is in use by another fastfeed command; wait for that to end, or pass another --out"
        ) from None
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in NO_LOCKS:
            raise OSError(f"cannot write to {guarded} ({error.strerror}); pass another --out") from error
        notice(f"the file system of {guarded} has no locks; start only one command at a time on it")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows deletes it on release instead
            lock_file.unlink()
        lock.release()


@contextlib.contextmanager
def reserving(path: Path) -> Iterator[None]:
    """Locks `path` during the work that leads up to `replacing` it, and deletes what a killed writer left."""
    if not path.parent.is_dir():  # a lock would make the folder, which may lie among the data that is still to be read
        yield
        return
    with locked(_partial(path, ".reserved"), path):
        if _partial(path).exists() or _partial(path, ".lock").exists():
            with locked(_partial(path, ".lock"), path):
                remove(_partial(path))
        yield


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write. It becomes `path` only if the block ends without an error."""
    partial = _partial(path)
    with locked(_partial(path, ".lock"), path):
        try:
            yield partial
            _flush(partial)
            partial.replace(path)
        finally:
            remove(partial)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder. It takes the place of `path`, and of all in it, only if the block ends without an error.

    A folder cannot be renamed over another, so the old one steps aside first. After a kill between the two renames,
    the next call puts it back.
    """
    partial, aside = _partial(path), _partial(path, ".old")

    def tidy() -> None:
        if aside.exists() and not path.exists():
            aside.rename(path)
        remove(aside)
        remove(partial)

    with locked(_partial(path, ".lock"), path):
        try:
            tidy()
            partial.mkdir()
            if path.exists():
                shutil.copymode(path, partial)  # a private folder stays private
            yield partial
            _flush_all(partial)
            if path.exists():
                path.rename(aside)
            partial.rename(path)
        finally:
            tidy()


@contextlib.contextmanager
def updating(folder: Path, obsolete: Iterable[Path] = ()) -> Iterator[Path]:
    """Yields an empty folder. Unless the block raises, its files replace `obsolete` and those of their names.

    One rename commits them all, and after a crash `finish_update` does the rest. The caller holds a lock on `folder`.
    """
    staged = folder / STAGED
    try:
        (staged / OBSOLETE).mkdir(parents=True)
        for path in obsolete:
            (staged / OBSOLETE / path.name).touch()
        yield staged
        _flush_all(staged)
        staged.rename(folder / COMMITTED)
    finally:
        remove(staged)
    finish_update(folder)


def finish_update(folder: Path) -> None:
    """Moves a committed update into place. It deletes the obsolete files first, so the two sets are never mixed."""
    committed = folder / COMMITTED
    if not committed.is_dir():
        return
    for namesake in sorted((committed / OBSOLETE).glob("*")):
        remove(folder / namesake.name)
    remove(committed / OBSOLETE)
    for path in sorted(committed.iterdir()):
        if path.is_dir():
            remove(folder / path.name)
        path.replace(folder / path.name)
    committed.rmdir()


def holder(folder: Path, name: str) -> Path:
    """Returns the folder that holds the newest file of that name, which an unfinished update may not have moved yet."""
    return folder / COMMITTED if (folder / COMMITTED / name).exists() else folder


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _partial(path: Path, suffix: str = "") -> Path:
    return path.parent / f"{PARTIAL}{path.name}{suffix}"


def _flush(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _flush_all(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            _flush(path)
