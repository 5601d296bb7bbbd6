"""Tell the headers of messages from dated lines that someone typed or pasted inside one.

A stretch of entries is in question if its form differs from the message before it, or its time jumps back. It ends
where the chat resumes, in that form or at a later time. It is text, but for these cases:

| The stretch                          | is part of the chat if                                            |
| ------------------------------------ | ----------------------------------------------------------------- |
| is longer than a message can be      | always                                                            |
| goes on in time, in another form     | it has several messages, or a speaker who is known from elsewhere |
| is older, and lasts to the end       | it is long, or has a known speaker                                |
| is older, and then the chat resumes  | it opens as an export does, came late, or is long and all known   |
"""

import collections
import re

from fastfeed.chat.exports.whatsapp.dates import DAY
from fastfeed.chat.exports.whatsapp.headers import Entry
from fastfeed.chat.exports.whatsapp.phrases import LEFT_TO_RIGHT

LONGEST_MESSAGE = 65_536  # characters, which is WhatsApp's limit
LONG_PASTE = 20  # messages
SEVERAL = 3  # messages
OUT_OF_ORDER = 2 * 3600  # seconds; more than a change of the clocks
MINUTE = 60  # the precision of Android's headers
DATED = re.compile(r"(?=.{0,40}\d[:.]\d\d)\D{0,12}(?:\d{1,4}+\D{1,24}+){4}")  # a header, in a form known or not

Spoken = collections.Counter[str | None]  # entries, by their speaker


def without_pasted(entries: list[Entry]) -> list[Entry]:
    """The entries that are messages or notices. The lines of the others go to the message that holds them."""
    spoken = collections.Counter(entry.speaker for entry in entries)
    real = entries[:1]
    end = 0
    for at in range(1, len(entries)):
        last, entry = real[-1], entries[at]
        if at >= end and last.speaker is not None:
            if entry.form != last.form or entry.time < last.time - OUT_OF_ORDER:
                end = _end_of_paste(entries, at, last, spoken)
            elif entry.time > last.time + OUT_OF_ORDER:
                end = _end_of_agenda(entries, at, last, spoken)
        if at < end:
            last.lines += entry.lines
            spoken[entry.speaker] -= 1
        else:
            real.append(entry)
    return real


def _end_of_paste(entries: list[Entry], start: int, last: Entry, spoken: Spoken) -> int:
    """`start` itself, if nothing is pasted there."""
    end = start
    characters = 0
    while end < len(entries) and not _resumes(entries[end], entries[start], last):
        characters += sum(map(len, entries[end].lines))
        if characters > LONGEST_MESSAGE:
            return start
        end += 1
    resumed = entries[end] if end < len(entries) else None
    return start if _is_part_of_chat(entries[start:end], last, resumed, spoken) else end


def _resumes(entry: Entry, first: Entry, last: Entry) -> bool:
    """Whether it ends the stretch that begins with `first`."""
    if entry.form == last.form:
        return entry.time >= last.time - OUT_OF_ORDER
    return first.time <= last.time - MINUTE and entry.time >= last.time + MINUTE


def _is_part_of_chat(stretch: list[Entry], last: Entry, resumed: Entry | None, spoken: Spoken) -> bool:
    first = stretch[0]
    here = collections.Counter(entry.speaker for entry in stretch if entry.speaker is not None)
    known = [speaker for speaker, count in here.items() if spoken[speaker] > count]
    is_long = here.total() > LONG_PASTE
    if _goes_on_in_time(stretch, last, resumed):
        return bool(known) or here.total() >= SEVERAL
    if resumed is None:
        return bool(known) or is_long
    opens_an_export = first.speaker is None or first.lines[0].startswith(LEFT_TO_RIGHT, first.start)
    came_late = first.form == last.form and first.time >= last.time - DAY  # from a phone that was offline
    return bool(known) and (opens_an_export or came_late or (is_long and len(known) == len(here)))


def _goes_on_in_time(stretch: list[Entry], last: Entry, resumed: Entry | None) -> bool:
    """A paste does not, since it is older than the message that holds it."""
    if stretch[0].time <= last.time - MINUTE:
        return False
    return resumed is None or last.time + MINUTE <= stretch[-1].time < resumed.time + MINUTE


def _end_of_agenda(entries: list[Entry], start: int, last: Entry, spoken: Spoken) -> int:
    """Of lines such as "03/02/24, 10:00 - Dentist", in which no one known speaks, and after which time comes back."""
    for end in range(start, min(start + LONG_PASTE, len(entries))):
        entry = entries[end]
        is_known = entry.speaker is not None and spoken[entry.speaker] > 1
        comes_back = last.time <= entry.time < entries[start].time - OUT_OF_ORDER
        if comes_back and (is_known or entries[start].speaker is None):
            return end
        if is_known:
            break
    return start


def dated_lines(entry: Entry) -> list[str]:
    """Those under its header."""
    return [line for line in entry.lines[1:] if DATED.match(line)]


def may_be_messages(dated: list[str], speakers: set[str]) -> bool:
    return len(dated) > LONG_PASTE or any(f" {speaker}:" in line for line in dated for speaker in speakers)
