"""Find chat exports, as text, zip or folder, and part their messages into conversations."""

import collections
import contextlib
import io
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from fastfeed.source.files.formats import encodings
from fastfeed.source.files.formats.encodings import HEAD
from fastfeed.source.options import ReadOptions
from fastfeed.source.text.chat import telegram, whatsapp
from fastfeed.source.text.chat.account import Account
from fastfeed.source.text.chat.conversation import Conversation, Message
from fastfeed.source.text.chat.whatsapp import ExportedMessage

LARGEST_TEXT = 256 << 20  # bytes that are unpacked from a zip: some four million messages
ZIP_MAGIC = b"PK\x03\x04"
DIRECTION_MARKS = re.compile("[\u200e\u200f\u202a-\u202e\u2066-\u2069]")
NAMED = 20  # speakers in an error

Chat = tuple[Path, list[ExportedMessage]]


def _start(head: bytes) -> str:
    encoding = encodings.sniff(head)
    return head.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n") if encoding else ""


def _tells_export(head: bytes) -> bool:
    start = _start(head)
    return whatsapp.is_export(start) or telegram.is_export(start)


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD)


def is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    if not (head := _head(path)).startswith(ZIP_MAGIC):
        return _tells_export(head)
    with contextlib.suppress(ValueError), _unzipping(path) as archive:
        return bool(_members(archive))
    return False


def in_folder(folder: Path) -> list[Path]:
    """The exports in it and below it, without their media."""
    named = [path for path in sorted(folder.rglob("*")) if path.suffix.lower() in (".txt", ".json", ".zip")]
    return [path for path in named if not path.name.startswith(".") and is_export(path)]


@contextlib.contextmanager
def _unzipping(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # the last is for a password
        raise ValueError(f"the zip cannot be read ({error}); export the chat again, or unpack it") from error


def _members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    found = []
    for member in archive.infolist():
        if member.filename.lower().endswith((".txt", ".json")) and not Path(member.filename).name.startswith("."):
            with archive.open(member) as file:
                found += [member] if _tells_export(file.read(HEAD)) else []
    return [member for member in found if Path(member.filename).name == "_chat.txt"] or found  # the rest are attached


def read(path: Path, options: ReadOptions, account: Account) -> list[Chat]:
    if not _head(path).startswith(ZIP_MAGIC):
        with path.open("rb") as file:
            return _parsed(path, file)
    chats = []
    with _unzipping(path) as archive:
        members = _members(archive)
        if (size := sum(member.file_size for member in members)) > LARGEST_TEXT:  # zipfile stops at the stated size
            raise ValueError(
                f"its text would unpack to {size:,} bytes, and the limit is {LARGEST_TEXT >> 20} MiB; "
                "unpack it, and pass the folder"
            )
        for member in members:
            with archive.open(member) as packed:
                chats += _parsed(path, io.BytesIO(packed.read(member.file_size)))
    return chats


def _parsed(path: Path, file: BinaryIO) -> list[Chat]:
    head = file.read(HEAD)
    with encodings.as_text(path, file, encodings.sniff(head) or "utf-8") as text:
        chats = [whatsapp.read(text)] if whatsapp.is_export(_start(head)) else telegram.read(text)
    return [(path, messages) for messages in chats]


def _as_typed(name: str) -> str:
    """Exports wrap phone numbers in invisible marks, and use spaces that no keyboard has."""
    return " ".join(unicodedata.normalize("NFC", DIRECTION_MARKS.sub("", name)).split())


def conversations(
    chats: list[Chat], me: str | None, gap_hours: float, options: ReadOptions, account: Account
) -> Iterator[Conversation]:
    spoken = collections.Counter(each.speaker for _, messages in chats for each in messages if each.text.strip())
    names = {speaker: _as_typed(speaker) for speaker in spoken}
    if me is None or _as_typed(me) not in names.values():
        listed = ", ".join(f"{names[speaker]!r} ({count:,} messages)" for speaker, count in spoken.most_common(NAMED))
        problem = "this is a chat export" if me is None else f"no one in the chat is called {me!r}"
        raise ValueError(
            f"{problem}; say whose answers to learn, with --me NAME or chats(data, tokenizer, me=NAME). "
            f"The speakers are {listed or 'none: it holds only notices and media'}"
        )
    me = _as_typed(me)
    for path, messages in chats:
        is_group = len({names[message.speaker] for message in messages if message.text.strip()} - {me}) > 1
        for number, session in enumerate(_sessions(messages, gap_hours), 1):
            spoken_now = [(names[message.speaker], message.text) for message in session if message.text.strip()]
            if spoken_now:
                yield Conversation(_turns(spoken_now, me, is_group), f"conversation {number} of {path}")


def _sessions(messages: list[ExportedMessage], gap_hours: float) -> Iterator[list[ExportedMessage]]:
    """A picture breaks a silence too."""
    start = 0
    for at in range(1, len(messages)):
        if abs(messages[at].seconds - messages[at - 1].seconds) >= gap_hours * 3600:
            yield messages[start:at]
            start = at
    yield messages[start:]


def _turns(spoken: list[tuple[str, str]], me: str, is_group: bool) -> list[Message]:
    turns: list[tuple[str, list[str]]] = []
    before = None
    for speaker, text in spoken:
        role = "assistant" if speaker == me else "user"
        if not turns or turns[-1][0] != role:
            turns.append((role, []))
        turns[-1][1].append(f"{speaker}: {text}" if is_group and speaker not in (me, before) else text)
        before = speaker
    return [{"role": role, "content": "\n".join(lines)} for role, lines in turns]
