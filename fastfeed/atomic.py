"""Write a file so that a crash, or a full disk, leaves either the old one or the new one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial-"  # starts the name of anything half written


def publish(written: Path, path: Path) -> None:
    """Move a finished file into place, after its bytes have reached the disk."""
    with written.open("rb+") as file:
        os.fsync(file.fileno())
    written.replace(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write. It becomes `path` only if the block ends without an error."""
    partial = path.with_name(PARTIAL + path.name)
    try:
        yield partial
        publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)
