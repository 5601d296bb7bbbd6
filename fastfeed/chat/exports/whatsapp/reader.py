"""Read an export's messages, and count each line that is not one."""

import collections
import itertools
import re
from collections.abc import Callable, Iterable

from fastfeed.chat.account import Account, Reason
from fastfeed.chat.exports import reasons
from fastfeed.chat.exports.messages import ExportedMessage
from fastfeed.chat.exports.whatsapp import headers, names, pasted, placeholders
from fastfeed.chat.exports.whatsapp.dates import DAY
from fastfeed.chat.exports.whatsapp.headers import Entry
from fastfeed.chat.exports.whatsapp.phrases import LEFT_TO_RIGHT

LEVELS = r"(TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|CRITICAL|FATAL)\b"
LEVEL = re.compile(LEVELS)
LEVEL_FIRST = re.compile(rf"(\S+(?: - |[ .]))?\[?{LEVELS}")
IN_BRACKETS = re.compile(r"<[^<>\n]{4,60}>")
OFTEN = 3  # times that the same words in brackets come, before they may be a placeholder

Count = Callable[[Reason, int, int], None]  # takes the number of the first line, and how many to count


def is_export(start: str) -> bool:
    """Whether a text begins with a header, and soon has someone speak. Many logs have such headers too."""
    lines = start.lstrip().split("\n")
    if not headers.match(lines[0]):
        return False
    found = [header for header in map(headers.match, lines) if header]
    is_log = sum(map(_is_from_log, found)) > len(found) / 2
    return not is_log and any(names.NAME.match(header.string, header.end()) for header in found)


def _is_from_log(header: re.Match[str]) -> bool:
    """It has a level, or its source stands after the seconds, as in "10:00:00 main - "."""
    words = headers.hour_of(header["before"], "1", header["after"])  # an hour to which a period matters
    has_source = header["second"] and not header["bracket"] and not words.is_known
    return bool(has_source or LEVEL.search(header["after"]) or LEVEL_FIRST.match(header.string, header.end()))


def read(lines: Iterable[str], place: str, account: Account) -> list[ExportedMessage]:
    def count(reason: Reason, line: int, how_many: int) -> None:
        account.add(reason, f"line {line} of {place}", how_many)

    entries = headers.entries_of(lines)
    names.name_speakers(entries)
    entries = pasted.without_pasted(entries)
    count(reasons.BLANK, 1, entries[0].number - 1)

    chat_name = _chat_name(entries)
    messages = []
    for entry in entries:
        if entry.speaker is None:
            _count_notice(entry, count)
        else:
            text = _written(entry, entry.speaker, entry.speaker == chat_name or entry is entries[0], count)
            messages.append(ExportedMessage(entry.time, entry.speaker, text))

    spoken = [entry for entry in entries if entry.speaker is not None]
    _count_headers(spoken, count)
    _count_pasted(spoken, count)
    _count_repeated(spoken, messages, count)
    return messages


def _chat_name(entries: list[Entry]) -> str | None:
    """iOS gives a group's notices the group as their speaker. It comes first, and never writes anything else."""
    first = entries[0].speaker
    are_marked = (entry.lines[0].startswith(LEFT_TO_RIGHT, entry.start) for entry in entries if entry.speaker == first)
    return first if all(are_marked) else None


def _count_notice(entry: Entry, count: Count) -> None:
    count(reasons.NOTICE, entry.number, 1)
    for number, line in enumerate(entry.lines[1:], entry.number + 1):
        count(reasons.UNDER_NOTICE if line.strip() else reasons.BLANK, number, 1)


def _written(entry: Entry, speaker: str, is_from_chat: bool, count: Count) -> str:
    """What the speaker wrote. Each of the entry's lines is in it, or is counted."""
    end = len(entry.lines)
    while not entry.lines[end - 1].strip():
        end -= 1
        count(reasons.BLANK, entry.number + end, 1)
    text = "\n".join(entry.lines[:end])[entry.start :]
    is_from_ios = entry.is_from_ios
    if ">" in text and (unmarked := placeholders.without_edit_mark(text, is_from_ios)) not in (text, ""):
        count(reasons.EDITED, entry.number, 1)
        text = unmarked

    if is_from_ios:
        written = placeholders.on_ios(text, speaker, entry.lines[0].startswith(LEFT_TO_RIGHT), is_from_chat)
    else:
        written = placeholders.on_android(text)
    if written is None:
        if text.strip():
            return text
        written = placeholders.Written("", reasons.BLANK)

    kept = written.text if written.text.strip() else ""
    count(written.reason, entry.number, end - (kept.count("\n") + 1 if kept else 0))
    if written.remark:
        count(written.remark, entry.number, 1)
    return kept


def _count_headers(spoken: list[Entry], count: Count) -> None:
    for before, entry in itertools.pairwise(spoken):
        if entry.form != before.form:
            count(reasons.NEW_FORM, entry.number, 1)
        if entry.time < before.time - DAY:
            count(reasons.BACK_IN_TIME, entry.number, 1)
    for entry in spoken:
        if not entry.has_known_words:
            count(reasons.UNKNOWN_PERIOD, entry.number, 1)
        if ": " in str(entry.speaker):
            count(reasons.COLON_IN_NAME, entry.number, 1)


def _count_pasted(spoken: list[Entry], count: Count) -> None:
    speakers = {str(entry.speaker) for entry in spoken}
    for entry in spoken:
        if len(entry.lines) > 1 and (dated := pasted.dated_lines(entry)):
            count(reasons.MAYBE_PASTED if pasted.may_be_messages(dated, speakers) else reasons.PASTED, entry.number, 1)


def _count_repeated(spoken: list[Entry], messages: list[ExportedMessage], count: Count) -> None:
    """Android's placeholder in a language that is not known."""
    lines_by_text = collections.defaultdict(list)
    for entry, message in zip(spoken, messages, strict=True):
        if message.text.endswith(">") and (found := IN_BRACKETS.search(message.text[-62:])):
            lines_by_text[found[0]].append(entry.number)
    for numbers in lines_by_text.values():
        if len(numbers) >= OFTEN:
            count(reasons.REPEATED, numbers[0], len(numbers))
