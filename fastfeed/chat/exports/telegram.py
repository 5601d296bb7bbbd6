"""Telegram's result.json, of one chat or of a whole account."""

import datetime
import json
from collections.abc import Iterator
from typing import IO, Any, TextIO

from fastfeed.chat.account import Account, Reason
from fastfeed.chat.exports import json_prefix, reasons
from fastfeed.chat.exports.json_prefix import Route
from fastfeed.chat.exports.messages import Chat, ExportedMessage

SECTIONS = ("chats", "left_chats")  # of a whole account
IN_CHAT: dict[str, Route] = {"messages": [None]}
TO_MESSAGES: Route = {**IN_CHAT, **{section: {"list": [IN_CHAT]} for section in SECTIONS}}
MONOLOGUES = {"saved_messages": reasons.SAVED, "private_channel": reasons.CHANNEL, "public_channel": reasons.CHANNEL}
ROLES = ("system", "user", "human")  # that begin a fine-tuning record
MALFORMED = (ValueError, KeyError, TypeError, AttributeError)
CURE = "export the chat again, as JSON"


def is_export(file: IO[bytes], encoding: str) -> bool:
    """By its first message, which has a type and a date where a fine-tuning record's has a role."""
    message = json_prefix.first_value(file, encoding, TO_MESSAGES)
    if not isinstance(message, dict):
        return False
    if message.get("type") == "unsupported":  # Telegram writes nothing else of it
        return "id" in message
    has_role = "role" in message or (message.get("from") in ROLES and "from_id" not in message)
    has_date = "date" in message or "date_unixtime" in message
    return message.get("type") in ("message", "service") and has_date and not has_role


def read(file: TextIO, place: str, account: Account) -> list[Chat]:
    try:
        listed = [each for export in _exports(file.read()) for each in _chats(export, place)]
    except (*MALFORMED, RecursionError) as error:
        raise ValueError(f"it is not a whole Telegram export ({_described(error)}); {CURE}") from None
    return [Chat(where, _messages(entries, kind, where, account)) for where, kind, entries in listed]


def _exports(text: str) -> Iterator[Any]:
    """Several, if they were put end to end."""
    at = 0
    while (at := json_prefix.after_space(text, at)) < len(text):
        export, at = json_prefix.DECODER.raw_decode(text, at)
        yield export


def _chats(export: dict[str, Any], place: str) -> Iterator[tuple[str, str, list[Any]]]:
    """The place, the type and the entries of each."""
    if "messages" in export or not export.keys() & SECTIONS:
        yield place, str(export.get("type")), list(export["messages"])
        return
    for section in SECTIONS:
        for chat in export[section]["list"] if section in export else []:
            name = chat.get("name") or chat.get("type")
            yield f"chat {name!r} of {place}", str(chat.get("type")), list(chat.get("messages", []))


def _messages(entries: list[Any], kind: str, place: str, account: Account) -> list[ExportedMessage]:
    messages = []
    for number, entry in enumerate(entries, 1):
        try:
            reason = _why_not_spoken(entry) or MONOLOGUES.get(kind)
            if reason is None:
                messages.append(_message(entry))
                reason = _remark(entry, messages[-1].text)
        except MALFORMED as error:
            raise ValueError(
                f"{_place(entry, number, place)} is not as Telegram writes one ({_described(error)}); {CURE}"
            ) from None
        if reason:
            account.add(reason, _place(entry, number, place))
    return messages


def _why_not_spoken(entry: dict[str, Any]) -> Reason | None:
    if (kind := entry.get("type")) == "message":
        return None
    return reasons.SERVICE if kind == "service" else reasons.UNKNOWN_TYPE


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


def _remark(entry: dict[str, Any], text: str) -> Reason | None:
    if text.strip():
        return reasons.FORWARDED if "forwarded_from" in entry else None
    if entry.get("media_type") == "sticker":
        return reasons.STICKER
    return reasons.TELEGRAM_POLL if "poll" in entry else reasons.NO_TEXT


def _place(entry: Any, number: int, place: str) -> str:
    has_id = isinstance(entry, dict) and "id" in entry
    return f"message id {entry['id']} of {place}" if has_id else f"message {number} of {place}"


def _described(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"line {error.lineno}: {error.msg}"
    return f"{error} is missing" if isinstance(error, KeyError) else f"{error!s:.80}"
