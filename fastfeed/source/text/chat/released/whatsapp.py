"""WhatsApp's exports, as release 67afed9 read them."""

import datetime
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastfeed.source.text.chat.exports.messages import ExportedMessage
from fastfeed.source.text.chat.released.placeholders import LEFT_TO_RIGHT, without_placeholders

HEADER = re.compile(
    r"[\u200e\u200f\ufeff]*(?P<bracket>\[)?"
    r"(?P<date>(?P<first>\d{1,4})(?P<mark>[./年-]) ?(?P<second>\d{1,2})[./月-] ?(?P<third>\d{1,4})[.日]?)"
    r"(?P<comma>[,،]?)\s(?P<words>(?:[^\W\d]{1,6}\.?\s?){0,2})"
    r"(?P<hour>\d{1,2})(?P<colon>[:.])(?P<minute>\d\d)(?:[:.](?P<seconds>\d\d))?"
    r"(?:\s?(?P<half>[^\W\d]{1,6}\.?(?:\s?[^\W\d]\.?)?))?"
    r"(?(bracket)\]:? | [-\u2013] )"
)
AFTERNOON = re.compile(r"^p|^nachm|^e\.?m|^ip|下午|中午|傍晚|晚上|午後|오후|^م", re.IGNORECASE)
MORNING = re.compile(r"^a\.?\s?m|^vorm|^f\.?m|^ap|上午|凌晨|清晨|早上|午前|오전|^ص", re.IGNORECASE)
NAME = re.compile(r'([^:\n"“”„«»]{1,80}):(?: |$)')  # a notice that holds a colon has it inside quotation marks
LOG_LEVEL = re.compile(r"(\S+[ .])?(TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|CRITICAL|FATAL)\b")
LOOKED_AT = 50  # lines
LONGEST_PASTE = 20  # messages
HOURS_OUT_OF_ORDER = 2  # more than a change of the clocks
DAY = 86_400


class _Entry(NamedTuple):
    date: str
    second: int  # of that day
    body: int  # where the header ends
    lines: list[str]


def is_export(start: str) -> bool:
    """Whether a text begins with a header, and soon has someone speak. Many logs have such headers too."""
    lines = start.lstrip().split("\n", LOOKED_AT)[:LOOKED_AT]
    rests = [line[header.end() :] for line in lines if (header := HEADER.match(line))]
    is_log = sum(bool(LOG_LEVEL.match(rest)) for rest in rests) > len(rests) / 2
    return bool(HEADER.match(lines[0])) and any(map(NAME.match, rests)) and not is_log


def _shape(header: re.Match[str]) -> tuple[Any, ...]:
    """One export has one shape of header. Any other is from a chat that someone pasted."""
    bracket, first, mark, third, comma, colon, seconds, half = header.group(
        "bracket", "first", "mark", "third", "comma", "colon", "seconds", "half"
    )
    return bracket, len(first) > 2, mark, len(third) > 2, comma, colon, seconds is None, half is None


def read(lines: Iterable[str]) -> list[ExportedMessage]:
    shape = None
    dates: dict[str, tuple[int, int, int]] = {}
    entries: list[_Entry] = []
    for line in lines:
        line = line.removesuffix("\n")
        header = HEADER.match(line)
        if header and _shape(header) == (shape := shape or _shape(header)):
            date = header["date"]
            if date not in dates:
                dates[date] = int(header["first"]), int(header["second"]), int(header["third"])
            entries.append(_Entry(date, _second_of_day(header), header.end(), [line]))
        elif entries:
            entries[-1].lines.append(line)

    is_ios = bool(shape and shape[0])
    messages = []
    for seconds, entry in _without_pasted(entries, _days(dates)):
        if name := NAME.match(entry.lines[0], entry.body):  # Android's notices have none
            text = "\n".join(entry.lines)[name.end() :].rstrip("\n")
            is_media = entry.lines[0].startswith(LEFT_TO_RIGHT)
            messages.append(ExportedMessage(seconds, name[1], without_placeholders(text, is_ios, is_media)))
    return messages


def _without_pasted(entries: list[_Entry], days: dict[str, int]) -> list[tuple[int, _Entry]]:
    """With their times. Where time jumps away and straight back, the line was typed or pasted inside a message."""
    times = [days[entry.date] * DAY + entry.second for entry in entries]
    real = [(times[0], entries[0])]
    for at in range(1, len(entries)):
        before = real[-1][0]
        time = times[at]
        is_old = time < before - DAY and any(later >= before for later in times[at + 1 : at + LONGEST_PASTE])
        is_early = at + 1 < len(times) and before <= times[at + 1] < time - HOURS_OUT_OF_ORDER * 3600
        is_note = is_early and not NAME.match(entries[at].lines[0], entries[at].body)
        if (is_old or is_note) and NAME.match(real[-1][1].lines[0], real[-1][1].body):
            real[-1][1].lines.extend(entries[at].lines)
        else:
            real.append((time, entries[at]))
    return real


def _second_of_day(header: re.Match[str]) -> int:
    hour = int(header["hour"])
    if half := header["half"] or header["words"]:
        if AFTERNOON.search(half):
            hour = hour % 12 + 12
        elif MORNING.search(half):
            hour = hour % 12
    return (hour * 60 + int(header["minute"])) * 60 + int(header["seconds"] or 0)


def _days(dates: dict[str, tuple[int, int, int]]) -> dict[str, int]:
    """Day first, month first or year first: the reading in which all are dates, and time runs forward the least far."""
    readings = []
    for year, month, day in ((2, 1, 0), (2, 0, 1), (0, 1, 2)):
        try:
            days = [
                datetime.date(2000 + date[year] % 2000, date[month], date[day]).toordinal() for date in dates.values()
            ]
        except ValueError:
            continue
        backward = sum(later < earlier for earlier, later in itertools.pairwise(days))
        readings.append((backward, max(days) - min(days), days))
    if not readings:
        raise ValueError("its dates fit no one order of day, month and year; export each chat again, to its own file")
    return dict(zip(dates, min(readings)[2], strict=True))
