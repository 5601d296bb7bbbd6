"""Find and open chat exports, as text, zip or folder."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fastfeed.chat.account import Account
from fastfeed.chat.exports import apps
from fastfeed.chat.exports.messages import Chat
from fastfeed.source.files.formats import encodings
from fastfeed.source.files.formats.encodings import HEAD
from fastfeed.source.options import ReadOptions

LARGEST_TEXT = 256 << 20  # bytes that are unpacked from a zip: some four million messages
ZIP_MAGIC = b"PK\x03\x04"


def is_export(path: Path, options: ReadOptions) -> bool:
    if not path.is_file():
        return False
    if not _is_zip(path):
        with path.open("rb") as file:
            return bool(apps.is_export(file))
    with contextlib.suppress(ValueError), _unzipping(path) as archive:
        return bool(_members(archive, options))
    return False


def in_folder(folder: Path, options: ReadOptions) -> list[Path]:
    """The exports in it and below it, without their media."""
    named = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".txt", ".json", ".zip")]
    return [path for path in named if not path.name.startswith(".") and is_export(path, options)]


def read(path: Path, options: ReadOptions, account: Account) -> list[Chat]:
    if not _is_zip(path):
        with path.open("rb") as file:
            return _chats(path, file, str(path), options, account)
    chats = []
    with _unzipping(path) as archive:
        members = _members(archive, options)
        if (size := sum(member.file_size for member in members)) > LARGEST_TEXT:  # zipfile stops at the stated size
            raise ValueError(
                f"its text would unpack to {size:,} bytes, and the limit is {LARGEST_TEXT >> 20} MiB; "
                "unpack it, and pass the folder"
            )
        for member in members:
            place = f"{member.filename} in {path}" if len(members) > 1 else str(path)
            with archive.open(member) as packed:
                chats += _chats(path, io.BytesIO(packed.read(member.file_size)), place, options, account)
    return chats


def _chats(path: Path, file: IO[bytes], place: str, options: ReadOptions, account: Account) -> list[Chat]:
    head = file.read(HEAD)
    with encodings.as_text(path, file, encodings.sniff(head) or "utf-8") as text:
        return list(apps.read(text, head, place, account))


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC


@contextlib.contextmanager
def _unzipping(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # the last is for a password
        raise ValueError(f"the zip cannot be read ({error}); export the chat again, or unpack it") from error


def _members(archive: zipfile.ZipFile, options: ReadOptions) -> list[zipfile.ZipInfo]:
    found = []
    for member in archive.infolist():
        if member.filename.lower().endswith((".txt", ".json")) and not Path(member.filename).name.startswith("."):
            with archive.open(member) as file:
                found += [member] if apps.is_export(file) else []
    return [member for member in found if Path(member.filename).name == "_chat.txt"] or found  # the rest are attached
