"""WhatsApp's exports, from Android and iOS. A line with no header goes on with the message before it.

25/12/24, 18:05 - A: ciao
[12/25/24, 6:05:09 PM] A: hi
"""

import datetime
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastfeed.source.chat.placeholders import LEFT_TO_RIGHT, without_placeholders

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


class Said(NamedTuple):
    """One message of an export. The text is empty where it was only a picture or the like."""

    seconds: float
    speaker: str
    text: str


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


def read(lines: Iterable[str]) -> list[Said]:
    shape = None
    dates: dict[str, tuple[int, int, int]] = {}
    stamps: list[tuple[str, int, bool]] = []  # the date, the second of that day, and whether it is marked as media
    bodies: list[list[str]] = []
    for line in lines:
        line = line.removesuffix("\n")
        header = HEADER.match(line)
        if header and _shape(header) == (shape := shape or _shape(header)):
            date = header["date"]
            if date not in dates:
                dates[date] = int(header["first"]), int(header["second"]), int(header["third"])
            stamps.append((date, _second_of_day(header), line.startswith(LEFT_TO_RIGHT)))
            bodies.append([line[header.end() :]])
        elif bodies:
            bodies[-1].append(line)

    days = _days(dates)
    is_ios = bool(shape and shape[0])
    messages = []
    for (date, second, is_media), body in zip(stamps, bodies, strict=True):
        if name := NAME.match(body[0]):  # Android's notices have none
            text = "\n".join(body)[name.end() :].rstrip("\n")
            messages.append(Said(days[date] * 86_400 + second, name[1], without_placeholders(text, is_ios, is_media)))
    return messages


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
