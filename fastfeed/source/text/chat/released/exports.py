"""Which app wrote a file, as release 67afed9 told it: by its first bytes. It counted nothing that it left out."""

from typing import IO, TextIO

from fastfeed.source.files.formats.encodings import HEAD
from fastfeed.source.text.chat.account import Account
from fastfeed.source.text.chat.exports.apps import start_of
from fastfeed.source.text.chat.exports.messages import Chat
from fastfeed.source.text.chat.released import telegram, whatsapp


def is_export(file: IO[bytes]) -> bool:
    start = start_of(file.read(HEAD))
    return whatsapp.is_export(start) or telegram.is_export(start)


def read(text: TextIO, head: bytes, place: str, account: Account) -> list[Chat]:
    chats = [whatsapp.read(text)] if whatsapp.is_export(start_of(head)) else telegram.read(text)
    return [Chat(place, messages) for messages in chats]
