"""Find chat exports as files, in zip archives and in folders, and hand each to the reader for its app."""

import contextlib
import functools
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from fastfeed.chat.conversation import Account
from fastfeed.chat.exports import telegram, whatsapp
from fastfeed.chat.exports.sessions import Chat
from fastfeed.source.text.decoding import TextFile

MAX_UNZIPPED = 256 << 20  # bytes of text, which is some four million messages
ZIP_MAGIC = b"PK\x03\x04"


def is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    if not _is_zip(path):
        return _holds_export(path, lambda: path.open("rb"))
    with contextlib.suppress(ValueError), _open_zip(path) as archive:
        return bool(_exports_in(archive, path))
    return False


def in_folder(folder: Path) -> list[Path]:
    """Returns the exports in the folder and its subfolders, without their media."""
    candidates = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".txt", ".json", ".zip")]
    return [path for path in candidates if not path.name.startswith(".") and is_export(path)]


def read(path: Path, account: Account) -> list[Chat]:
    if not _is_zip(path):
        return _read_text(TextFile(path), str(path), account)
    chats = []
    with _open_zip(path) as archive:
        members = _exports_in(archive, path)
        if (size := sum(member.file_size for member in members)) > MAX_UNZIPPED:  # zipfile stops at the stated size
            raise ValueError(
                f"its text would unpack to {size:,} bytes, and the limit is {MAX_UNZIPPED >> 20} MiB; "
                "unpack it, and pass the folder"
            )
        for member in members:
            place = f"{member.filename} in {path}" if len(members) > 1 else str(path)
            chats += _read_text(TextFile(path, functools.partial(archive.open, member)), place, account)
    return chats


def _holds_export(path: Path, open_bytes: Callable[[], IO[bytes]]) -> bool:
    """Reads only the start of the file, since it may be a large file of other data."""
    file = TextFile(path, open_bytes)
    if file.encoding is None:
        return False
    with open_bytes() as raw:
        return whatsapp.is_export(file.start) or telegram.is_export(raw, file.encoding)


def _read_text(file: TextFile, place: str, account: Account) -> list[Chat]:
    with file.open() as text:
        if whatsapp.is_export(file.start):
            return [Chat(place, whatsapp.read(text, place, account))]
        return telegram.read(text.read(), place, account)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(ZIP_MAGIC)) == ZIP_MAGIC


@contextlib.contextmanager
def _open_zip(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # a password raises RuntimeError
        raise ValueError(f"the zip cannot be read ({error}); export the chat again, or unpack it") from error


def _exports_in(archive: zipfile.ZipFile, path: Path) -> list[zipfile.ZipInfo]:
    """iOS names the chat `_chat.txt`. Any other export beside that file is only an attachment."""
    found = []
    for member in archive.infolist():
        is_text = member.filename.lower().endswith((".txt", ".json")) and not Path(member.filename).name.startswith(".")
        if is_text and _holds_export(path, functools.partial(archive.open, member)):
            found.append(member)
    return [member for member in found if Path(member.filename).name == "_chat.txt"] or found
