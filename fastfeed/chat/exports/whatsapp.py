"""Read the messages of a WhatsApp export. Each line is either used or counted as left out.

The file has no escaping. So a name may hold a colon, and a message may hold pasted lines that look like headers.
Both are resolved from the whole chat.
"""

# ruff: noqa: RUF001 (quotation marks of other languages)

import collections
import itertools
import re
from collections.abc import Callable, Iterable

from fastfeed.chat.conversation import Account, Reason
from fastfeed.chat.exports import whatsapp_placeholders as placeholders
from fastfeed.chat.exports.sessions import ExportedMessage, left_out
from fastfeed.chat.exports.whatsapp_headers import DAY, Entry, match_header, parse_hour, split_entries
from fastfeed.chat.exports.whatsapp_placeholders import IOS_MARK, NOTICE

BLANK = left_out("line", "are blank")
UNDER_NOTICE = Reason(
    "line",
    "follow a dated line that names no speaker, and are left out",
    "if that line is part of a message, put a word before its date",
)
EDITED = Reason("message", "lose the mark that says they were edited", is_expected=True)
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
NEW_FORMAT = Reason("message", "change the date format, as after a change of phone", is_expected=True)
BACK_IN_TIME = Reason(
    "message",
    "are over a day older than the one before, and are read as the start of another export",
    "if it is pasted text, put a word before each date",
)
UNKNOWN_PERIOD = Reason(
    "message",
    "have unknown words beside their time, so conversations may be split in the wrong places",
    "set the phone to a 24-hour clock, and export the chat again",
)

LOG_LEVEL = re.compile(r"(TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|CRITICAL|FATAL)\b")
LEADING_LOG_LEVEL = re.compile(rf"(\S+(?: - |[ .]))?\[?{LOG_LEVEL.pattern}")
IN_ANGLE_BRACKETS = re.compile(r"<[^<>\n]{4,60}>")
MIN_REPEATS = 3  # words in angle brackets that occur this often may be a placeholder

FORWARDED = re.compile(r"\u200e?\[Forwarded\]\s")

NAME = re.compile(r"(.+?):(?:[ \xa0\u202f]|$)")
REST_OF_NAME = re.compile(r"([^<:\u200e]{1,40}): (?!https://maps\.)")
# Each pair matches a quotation that a name leaves open, and what closes it. An apostrophe inside a word does not.
QUOTATIONS = (
    (re.compile(r'\s["“”„«][^"“”»]*$'), re.compile('["“”»]')),
    (re.compile("「[^」]*$"), re.compile("」")),
    (re.compile(r"\s['‘][^'’]*$"), re.compile(r"['’](?!\w)")),
)
NAME_SAMPLE = 50  # a speaker's first entries are searched for a second colon, which spares most chats a full pass
MAX_NAME_LENGTH = 200

MAX_MESSAGE_LENGTH = 65_536  # WhatsApp's own limit, in characters
LONG_PASTE = 20  # messages
MIN_MESSAGES_IN_NEW_FORMAT = 3  # fewer than these, all from strangers, are a paste
CLOCK_TOLERANCE = 2 * 3600  # seconds; a change of the clocks is smaller
MINUTE = 60  # Android's headers have no seconds
LOOKS_DATED = re.compile(r"(?=.{0,40}\d[:.]\d\d)\D{0,12}(?:\d{1,4}+\D{1,24}+){4}")  # a header in any format

Count = Callable[[Reason, int, int], None]  # takes the number of the first line, and the amount to add
EntryCounts = collections.Counter[str | None]  # how many entries each speaker has


def is_export(start: str) -> bool:
    """Returns whether the text begins with a header, soon names a speaker, and is not a log with similar headers."""
    lines = start.lstrip().split("\n")
    if not match_header(lines[0]):
        return False
    headers = [header for header in map(match_header, lines) if header]
    is_log = sum(map(_is_log_line, headers)) > len(headers) / 2
    return not is_log and any(NAME.match(header.string, header.end()) for header in headers)


def _is_log_line(header: re.Match[str]) -> bool:
    """A log names a level, or puts its source after the seconds, as in "10:00:00 main - "."""
    has_unknown_word = not parse_hour(header["before"], "1", header["after"]).is_certain
    has_source = header["second"] and not header["bracket"] and has_unknown_word
    return bool(has_source or LOG_LEVEL.search(header["after"]) or LEADING_LOG_LEVEL.match(header.string, header.end()))


