"""Count what a reading of chats leaves out or changes, by reason."""

from dataclasses import dataclass
from typing import NamedTuple

from fastfeed.notices import notice

WARNED = 20  # reasons; `fastfeed show` prints them all


class Reason(NamedTuple):
    unit: str  # what is counted, such as "conversation"
    text: str  # what follows the count, such as "have no answer to learn, and are left out"
    cure: str = ""
    is_expected: bool = False  # as a photo's placeholder is, so that it needs no warning


@dataclass
class _Entry:
    first: str  # the place
    count: int = 0


class Account:
    def __init__(self) -> None:
        self._entries: dict[Reason, _Entry] = {}

    def add(self, reason: Reason, place: str, count: int = 1) -> None:
        if count:
            self._entries.setdefault(reason, _Entry(place)).count += count

    def count(self, reason: Reason) -> int:
        return self._entries[reason].count if reason in self._entries else 0

    def lines(self) -> list[str]:
        return [self._line(reason) for reason in self._entries]

    def warn(self) -> None:
        unexpected = [reason for reason in self._entries if not reason.is_expected]
        for reason in unexpected[:WARNED]:
            notice(self._line(reason))
        if len(unexpected) > WARNED:
            notice(f"the chats are changed for {len(unexpected) - WARNED:,} more reasons; see `fastfeed show`")

    def _line(self, reason: Reason) -> str:
        entry = self._entries[reason]
        where = entry.first if entry.count == 1 else f"the first is {entry.first}"
        return f"{entry.count:,} {reason.unit}(s) {reason.text} ({where}){'; ' if reason.cure else ''}{reason.cure}"
