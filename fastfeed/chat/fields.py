"""Take the fields of a record, a turn, a part or a call by name, and count those that nothing takes."""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastfeed.chat import cells
from fastfeed.chat.account import Account, Reason
from fastfeed.source.text.passages import plain_name

NAMED = 20  # fields in a warning
CURES = {
    "record": "every answer is learnt, whatever such a field says. To read one, give it a role with `fields` or --field"
}


@dataclass
class _Tally:
    first: str  # the place
    holders: int = 0
    names: collections.Counter[Any] = field(default_factory=collections.Counter)


class Unread:
    """The fields that nothing took, gathered so that all of the records' make one line of the account."""

    def __init__(self) -> None:
        self._tallies: dict[str, _Tally] = {}

    def add(self, unit: str, names: Iterable[Any], place: str) -> None:
        tally = self._tallies.setdefault(unit, _Tally(place))
        tally.holders += 1
        tally.names.update(names)

    def enter_in(self, account: Account) -> None:
        for unit, tally in self._tallies.items():
            ranked = tally.names.most_common()
            listed = ", ".join(f"{name!r} ({count:,} {unit}s)" for name, count in ranked[:NAMED])
            more = f" and {len(ranked) - NAMED:,} more" if len(ranked) > NAMED else ""
            reason = Reason(unit, f"have fields that are not read: {listed}{more}", CURES.get(unit, ""))
            account.add(reason, tally.first, tally.holders)
            for name, count in ranked[NAMED:]:
                account.add(Reason(unit, f"have the unread field {name!r}", is_expected=True), "see above", count)


@dataclass(frozen=True)
class Origin:
    """The record that is being read."""

    place: str
    account: Account
    unread: Unread
    is_arrow: bool = False  # where each object has the fields of all the others, as nulls

    def count(self, reason: Reason) -> None:
        self.account.add(reason, self.place)

    def value(self, value: Any, what: str) -> Any:
        """A list or an object to pass on to the template. The nulls of one that is given as text are its own."""
        what = f"{self.place}'s {what}"
        return cells.copied(cells.parsed(value, what), what, self.is_arrow and not isinstance(value, str))


class Fields:
    """The fields of one object that hold something. Their case does not count."""

    def __init__(self, given: Mapping[Any, Any], unit: str, origin: Origin) -> None:
        self.left = {key: value for key, value in given.items() if not cells.is_missing(value)}
        self._unit = unit
        self._origin = origin
        self._keys: dict[str, list[Any]] = {}  # by plain name, with the one that is spelt so first
        for key in self.left:
            spellings = self._keys.setdefault(name := plain_name(key), [])
            spellings.insert(0 if key == name else len(spellings), key)

    def keys(self, *names: str) -> list[Any]:
        """Those that are left of these plain names, as the object spells them."""
        return [key for name in names for key in self._keys.get(name, ()) if key in self.left]

    def take(self, *names: str) -> Any:
        """The first of these alternatives that is there. The others are counted."""
        if not (keys := self.keys(*names)):
            return None
        for other in keys[1:]:
            del self.left[other]
            text = f"have {other!r} beside {keys[0]!r}, and only {keys[0]!r} is read"
            self._origin.count(Reason(self._unit, text, "remove one, or join them"))
        return self.left.pop(keys[0])

    def count_the_rest(self) -> None:
        if self.left:
            self._origin.unread.add(self._unit, self.left.keys(), self._origin.place)
