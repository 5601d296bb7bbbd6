"""Split a WhatsApp export into entries, at each header: a date and a time, in any locale's format and digits.

    25/12/24, 18:05 - A: ciao          (Android)
    [12/25/24, 6:05:09 PM] A: hi       (iOS)

The format is the phone's, so it may change where two exports were joined.
"""

# ruff: noqa: RUF001 (words in other scripts)

import datetime
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fastfeed.chat.exports.sessions import DIRECTION_MARKS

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
HEADER_FIELDS = ("bracket", "date", "before", "hour", "minute", "second", "after")

# The words beside the time on a 12-hour clock, as Unicode's CLDR has them, without their dots and spaces.
AM = (
    "am vorm morgens damanhã damadrugada delamañana delamadrugada dimattina matin dumatin dumat ’sochtends "
    "ap aamulla aamup fm påmorg påförm morg form ommorgenen omformiddagen rano przedpołudniem dop de reggel dimineața "
    "öö sabah öğledenönce утра дп ранку πμ πρωί ص صباحًا فجرًا قظ صبح بامداد בוקר לפנה״צ "
    "पूर्वाह्न पू सुबह सकाळ पहाट সকাল ভোর காலை முற்பகல் 上午 凌晨 清晨 早上 午前 朝 오전 새벽 아침 "
    "ก่อนเที่ยง ในตอนเช้า เช้า sa sáng pagi pg"
)
NOON = "mittags meiodia delmediodía midi ظهرًا ظهر צהריים दोपहर दुपार দুপুর 中午 昼 정오 เที่ยง trưa siang tengahhari"
PM = (
    "pm nachm datarde delatarde dipomeriggio après-midi del’après-midi ’smiddags ip iltap em påefterm etterm "
    "omeftermiddagen popołudniu odp du după-amiaza ös öğledensonra дня пп μμ μεσημ απόγ م بعدالظهر بظ عصر אחה״צ "
    "अपराह्न अ বিকাল பிற்பகல் 下午 午後 오후 หลังเที่ยง ในตอนบ่าย บ่าย ch chiều sore petang ptg"
)
EVENING = (
    "abends disera soir dusoir ’savonds illalla påkvällen kveld omaftenen wieczorem več este seara akşam akşamüstü "
    "вечера вечора مساءً فيالمساء ערב शाम संध्याकाळ সন্ধ্যা மாலை 傍晚 晚上 夕方 저녁 ในตอนเย็น เย็น ค่ำ tối"
)
NIGHT = (
    "nachts danoite delanoche dinotte nuit ’snachts yöllä pånatten natt omnatten wnocy éjjel noaptea gece ночи ночі "
    "βράδυ ليلاً ليلًا شب לילה रात रात्र রাত্রি இரவு 午夜 夜 夜中 밤 กลางคืน đêm malam"
)
# The hour in the middle of each period. Night spans midnight, so its 11 is 23:00 and its 2 is 02:00.
PERIOD_MIDDLES = {
    word: middle
    for words, middle in ((AM, 5.5), (NOON, 13.5), (PM, 17.5), (EVENING, 20.5), (NIGHT, 0.5))
    for word in words.split()
}
FILLERS = {"at", "um", "uhr", "à", "às", "h", "klo", "kl", "г", "р", "ч", "น", "เวลา"}  # "at", "o'clock" and "year"

DAY = 86_400  # seconds
DATE_ORDERS = ((2, 1, 0), (2, 0, 1), (0, 1, 2))  # the positions of year, month and day; the likeliest order is first
YEAR_FIRST = 2  # an index into DATE_ORDERS
SHORT_YEAR_FIRST = re.compile(r"\d\d\D.*\d")  # few phones write 24/12/25, though Korean's 24. 12. 25. is common
RARE_ORDER_COST = 1000  # days, for reading such a date with its year first
STEP_BACK_COST = 365  # days, for each date that is earlier than the one before it
BUDDHIST_ERA = 543  # Thai years are this far ahead


class Hour(NamedTuple):
    of_day: int
    has_period: bool  # whether a word such as "PM" stands beside it
    is_certain: bool  # false if the hour depends on a word that is not known


@dataclass(slots=True)
class Entry:
    """A line with a header, and the lines under it."""

    number: int  # its first line's number in the file
    lines: list[str]
    start: int  # where its text begins: after the header, and once `speaker` is set, after the name
    format: str  # is the same for all headers that one phone writes
    time: int  # seconds
    is_time_certain: bool
    speaker: str | None = None  # Android's notices have none

    @property
    def is_from_ios(self) -> bool:
        return self.format.startswith("[")

    @property
    def first_line(self) -> str:
        """The first line of its text."""
        return self.lines[0][self.start :]


def match_header(line: str) -> re.Match[str] | None:
    return DATE_FIRST.match(line) or TIME_FIRST.match(line)


