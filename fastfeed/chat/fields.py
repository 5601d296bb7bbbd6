"""Read the values of a record as JSON, CSV, Arrow and pandas give them, and count the fields that nothing reads."""

import ast
import collections
import json
import reprlib
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastfeed.chat.conversation import Account, Reason
from fastfeed.source.text.json_records import DEEPEST, too_deep
from fastfeed.source.text.values import NAMED, Written, as_written, filled, is_list, plain_name, tally

GIVE_A_ROLE = "every answer is learnt, whatever such a field says. To read one, give it a role with `fields` or --field"

_short = reprlib.Repr()
_short.maxlevel, _short.maxstring = 3, 40


def shown(value: Any) -> str:
    """Abbreviate a value for an error message."""
    return f"{_short.repr(value):.80}"


def as_list(value: Any) -> list[Any]:
    return list(value) if is_list(value) else [value]


def parsed(value: Any, what: str) -> Any:
    """Parse a string as JSON, or as the Python literal that pandas writes into a CSV file. Other values pass."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value, parse_float=as_written)
    except RecursionError:
        raise too_deep(what) from None
    except ValueError as error:
        fault = error
    try:
        with warnings.catch_warnings(action="ignore"):  # a stray backslash raises a SyntaxWarning
            literal = ast.literal_eval(value.strip()) if value.lstrip().startswith(("[", "{")) else None
        json.dumps(literal)  # refuses sets, bytes and `...`
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        literal = None
    if literal is None:
        raise ValueError(f"{what} should be JSON, and is {shown(value)} ({fault}); mend or remove it")
    return literal


def plain_copy(value: Any, what: str, drops_nulls: bool, depth: int = 0) -> Any:
    """Copy a value into plain dicts and lists, shallow enough for a template to walk."""
    if depth > DEEPEST:
        raise too_deep(what)
    if isinstance(value, Mapping):
        kept = ((name, each) for name, each in value.items() if not (drops_nulls and each is None))
        return {name: plain_copy(each, what, drops_nulls, depth + 1) for name, each in kept}
    if is_list(value):
        return [plain_copy(each, what, drops_nulls, depth + 1) for each in value]
    if isinstance(value, Written):  # a template prints it in its own way
        return float(value)
    return value.item() if isinstance(value, np.generic) else value


class Unread:
    """Gathers the fields that nothing reads, so that those of all records make one line of the account."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = collections.defaultdict(list)  # by unit, such as "record" or "part"
        self._names: dict[str, collections.Counter[Any]] = collections.defaultdict(collections.Counter)

    def add(self, unit: str, names: Iterable[Any], place: str) -> None:
        self._places[unit].append(place)
        self._names[unit].update(names)

    def enter_in(self, account: Account) -> None:
        for unit, places in self._places.items():
            names = self._names[unit]
            cure = GIVE_A_ROLE if unit == "record" else ""
            reason = Reason(unit, f"have fields that are not read: {tally(names, unit)}", cure)
            account.add(reason, places[0], len(places))
            for name, count in names.most_common()[NAMED:]:
                account.add(Reason(unit, f"have the unread field {name!r}", is_expected=True), "see above", count)


@dataclass(frozen=True)
class Origin:
    """Where the current record comes from, and where to count what is left out of it."""

    place: str
    account: Account
    unread: Unread
    is_arrow: bool = False  # if so, each object has the fields of all the others, filled with nulls

    def count(self, reason: Reason) -> None:
        self.account.add(reason, self.place)

    def text(self, value: Any) -> str:
        """Return a string or a number as it was written."""
        if isinstance(value, Written):
            self.account.traits.add("as written")
        return str(value)

    def value(self, value: Any, what: str) -> Any:
        """Parse and copy a list or an object for the template. Nulls that Arrow may have filled in are dropped."""
        what = f"{self.place}'s {what}"
        return plain_copy(parsed(value, what), what, self.is_arrow and not isinstance(value, str))


class Fields:
    """The non-empty fields of a record, a turn, a part or a call. Each is taken once, by its name in any case."""

    def __init__(self, given: Mapping[Any, Any], unit: str, origin: Origin) -> None:
        self.left = filled(given)
        self._unit = unit
        self._origin = origin
        self._keys: dict[str, list[Any]] = {}  # each name's spellings, the lower-case one first
        for key in self.left:
            spellings = self._keys.setdefault(name := plain_name(key), [])
            spellings.insert(0 if key == name else len(spellings), key)

    def keys(self, *names: str) -> list[Any]:
        """Return the object's own spellings of these lower-case names, unless they are taken already."""
        return [key for name in names for key in self._keys.get(name, ()) if key in self.left]

    def take(self, *names: str) -> Any:
        """Remove and return the first of these fields that is there. Count the others as left out."""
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
