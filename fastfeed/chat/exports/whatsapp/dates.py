"""Tell day from month and year. The order is the phone's, so it may change where two exports are joined."""

import datetime
import itertools
import re
from dataclasses import dataclass, field

DAY = 86_400  # seconds
ORDERS = ((2, 1, 0), (2, 0, 1), (0, 1, 2))  # where the year, the month and the day stand; the likeliest is first
YEAR_FIRST = 2
SHORT_YEAR_FIRST = re.compile(r"\d\d\D.*\d")  # as 24/12/25, which few phones write; Korean's 24. 12. 25. is common
RARE_ORDER = 1000  # days that such a reading must save
STEP_BACK = 365  # days that a reading must save for each time that it goes back
BUDDHIST_ERA = 543  # years that Thai dates are ahead


@dataclass(frozen=True, order=True)
class _Reading:
    """Of all the dates so far. The least one is the best."""

    changes_of_order: int
    cost: int  # the days from each date to the next, and penalties
    order: int
    day: int
    before: "_Reading | None" = field(compare=False)


def readings(date: str) -> dict[int, int]:
    """The day's number, for each order in which this is a date."""
    numbers = [int(number) for number in re.findall(r"\d+", date)]
    days = {}
    for order, places in enumerate(ORDERS):
        year, month, day = (numbers[place] for place in places)
        if 1 <= month <= 12 and 1 <= day <= 31:  # other calendars have other lengths of month
            days[order] = datetime.date(_full_year(year), month, 1).toordinal() + day - 1
    return days


def _full_year(year: int) -> int:
    if year < 100:
        return 2000 + year
    return year - BUDDHIST_ERA if year > 2500 else year


def days_of(dated: list[tuple[str, str]]) -> list[int]:
    """The day's number for each header's form and date. Each form is read by itself, near to the date before it."""
    runs = [(form, date, sum(1 for _ in run)) for (form, date), run in itertools.groupby(dated)]
    runs_by_form: dict[str, list[int]] = {}
    for at, (form, _, _) in enumerate(runs):
        runs_by_form.setdefault(form, []).append(at)
    days: dict[int, int] = {}
    for places in runs_by_form.values():
        best = _best_days([runs[at][1] for at in places], near=days.get(places[0] - 1))
        days.update(zip(places, best, strict=True))
    return [day for at, (_, _, length) in enumerate(runs) for day in [days[at]] * length]


def _best_days(dates: list[str], near: int | None) -> list[int]:
    """Viterbi's search for the orders that change least, and in which time runs forward, by the fewest days."""
    penalties = {YEAR_FIRST: RARE_ORDER} if SHORT_YEAR_FIRST.fullmatch(dates[0]) else {}
    ends = [
        _Reading(0, abs(day - (near or day)) + penalties.get(order, 0), order, day, None)
        for order, day in readings(dates[0]).items()
    ]
    for date in dates[1:]:
        ends = [min(_extended(end, order, day) for end in ends) for order, day in readings(date).items()]
    days = []
    reading: _Reading | None = min(ends)
    while reading:
        days.append(reading.day)
        reading = reading.before
    return days[::-1]


def _extended(before: _Reading, order: int, day: int) -> _Reading:
    return _Reading(
        before.changes_of_order + (order != before.order),
        before.cost + abs(day - before.day) + STEP_BACK * (day < before.day),
        order,
        day,
        before,
    )