def split_entries(lines: Iterable[str]) -> list[Entry]:
    """Skips any lines before the first header, which in an export are blank."""
    cached_hour = functools.cache(parse_hour)
    cached_format = functools.cache(_format_of)
    entries: list[Entry] = []
    dates = []
    for number, line in enumerate(lines, 1):
        line = line.removesuffix("\n")
        if header := match_header(line):
            bracket, date, before, written_hour, minute, second, after = header.group(*HEADER_FIELDS)
            hour = cached_hour(before, written_hour, after)
            if header_format := cached_format(bracket, date, "," in before, bool(second), hour.has_period):
                time = (hour.of_day * 60 + int(minute)) * 60 + int(second or 0)
                entries.append(Entry(number, [line], header.end(), header_format, time, hour.is_certain))
                dates.append((header_format, date))
                continue
            if not entries:
                raise ValueError(f"{date!r} on line {number} is no date in any order; export the chat again")
        if entries:
            entries[-1].lines.append(line)

    for entry, day in zip(entries, _day_numbers(dates), strict=True):
        entry.time += day * DAY
    return entries


def parse_hour(before: str, written: str, after: str) -> Hour:
    """Converts an hour to the 24-hour clock. `before` and `after` are the words beside the time."""
    words = unicodedata.normalize("NFC", f"{before} {after}".translate(WITHOUT_MARKS))
    words = words.lower().replace(".", " ").replace("'", "’")
    period = "".join(word for word in words.split() if word not in FILLERS)
    hour = int(written)
    if not period or hour > 12:
        return Hour(hour, bool(period), is_certain=True)
    if period not in PERIOD_MIDDLES:
        return Hour(hour, has_period=True, is_certain=False)
    hours_after_middle = (hour % 12 - PERIOD_MIDDLES[period]) % 24
    return Hour(hour % 12 + (12 if 6 < hours_after_middle < 18 else 0), has_period=True, is_certain=True)


def _format_of(bracket: str | None, date: str, has_comma: bool, has_seconds: bool, has_period: bool) -> str | None:
    """Returns a pattern such as "[N/N/YYYY, H:M:S", or None if the date is impossible in every order."""
    if not _possible_days(date):
        return None
    pattern = re.sub(
        r"\d+", lambda number: "YYYY" if len(number[0]) > 2 else "N", " ".join(date.translate(WITHOUT_MARKS).split())
    )
    return f"{bracket or ''}{pattern}{',' * has_comma} H:M{':S' * has_seconds}{' period' * has_period}"


def _possible_days(date: str) -> dict[int, int]:
    """Maps each order in which this is a valid date to the day's ordinal number."""
    numbers = [int(number) for number in re.findall(r"\d+", date)]
    days = {}
    for order, positions in enumerate(DATE_ORDERS):
        year, month, day = (numbers[position] for position in positions)
        if year < 100:
            year += 2000
        elif year > 2500:
            year -= BUDDHIST_ERA
        if 1 <= month <= 12 and 1 <= day <= 31:  # other calendars have months of other lengths
            days[order] = datetime.date(year, month, 1).toordinal() + day - 1
    return days


def _day_numbers(dates: list[tuple[str, str]]) -> list[int]:
    """Returns the day of each (format, date). Each format is decoded by itself, starting near the date before it."""
    runs = [(header_format, date, len(list(run))) for (header_format, date), run in itertools.groupby(dates)]
    runs_by_format: dict[str, list[int]] = {}
    for at, (header_format, _, _) in enumerate(runs):
        runs_by_format.setdefault(header_format, []).append(at)
    days: dict[int, int] = {}
    for indices in runs_by_format.values():
        likeliest = _likeliest_days([runs[at][1] for at in indices], near=days.get(indices[0] - 1))
        days.update(zip(indices, likeliest, strict=True))
    return [day for at, (_, _, length) in enumerate(runs) for day in [days[at]] * length]


@dataclass(frozen=True, order=True)
class _Path:
    """One way to read all the dates so far. The smallest path is the likeliest."""

    order_changes: int
    cost: int  # the days from each date to the next, plus the penalties
    order: int
    day: int
    previous: "_Path | None" = field(compare=False)

    def then(self, order: int, day: int) -> "_Path":
        cost = self.cost + abs(day - self.day) + STEP_BACK_COST * (day < self.day)
        return _Path(self.order_changes + (order != self.order), cost, order, day, self)


def _likeliest_days(dates: list[str], near: int | None) -> list[int]:
    """Runs the Viterbi algorithm for the orders that change least, and then make time run forward in small steps."""
    penalties = {YEAR_FIRST: RARE_ORDER_COST} if SHORT_YEAR_FIRST.fullmatch(dates[0]) else {}
    paths = [
        _Path(0, abs(day - (near or day)) + penalties.get(order, 0), order, day, None)
        for order, day in _possible_days(dates[0]).items()
    ]
    for date in dates[1:]:
        paths = [min(path.then(order, day) for path in paths) for order, day in _possible_days(date).items()]
    days = []
    best: _Path | None = min(paths)
    while best:
        days.append(best.day)
        best = best.previous
    return days[::-1]
