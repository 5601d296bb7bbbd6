"""Read Telegram's result.json, of one chat or of a whole account. Each message is either used or counted."""

import datetime
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import pydantic_core

from fastfeed.chat.conversation import Account, Reason
from fastfeed.chat.exports.sessions import Chat, ExportedMessage

SECTIONS = ("chats", "left_chats")  # an export of a whole account lists its chats under these keys
PREFIX_SIZES = [1024 * 8**step for step in range(6)]  # up to 32 MiB, since all the contacts may precede the chats
SURROGATE_ESCAPE = re.compile(r"\\u[dD]")
NON_SPACE = re.compile(r"\S")
RECORD_ROLES = ("system", "user", "human")  # a fine-tuning record begins with one of these
MONOLOGUES = ("saved_messages", "private_channel", "public_channel")  # the types of chat in which no one answers
MALFORMED = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

NO_TEXT = Reason("message", "are notices, calls, polls, or media with no caption, and are left out", is_expected=True)
MONOLOGUE = Reason("message", "are in a channel or in Saved Messages, and are left out", is_expected=True)
UNKNOWN_TYPE = Reason(
    "message",
    "are of a type that is not known, and are left out",
    "export the chat again with a newer Telegram Desktop",
)


def is_export(file: IO[bytes], encoding: str) -> bool:
    """Decides by the first message, which has a type and a date where a fine-tuning record's has a role."""
    message = _first_message(file, encoding)
    if not isinstance(message, dict):
        return False
    if message.get("type") == "unsupported":  # Telegram writes only an id for such a message
        return "id" in message
    has_role = "role" in message or (message.get("from") in RECORD_ROLES and "from_id" not in message)
    has_date = "date" in message or "date_unixtime" in message
    return message.get("type") in ("message", "service") and has_date and not has_role


def _first_message(file: IO[bytes], encoding: str) -> Any:
    """Parses ever longer prefixes of the file's first JSON value, until its first message is certainly complete."""
    previous = None
    for size in PREFIX_SIZES:
        file.seek(0)
        # The parser refuses half of a surrogate pair, and no character's value matters here.
        prefix = SURROGATE_ESCAPE.sub(r"\\u0", file.read(size).decode(encoding, "replace"))
        try:
            export = pydantic_core.from_json(prefix, allow_partial="trailing-strings")
            entries = [entry for chat in _chats(export) for entry in chat.get("messages", [])]
        except MALFORMED:
            return None
        if len(entries) > 1 or export == previous:  # a second message has begun, or the value has ended
            break
        previous = export
    return entries[0] if entries else None


def _chats(export: Any) -> list[dict[str, Any]]:
    """Returns the chats of a whole account, or else the export itself."""
    if "messages" in export or export.keys().isdisjoint(SECTIONS):
        return [export]
    return [{"messages": []} | chat for section in SECTIONS for chat in export.get(section, {}).get("list", [])]


def read(text: str, place: str, account: Account) -> list[Chat]:
    chats = []
    try:
        for export in _json_values(text):
            for chat in _chats(export):
                where = place if chat is export else f"chat {chat.get('name') or chat.get('type')!r} of {place}"
                chats.append(Chat(where, list(_messages(chat, where, account))))
    except MALFORMED as error:
        raise ValueError(f"it is not a whole Telegram export ({error!r:.120}); export it again, as JSON") from None
    return chats


def _json_values(text: str) -> Iterator[Any]:
    """A file holds several exports if someone concatenated them."""
    end = 0
    while start := NON_SPACE.search(text, end):
        value, end = json.JSONDecoder().raw_decode(text, start.start())
        yield value


def _messages(chat: dict[str, Any], place: str, account: Account) -> Iterator[ExportedMessage]:
    for number, entry in enumerate(chat["messages"], 1):
        if entry.get("type") != "message":
            reason = NO_TEXT if entry.get("type") == "service" else UNKNOWN_TYPE
        elif chat.get("type") in MONOLOGUES:
            reason = MONOLOGUE
        else:
            message = _message(entry)
            yield message  # even with no text, it interrupts a silence
            if message.text.strip():
                continue
            reason = NO_TEXT
        account.add(reason, f"message id {entry.get('id', number)} of {place}")


def _message(entry: dict[str, Any]) -> ExportedMessage:
    if "date_unixtime" in entry:
        seconds = float(entry["date_unixtime"])
    else:
        seconds = datetime.datetime.fromisoformat(entry["date"]).replace(tzinfo=datetime.UTC).timestamp()
    text = entry.get("text") or entry.get("text_entities") or ""
    if not isinstance(text, str):
        text = "".join(part if isinstance(part, str) else part["text"] for part in text)
    speaker_id = str(entry["from_id"]) if entry.get("from_id") else None
    speaker = entry.get("from") or speaker_id or "Deleted Account"
    return ExportedMessage(seconds, str(speaker), text, speaker_id)
