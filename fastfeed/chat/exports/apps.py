"""Tell which app wrote a file, and hand the file to that app's reader."""

from typing import IO, TextIO

from fastfeed.chat.account import Account
from fastfeed.chat.exports import telegram, whatsapp
from fastfeed.chat.exports.messages import Chat
from fastfeed.source.files.formats import encodings
from fastfeed.source.files.formats.encodings import HEAD


def start_of(head: bytes) -> str:
    """A file's first bytes as text, which is empty if they are none."""
    encoding = encodings.sniff(head)
    return head.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n") if encoding else ""


def is_export(file: IO[bytes]) -> bool:
    head = file.read(HEAD)
    encoding = encodings.sniff(head)
    return encoding is not None and (whatsapp.is_export(start_of(head)) or telegram.is_export(file, encoding))


def read(text: TextIO, head: bytes, place: str, account: Account) -> list[Chat]:
    if whatsapp.is_export(start_of(head)):
        return [Chat(place, whatsapp.read(text, place, account))]
    return telegram.read(text, place, account)
