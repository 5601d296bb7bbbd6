"""Why a part of an export is left out, or is read in a way that the user may want to check.

Each line of WhatsApp's and each message of Telegram's is either used, or counted once as "left out".
"""

from fastfeed.chat.account import Reason


def _left_out(unit: str, what: str) -> Reason:
    return Reason(unit, f"{what}, and are left out", is_expected=True)


# WhatsApp's lines that are left out
BLANK = _left_out("line", "are blank")
NOTICE = _left_out("line", "are WhatsApp's notices")
MEDIA = _left_out("line", "stand for media or files")
DELETED = _left_out("line", "stand for deleted messages")
CALL = _left_out("line", "stand for calls")
LOCATION = _left_out("line", "stand for locations")
POLL = _left_out("line", "belong to polls")
NULL = Reason(
    "line",
    "say only 'null', which Android writes for calls and view-once media, and are left out",
    "to keep one that someone typed, add a full stop to it",
)
MARKED = Reason(
    "line",
    "begin with the invisible U+200E of iOS's notices, in words that are not known, and are left out",
    "to keep one that someone typed, delete that character",
)
UNDER_NOTICE = Reason(
    "line",
    "follow a dated line that names no speaker, and are left out",
    "if that line is part of a message, put a word before its date",
)

# WhatsApp's messages that are used
EDITED = Reason("message", "lose the mark that says they were edited", is_expected=True)
CAPTION = Reason("caption", "lose the placeholder of their media", is_expected=True)
CUT_AT_MARK = Reason(
    "caption",
    "lose the words after an invisible U+200E, where iOS names the media",
    "if someone typed them, delete that character",
)
REPEATED = Reason(
    "message",
    "repeat the same words in <angle brackets>, and are read as text",
    "if they stand for media, replace them with <Media omitted>",
)
COLON_IN_NAME = Reason("message", "are from a speaker whose name is taken to hold a colon", is_expected=True)
PASTED = Reason("message", "hold dated lines, which are read as pasted text", is_expected=True)
MAYBE_PASTED = Reason(
    "message",
    "hold dated lines that may be messages of this chat, which are read as pasted text",
    "if they are messages, put them in a file of their own, with dates like 25/12/24, 18:05",
)
NEW_FORM = Reason("message", "change the form of the dates, as after a change of phone", is_expected=True)
BACK_IN_TIME = Reason(
    "message",
    "are over a day older than the one before, and are read as the start of another export",
    "remove what the exports repeat, or if it is pasted text, put a word before each date",
)
UNKNOWN_PERIOD = Reason(
    "message",
    "have unknown words beside their time, so conversations may be parted in the wrong places",
    "set the phone to a 24-hour clock, and export the chat again",
)

# Telegram's messages that are left out
SERVICE = _left_out("message", "are Telegram's notices or calls")
STICKER = _left_out("message", "are stickers")
TELEGRAM_POLL = _left_out("message", "are polls")
NO_TEXT = _left_out("message", "are media or the like, with no text")
CHANNEL = _left_out("message", "are posts in a channel, which answer no one")
SAVED = _left_out("message", "are in Saved Messages, which answer no one")
UNKNOWN_TYPE = Reason(
    "message",
    "are of a type that is not known, and are left out",
    "export the chat again with a newer Telegram Desktop",
)

# Telegram's messages that are used
FORWARDED = Reason("message", "are forwarded, and count as the words of whoever forwarded them", is_expected=True)