def read(lines: Iterable[str], place: str, account: Account) -> list[ExportedMessage]:
    def count(reason: Reason, line: int, amount: int) -> None:
        account.add(reason, f"line {line} of {place}", amount)

    entries = split_entries(lines)
    _name_speakers(entries)
    entries = _merge_pastes(entries)
    count(BLANK, 1, entries[0].number - 1)

    group = _ios_group_name(entries)
    messages = []
    for entry in entries:
        if entry.speaker is None:
            count(NOTICE, entry.number, 1)
            for number, line in enumerate(entry.lines[1:], entry.number + 1):
                count(UNDER_NOTICE if line.strip() else BLANK, number, 1)
        else:
            text = _typed_text(entry, entry.speaker, entry.speaker == group or entry is entries[0], count)
            messages.append(
                ExportedMessage(entry.time, entry.speaker, text, None, "" if FORWARDED.match(text) else None)
            )
            if entry.lines[0][entry.start - 1] not in " :":
                account.traits.add("no-break spaces")
    _count_doubts([entry for entry in entries if entry.speaker is not None], messages, count)
    return messages


def _ios_group_name(entries: list[Entry]) -> str | None:
    """iOS names the group as the speaker of its notices. That speaker comes first, and writes nothing else."""
    first = entries[0].speaker
    return first if all(entry.first_line.startswith(IOS_MARK) for entry in entries if entry.speaker == first) else None


def _typed_text(entry: Entry, speaker: str, is_from_group: bool, count: Count) -> str:
    """Returns what the speaker wrote, and counts the entry's other lines."""
    end = len(entry.lines)
    while not entry.lines[end - 1].strip():
        end -= 1
        count(BLANK, entry.number + end, 1)
    text = "\n".join(entry.lines[:end])[entry.start :]
    if ">" in text and (unmarked := placeholders.strip_edit_mark(text, entry.is_from_ios)) not in (text, ""):
        count(EDITED, entry.number, 1)
        text = unmarked

    if entry.is_from_ios:
        stripped = placeholders.strip_ios(text, speaker, entry.lines[0].startswith(IOS_MARK), is_from_group)
    else:
        stripped = placeholders.strip_android(text)
    if stripped is None and text.strip():
        return text

    caption, reason, caption_reason = stripped or placeholders.Stripped("", BLANK)
    caption = caption if caption.strip() else ""
    count(reason, entry.number, end - (caption.count("\n") + 1 if caption else 0))
    if caption_reason:
        count(caption_reason, entry.number, 1)
    return caption


def _count_doubts(entries: list[Entry], messages: list[ExportedMessage], count: Count) -> None:
    """Counts the messages that are used, but were read in a way that the user may want to check."""
    speakers = {message.speaker for message in messages}
    bracketed = collections.defaultdict(list)
    for previous, entry, message in zip(itertools.chain(entries[:1], entries), entries, messages, strict=False):
        if entry.format != previous.format:
            count(NEW_FORMAT, entry.number, 1)
        if entry.time < previous.time - DAY:
            count(BACK_IN_TIME, entry.number, 1)
        if not entry.is_time_certain:
            count(UNKNOWN_PERIOD, entry.number, 1)
        if ": " in message.speaker:
            count(COLON_IN_NAME, entry.number, 1)
        if len(entry.lines) > 1 and (dated := [line for line in entry.lines[1:] if LOOKS_DATED.match(line)]):
            is_doubtful = len(dated) > LONG_PASTE or any(f" {name}:" in line for line in dated for name in speakers)
            count(MAYBE_PASTED if is_doubtful else PASTED, entry.number, 1)
        if message.text.endswith(">") and (found := IN_ANGLE_BRACKETS.search(message.text[-62:])):
            bracketed[found[0]].append(entry.number)
    for numbers in bracketed.values():
        if len(numbers) >= MIN_REPEATS:  # it may be Android's placeholder, in a language that is not known
            count(REPEATED, numbers[0], len(numbers))


def _name_speakers(entries: list[Entry]) -> None:
    """Sets each entry's `speaker`, and moves its `start` past the name. A notice that holds a colon gets none."""
    by_name = collections.defaultdict(list)
    for entry in entries:
        if name := NAME.match(entry.lines[0], entry.start):
            entry.speaker, entry.start = name[1], name.end()
            by_name[entry.speaker].append(entry)

    name_endings = {speaker: endings for speaker, own in by_name.items() if (endings := _name_endings(own))}
    for speaker, own in by_name.items():
        if speaker in name_endings:
            for entry in own:
                if ending := NAME.match(entry.lines[0], entry.start):
                    entry.speaker, entry.start = f"{speaker}: {ending[1]}", ending.end()
                else:  # a notice, such as "Work: Joe left"
                    entry.speaker = None
        elif _quotes_a_colon(speaker, own) or _mentions_a_name(speaker, own, name_endings):
            for entry in own:
                entry.speaker = None


