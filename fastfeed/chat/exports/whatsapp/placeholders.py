"""Remove what WhatsApp writes in place of a picture, a call or a deleted message.

iOS marks all of it with U+200E. Android only translates it, so there only a whole known phrase counts.
"""

import re
from typing import NamedTuple

from fastfeed.chat.account import Reason
from fastfeed.chat.exports import reasons
from fastfeed.chat.exports.whatsapp import phrases
from fastfeed.chat.exports.whatsapp.phrases import LEFT_TO_RIGHT

MARKS = f"{LEFT_TO_RIGHT}\u200f"
WHOLE = {
    "deleted": (phrases.DELETED, reasons.DELETED),
    "call": (phrases.MISSED_CALL, reasons.CALL),
    "waiting": (phrases.WAITING, reasons.NOTICE),
    "location": (phrases.LOCATION, reasons.LOCATION),
    "poll": (phrases.POLL, reasons.POLL),
}
WHOLE_MESSAGE = re.compile(f"(?:{'|'.join(f'(?P<{name}>{phrase})' for name, (phrase, _) in WHOLE.items())})[.。]?")
EDITED = re.compile(rf" ?[{MARKS}]?<(?:{phrases.EDITED})[.。]?> *\Z", re.IGNORECASE)
MEDIA = re.compile(rf"< ?(?:{phrases.MEDIA}) ?>", re.IGNORECASE)
ATTACHMENT = re.compile(rf"(.+)\.\w{{1,8}} ?\((?:{phrases.ATTACHED})\)", re.IGNORECASE)
OWN_ATTACHMENT = re.compile(r"([A-Z]{3}-\d{8}-WA\d+)\.\w* ?\([^()]+\)")  # WhatsApp's name tells it in any language

IOS_EDITED = re.compile(rf" ?{LEFT_TO_RIGHT}<[^<>:\n]+> *\Z")
IOS_MEDIA = re.compile(rf"^<[^<>]+>$|{phrases.IOS_MEDIA}", re.IGNORECASE)
IOS_DOCUMENT = re.compile(phrases.IOS_DOCUMENT, re.IGNORECASE)
IOS_CALL = re.compile(f"{phrases.IOS_CALL}|^(?:{phrases.MISSED_CALL})", re.IGNORECASE)
IOS_NOTICE = re.compile(phrases.IOS_NOTICE, re.IGNORECASE)
IOS_MEMBERSHIP = re.compile(phrases.IOS_MEMBERSHIP)
FILE_NAME = re.compile(r"(.{1,255}\.\w{1,8})( • .{1,60})?")


class Written(NamedTuple):
    text: str  # what the person wrote: a message, a caption, or nothing
    reason: Reason  # for the lines that are gone
    remark: Reason | None = None  # for a line that lost only a part


def without_edit_mark(text: str, is_from_ios: bool) -> str:
    return (IOS_EDITED if is_from_ios else EDITED).sub("", text)


def on_android(text: str) -> Written | None:
    """None if all of it is the person's."""
    bare = text.lstrip(MARKS).rstrip(" ")
    first, _, caption = bare.partition("\n")
    first = first.rstrip(" ")
    if first.endswith(">") and MEDIA.fullmatch(first):
        return Written(caption, reasons.MEDIA)
    if first.endswith(")") and (file := ATTACHMENT.fullmatch(first) or OWN_ATTACHMENT.fullmatch(first)):
        repeats_the_name = caption == file[1] or first.startswith(f"{caption} (")  # as under a document
        return Written("" if repeats_the_name else caption, reasons.MEDIA)
    if bare == "null":
        return Written("", reasons.NULL)
    reason = _of_whole_message(bare)
    return Written("", reason) if reason else None


def on_ios(text: str, speaker: str, has_media: bool, is_from_chat: bool) -> Written | None:
    """`has_media` is for a header with the mark before it, and `is_from_chat` for the chat's name as the speaker."""
    if LEFT_TO_RIGHT not in text:
        return None
    bare = text.replace(LEFT_TO_RIGHT, "").rstrip(" ")
    is_marked = text.startswith(LEFT_TO_RIGHT)
    if is_marked and (reason := _of_whole_message(bare) or _of_notice(bare, speaker)):
        return Written("", reason)

    before, _, marked = text.rpartition(LEFT_TO_RIGHT)
    placeholder, line_break, after = marked.partition("\n")
    is_known = bool(IOS_MEDIA.search(placeholder.rstrip(" ")))
    if is_known or has_media:
        caption = "" if _is_file_name(before.strip(), placeholder) else before.rstrip(f" \n{LEFT_TO_RIGHT}")
        if not caption:
            return Written(after, reasons.MEDIA)
        return Written(
            caption + line_break + after, reasons.MEDIA, reasons.CAPTION if is_known else reasons.CUT_AT_MARK
        )
    if is_marked:
        return Written("", reasons.NOTICE if is_from_chat else reasons.MARKED)
    return None


def _of_whole_message(text: str) -> Reason | None:
    found = WHOLE_MESSAGE.fullmatch(text)
    return WHOLE[str(found.lastgroup)][1] if found else None


def _of_notice(text: str, speaker: str) -> Reason | None:
    if "\n" in text:
        return None
    if IOS_CALL.match(text):
        return reasons.CALL
    action = text.removeprefix(f"{speaker} ").removeprefix("You ")
    is_notice = IOS_NOTICE.search(text) or (action != text and IOS_MEMBERSHIP.fullmatch(action))
    return reasons.NOTICE if is_notice else None


def _is_file_name(caption: str, placeholder: str) -> bool:
    """iOS writes a document's name, and its pages, where a caption would be. "see a.com" is a caption."""
    found = FILE_NAME.fullmatch(caption)
    return bool(found and (found[2] or found[1] in placeholder or IOS_DOCUMENT.search(placeholder)))
