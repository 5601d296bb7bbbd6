"""Split an export's lines into entries, at each header: a date and a time, in any locale's form and digits."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fastfeed.chat.exports.messages import DIRECTION_MARKS
from fastfeed.chat.exports.whatsapp import dates, day_periods

INVISIBLE = f"{DIRECTION_MARKS}\u061c\u200b\u2060\ufeff"
WITHOUT_MARKS = str.maketrans(",،", "  ", INVISIBLE)

_MARKS = f"[{INVISIBLE}]*+"
_WORD = r"[^\d\[\]():;=/|<>_\"]"  # one character of the words beside a time
_DATE = rf"\d{{1,4}}+{_MARKS}[./年년-]\s?{_MARKS}\d\d?+{_MARKS}[./月월-]\s?{_MARKS}\d{{1,4}}+[.日일]?+"
_TIME = rf"(?P<hour>\d\d?+){_MARKS}(?:[:.]|\sh\s){_MARKS}(?P<minute>\d\d)"
_SECOND = rf"(?:{_MARKS}[:.]{_MARKS}(?P<second>\d\d))?+"
_OPEN = rf"{_MARKS}(?P<bracket>\[)?+{_MARKS}"
_CLOSE = rf"(?(bracket){_MARKS}\]:?|\s{_MARKS}[-\u2013]){_MARKS}\s"
DATE_FIRST = re.compile(
    rf"{_OPEN}(?P<date>{_DATE})(?P<before>{_WORD}{{1,24}}+){_TIME}{_SECOND}(?P<after>{_WORD}{{0,24}}?){_CLOSE}"
)
TIME_FIRST = re.compile(
    rf"{_OPEN}(?P<before>{_WORD}{{0,8}}+){_TIME}{_SECOND}(?P<after>{_WORD}{{1,24}}+)(?P<date>{_DATE}){_CLOSE}"
)
PARTS = ("bracket", "date", "before", "hour", "minute", "second", "after")


class Hour(NamedTuple):
    of_day: int
    has_period: bool  # such as "PM"
    is_known: bool  # whether that is


@dataclass(slots=True)
class Entry:
    """A header and the lines under it."""

    number: int  # of its first line
    lines: list[str]
    start: int  # where the header ends, and later where the name does
    date: str
    has_known_words: bool
    form: str  # the same for all headers that one phone writes
    time: int  # seconds
    speaker: str | None = None  # Android's notices have none

    @property
    def is_from_ios(self) -> bool:
        return self.form.startswith("[")


def match(line: str) -> re.Match[str] | None:
    return DATE_FIRST.match(line) or TIME_FIRST.match(line)


def entries_of(lines: Iterable[str]) -> list[Entry]:
    """With their times. The lines before the first are blank."""
    hours = functools.cache(hour_of)
    forms = functools.cache(_form)
    entries: list[Entry] = []
    for number, line in enumerate(lines, 1):
        line = line.removesuffix("\n")
        if header := match(line):
            bracket, date, before, written_hour, minute, second, after = header.group(*PARTS)
            hour = hours(before, written_hour, after)
            if form := forms(bracket, date, "," in before, bool(second), hour.has_period):
                time = (hour.of_day * 60 + int(minute)) * 60 + int(second or 0)
                entries.append(Entry(number, [line], header.end(), date, hour.is_known, form, time))
                continue
            if not entries:
                raise ValueError(f"{date!r} on line {number} is no date in any order; export the chat again")
        if entries:
            entries[-1].lines.append(line)

    days = dates.days_of([(entry.form, entry.date) for entry in entries])
    for entry, day in zip(entries, days, strict=True):
        entry.time += day * dates.DAY
    return entries


def hour_of(before: str, hour: str, after: str) -> Hour:
    """`before` and `after` are the words beside the time."""
    period = day_periods.period_in(f"{before} {after}".translate(WITHOUT_MARKS))
    of_day = day_periods.hour_of_day(int(hour), period)
    return Hour(int(hour) if of_day is None else of_day, bool(period), of_day is not None)


def _form(bracket: str | None, date: str, has_comma: bool, has_seconds: bool, has_period: bool) -> str | None:
    """As "[N/N/YYYY, H:M:S". None if there is no such date."""
    if not dates.readings(date):
        return None
    date_form = re.sub(r"\d+", lambda number: "YYYY" if len(number[0]) > 2 else "N", date.translate(WITHOUT_MARKS))
    return f"{bracket or ''}{date_form}{',' * has_comma} H:M{':S' * has_seconds}{' period' * has_period}"
