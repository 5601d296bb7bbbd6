"""The folder that an export becomes. It replaces only an empty one, or an earlier export that nobody has changed."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from fastfeed import atomic

RECORD = "export.json"
VERSION = 1


def check_apart(out: Path, run: Path, base: Path) -> None:
    for role, folder in (("the run", run), ("the run's base model", base)):
        if folder.is_dir() and not out.is_symlink() and out.resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{out} would change {role}, in {folder}; name a folder outside it")


def check_replaceable(out: Path) -> None:
    if out.is_symlink():
        raise FileExistsError(f"{out} is a link to {out.readlink()}; name the folder itself")
    if not out.exists():
        return
    if not out.is_dir():
        raise NotADirectoryError(f"{out} is a file; name a folder")
    recorded = _read_record(out)
    for name, path in _contents(out).items():
        if name not in recorded:
            raise FileExistsError(f"{out} holds {name}, which no export wrote; move that away, or name another folder")
        if name != RECORD and recorded[name] != _digest(path):
            raise FileExistsError(f"{path} has changed since it was exported; move it away, or name another folder")
    if out.resolve().is_mount() or out.samefile("."):
        raise ValueError(f"{out} is a mount point or the current folder, and cannot be replaced; name a folder in it")


@contextlib.contextmanager
def writing(out: Path) -> Iterator[Path]:
    """Yields a folder to fill, which then becomes `out`."""
    target = out.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing_folder(target) as staged:
            yield staged
            files = {name: _digest(path) for name, path in _contents(staged).items()}
            (staged / RECORD).write_text(json.dumps({"version": VERSION, "files": files}, indent=2), encoding="utf-8")
            check_replaceable(out)  # again, since minutes may have passed
    except BlockingIOError:
        raise BlockingIOError(f"another export is writing {out}; wait for it, or name another folder") from None
    except Exception as error:  # for a full disk, tokenizers and safetensors each raise their own
        is_refusal = isinstance(error, FileExistsError) and error.errno is None
        if is_refusal:
            raise
        reason = error.__cause__ or error
        raise OSError(f"cannot write {out} ({reason}); make room, or name another folder") from error


def _contents(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*"))}


def _digest(path: Path) -> str | None:
    """None for a folder."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_record(out: Path) -> dict[str, str | None]:
    """The digest of all that an export wrote. A file that merely has the record's name gives none."""
    try:
        saved = json.loads((out / RECORD).read_bytes())
        if saved["version"] <= VERSION:
            return saved["files"] | {RECORD: None}
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    raise ValueError(
        f"{out / RECORD} has format version {saved['version']}, and this is {VERSION}; "
        "upgrade fastfeed, or name another folder"
    )