def _name_endings(entries: list[Entry]) -> tuple[str, ...]:
    """Returns ("Joe",) for the entries of "Work", if "Work: Joe: " repeats and all of them begin with "Work: Joe"."""
    if not any(": " in entry.first_line for entry in entries[:NAME_SAMPLE]):
        return ()
    counts = collections.Counter(found[1] for entry in entries if (found := REST_OF_NAME.match(entry.first_line)))
    endings = tuple(ending for ending, count in counts.items() if count > 1)
    return endings if all(entry.first_line.startswith(endings) for entry in entries) else ()


def _quotes_a_colon(speaker: str, entries: list[Entry]) -> bool:
    """Recognizes a notice such as `A changed the subject to "Re: dinner"`."""
    return any(
        opening.search(speaker[-MAX_NAME_LENGTH:]) and all(closing.search(entry.first_line) for entry in entries)
        for opening, closing in QUOTATIONS
    )


def _mentions_a_name(speaker: str, entries: list[Entry], name_endings: dict[str, tuple[str, ...]]) -> bool:
    """Recognizes a notice such as "A added Work: Joe"."""
    words = speaker[-MAX_NAME_LENGTH:].split(" ")
    endings = tuple(ending for at in range(1, len(words)) for ending in name_endings.get(" ".join(words[at:]), ()))
    return all(entry.first_line.startswith(endings) for entry in entries)


def _merge_pastes(entries: list[Entry]) -> list[Entry]:
    """Returns the real messages and notices. An entry that was typed or pasted inside a message is joined to it."""
    counts = collections.Counter(entry.speaker for entry in entries)
    real = entries[:1]
    end = 0  # the entries before this index belong to the current paste
    for at in range(1, len(entries)):
        last, entry = real[-1], entries[at]
        if at >= end and last.speaker is not None:
            if entry.format != last.format or entry.time < last.time - CLOCK_TOLERANCE:
                end = _end_of_paste(entries, at, last, counts)
            elif entry.time > last.time + CLOCK_TOLERANCE:
                end = _end_of_agenda(entries, at, last, counts)
        if at < end:
            last.lines += entry.lines
            counts[entry.speaker] -= 1
        else:
            real.append(entry)
    return real


def _end_of_paste(entries: list[Entry], start: int, last: Entry, counts: EntryCounts) -> int:
    """Examines the stretch of entries from a change of format, or a jump back in time, to where the chat resumes.

    `last` is the message before it. Returns the stretch's end if it is a paste, and `start` if it is part of the chat.
    """
    end = start
    characters = 0
    while end < len(entries) and not _resumes_chat(entries[end], entries[start], last):
        characters += sum(map(len, entries[end].lines))
        if characters > MAX_MESSAGE_LENGTH:
            return start
        end += 1
    resumed = entries[end] if end < len(entries) else None
    return start if _is_part_of_chat(entries[start:end], last, resumed, counts) else end


def _resumes_chat(entry: Entry, first_of_stretch: Entry, last: Entry) -> bool:
    if entry.format == last.format:
        return entry.time >= last.time - CLOCK_TOLERANCE
    return first_of_stretch.time <= last.time - MINUTE and entry.time >= last.time + MINUTE


def _is_part_of_chat(stretch: list[Entry], last: Entry, resumed: Entry | None, counts: EntryCounts) -> bool:
    first = stretch[0]
    here = collections.Counter(entry.speaker for entry in stretch if entry.speaker is not None)
    known = [speaker for speaker, count in here.items() if counts[speaker] > count]  # they also speak elsewhere
    is_long = here.total() > LONG_PASTE
    fits_the_gap = resumed is None or last.time + MINUTE <= stretch[-1].time < resumed.time + MINUTE
    if first.time > last.time - MINUTE and fits_the_gap:  # a paste would be older than the message that holds it
        return bool(known) or here.total() >= MIN_MESSAGES_IN_NEW_FORMAT
    if resumed is None:  # an older export may have been appended
        return bool(known) or is_long
    opens_an_export = first.speaker is None or first.first_line.startswith(IOS_MARK)
    came_late = first.format == last.format and first.time >= last.time - DAY  # the sender's phone was offline
    return bool(known) and (opens_an_export or came_late or (is_long and len(known) == len(here)))


def _end_of_agenda(entries: list[Entry], start: int, last: Entry, counts: EntryCounts) -> int:
    """Returns the end of typed lines such as "03/02/24, 10:00 - Dentist", or `start` if there are none.

    Such lines lie in the future and name no known speaker. After them, the time comes back.
    """
    for end in range(start, min(start + LONG_PASTE, len(entries))):
        entry = entries[end]
        is_known = entry.speaker is not None and counts[entry.speaker] > 1
        comes_back = last.time <= entry.time < entries[start].time - CLOCK_TOLERANCE
        if comes_back and (is_known or entries[start].speaker is None):
            return end
        if is_known:
            break
    return start
