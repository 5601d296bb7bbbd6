"""Telegram's result.json, as release 67afed9 read it."""

import datetime
import json
import re
from typing import Any, TextIO

from fastfeed.source.text.chat.exports.messages import ExportedMessage

SIGNS = re.compile(r'"type"\s*:\s*"(message|service)"|"(personal_information|chats)"\s*:\s*\{')


def is_export(start: str) -> bool:
    return start.lstrip().startswith("{") and bool(SIGNS.search(start)) and '"role"' not in start


def read(file: TextIO) -> list[list[ExportedMessage]]:
    """Each chat's messages."""
    try:
        export = json.load(file)
        chats = export["chats"]["list"] if "chats" in export else [export]
        return [[_message(each) for each in chat["messages"] if each.get("type") == "message"] for chat in chats]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is not a whole Telegram export ({error!r:.80}); export the chat again, as JSON") from None


def _message(message: dict[str, Any]) -> ExportedMessage:
    if "date_unixtime" in message:
        seconds = float(message["date_unixtime"])
    else:
        seconds = datetime.datetime.fromisoformat(message["date"]).replace(tzinfo=datetime.UTC).timestamp()
    text = message.get("text", "")
    parts = [text] if isinstance(text, str) else [part if isinstance(part, str) else part["text"] for part in text]
    speaker = message.get("from") or message.get("from_id")  # a deleted account has no name
    return ExportedMessage(seconds, str(speaker), "".join(parts))
