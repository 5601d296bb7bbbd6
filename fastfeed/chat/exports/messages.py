"""What the reader of either app gives."""

from typing import NamedTuple

# Exports wrap numbers and names in these, to set the direction of the text.
DIRECTION_MARKS = "\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


class ExportedMessage(NamedTuple):
    """The text is empty where the message was only a picture or the like."""

    seconds: float
    speaker: str
    text: str
    speaker_id: str | None = None  # Telegram's, as "user123"


class Chat(NamedTuple):
    place: str
    messages: list[ExportedMessage]
