"""Read Telegram's result.json, of one chat or of a whole account. Each message is either used or counted."""

import datetime
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import pydantic_core

from fastfeed.chat.conversation import Account, Reason
from fastfeed.chat.exports.sessions import Chat, ExportedMessage, left_out

SECTIONS = ("chats", "left_chats")  # an export of a whole account lists its chats under these keys
PREFIX_SIZES = [1024 * 8**step for step in range(6)]  # up to 32 MiB, since all the contacts may precede the chats
SURROGATE_ESCAPE = re.compile(r"\\u[dD]")
NON_SPACE = re.compile(r"\S")
RECORD_ROLES = ("system", "user", "human")  # a fine-tuning record begins with one of these
MALFORMED = (ValueError, KeyError, TypeError, AttributeError)
CURE = "export the chat again, as JSON"

SERVICE = left_out("message", "are Telegram's notices or calls")
STICKER = left_out("message", "are stickers")
POLL = left_out("message", "are polls")
NO_TEXT = left_out("message", "are media or the like, with no text")
CHANNEL = left_out("message", "are posts in a channel, which answer no one")
SAVED = left_out("message", "are in Saved Messages, which answer no one")
UNKNOWN_TYPE = Reason(
    "message",
    "are of a type that is not known, and are left out",
    "export the chat again with a newer Telegram Desktop",
)
MONOLOGUES = {"saved_messages": SAVED, "private_channel": CHANNEL, "public_channel": CHANNEL}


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
        except ValueError:
            return None
        if not isinstance(export, dict):
            return None
        entries = _entries_so_far(export)
        if len(entries) > 1 or export == previous:  # a second message has begun, or the value has ended
            break
        previous = export
    return entries[0] if entries else None


def _entries_so_far(export: dict[str, Any]) -> list[Any]:
    """Returns the messages of all chats in the file's order, from JSON that may be cut short or be no export."""
    entries = []
    for key, value in export.items():
        match value:
            case [*messages] if key == "messages":
                entries += messages
            case {"list": [*chats]} if key in SECTIONS:
                entries += [entry for chat in chats if isinstance(chat, dict) for entry in _entries_so_far(chat)]
    return entries


def read(text: str, place: str, account: Account) -> list[Chat]:
    try:
        chats = [chat for export in _json_values(text) for chat in _chats(export, place)]
    except (*MALFORMED, RecursionError) as error:
        raise ValueError(f"it is not a whole Telegram export ({_describe(error)}); {CURE}") from None
    return [Chat(where, _messages(entries, kind, where, account)) for where, kind, entries in chats]


def _json_values(text: str) -> Iterator[Any]:
    """A file holds several exports if someone concatenated them."""
    end = 0
    while start := NON_SPACE.search(text, end):
        value, end = json.JSONDecoder().raw_decode(text, start.start())
        yield value


def _chats(export: dict[str, Any], place: str) -> Iterator[tuple[str, str, list[Any]]]:
    """Yields each chat's place, type and entries."""
    if "messages" in export or not export.keys() & SECTIONS:
        yield place, str(export.get("type")), list(export["messages"])
        return
    for section in SECTIONS:
        for chat in export[section]["list"] if section in export else []:
            name = chat.get("name") or chat.get("type")
            yield f"chat {name!r} of {place}", str(chat.get("type")), list(chat.get("messages", []))


def _messages(entries: list[Any], chat_type: str, place: str, account: Account) -> list[ExportedMessage]:
    messages = []
    for number, entry in enumerate(entries, 1):
        try:
            if entry.get("type") != "message":
                reason: Reason | None = SERVICE if entry.get("type") == "service" else UNKNOWN_TYPE
            elif not (reason := MONOLOGUES.get(chat_type)):
                messages.append(_message(entry, account))
                reason = _reason_to_count(entry, messages[-1].text)
        except MALFORMED as error:
            raise ValueError(f"{_place(entry, number, place)} is malformed ({_describe(error)}); {CURE}") from None
        if reason:
            account.add(reason, _place(entry, number, place))
    return messages


def _message(entry: dict[str, Any], account: Account) -> ExportedMessage:
    if "date_unixtime" in entry:
        seconds = float(entry["date_unixtime"])
    else:
        seconds = datetime.datetime.fromisoformat(entry["date"]).replace(tzinfo=datetime.UTC).timestamp()
    text = entry.get("text") or entry.get("text_entities") or ""
    parts = [{"text": part} if isinstance(part, str) else part for part in ([text] if isinstance(text, str) else text)]
    for part in parts:
        if part.get("href", part["text"]) != part["text"]:  # a link whose words hide its address
            part["text"] += f" ({part['href']})"
            account.traits.add("as written")
    speaker_id = str(entry["from_id"]) if entry.get("from_id") else None
    speaker = entry.get("from") or speaker_id or "Deleted Account"
    is_own = entry.get("forwarded_from", speaker) == speaker and "via_bot" not in entry
    own = "".join(part["text"] for part in parts if is_own and part.get("type") != "blockquote")
    return ExportedMessage(seconds, str(speaker), "".join(part["text"] for part in parts), speaker_id, own)


def _reason_to_count(entry: dict[str, Any], text: str) -> Reason | None:
    if text.strip():
        return None
    if entry.get("media_type") == "sticker":
        return STICKER
    return POLL if "poll" in entry else NO_TEXT


def _place(entry: Any, number: int, place: str) -> str:
    has_id = isinstance(entry, dict) and "id" in entry
    return f"message id {entry['id']} of {place}" if has_id else f"message {number} of {place}"


def _describe(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"line {error.lineno}: {error.msg}"
    return f"{error} is missing" if isinstance(error, KeyError) else f"{error!s:.80}"
