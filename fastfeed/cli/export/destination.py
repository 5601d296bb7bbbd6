"""The folder that an export is written to. Only an empty folder, or an unchanged export, is ever replaced."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from fastfeed import atomic
from fastfeed.cli.run import formats

RECORD = "export.json"  # the digest of every other file, by which an unchanged export is known
RECORD_VERSION = 1
GGUF = "model.gguf"  # the user converts the export into this. It goes with the export, so none is ever served stale


def check_apart(out: Path, folders: dict[str, Path]) -> None:
    for role, folder in folders.items():
        if folder.is_dir() and not out.is_symlink() and out.resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{out} would change {role}, in {folder}; name a folder outside it")


def check_replaceable(out: Path) -> None:
    if out.is_symlink():
        raise FileExistsError(f"{out} is a link to {out.readlink()}; name the folder itself")
    if not out.exists():
        return
    if not out.is_dir():
        raise NotADirectoryError(f"{out} is a file; name a folder")
    try:
        files = formats.read_json(out / RECORD, RECORD_VERSION).get("files")
        recorded, unhashed = formats.validated(dict[str, str | None], files, "files"), {RECORD, GGUF}
    except (OSError, formats.DamagedError):  # there is no record, or a file that merely has its name
        recorded, unhashed = {}, set()
    for name, path in _contents(out).items():
        if name not in {*recorded, *unhashed}:
            raise FileExistsError(f"{out} holds {name}, which no export wrote; move that away, or name another folder")
        if name in recorded and recorded[name] != _digest(path):
            raise FileExistsError(f"{path} has changed since it was exported; move it away, or name another folder")
    if os.path.ismount(out.resolve()) or out.samefile("."):  # on Windows, Path.is_mount needs Python 3.12
        raise ValueError(f"{out} is a mount point or the current folder, and cannot be replaced; name a folder in it")


@contextlib.contextmanager
def writing(out: Path) -> Iterator[Path]:
    """Yields an empty folder, which becomes `out` if the block ends without an error."""
    target = out.resolve()
    with contextlib.ExitStack() as renaming:
        with explaining_failure(out):
            target.parent.mkdir(parents=True, exist_ok=True)
            staged = renaming.enter_context(atomic.replacing_folder(target))
        yield staged
        files = {name: _digest(path) for name, path in _contents(staged).items()}
        check_replaceable(out)  # again, since minutes may have passed
        with explaining_failure(out):
            formats.write_json(staged / RECORD, RECORD_VERSION, files=files)
            renaming.close()


@contextlib.contextmanager
def explaining_failure(out: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise BlockingIOError(f"another export is writing {out}; wait for it, or name another folder") from None
    except Exception as error:  # on a full disk, tokenizers and safetensors each raise their own
        raise OSError(f"cannot write {out} ({error.__cause__ or error}); make room, or name another folder") from error


def _contents(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}


def _digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
