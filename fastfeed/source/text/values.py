"""Interpret the names and values of a record's fields, which JSON, CSV, Arrow and pandas spell differently."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

Record = tuple[str, Any]  # a place for messages, such as "line 3", and the record that stands there

TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
NAMED = 20  # fields that one warning lists


class Written(float):
    """A number in JSON that prints as it was written, such as 1.10."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def as_written(text: str) -> float:
    return number if repr(number := float(text)) == text else Written(text)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def as_bool(value: Any) -> bool | None:
    """Read a boolean, or the word for one. Anything else, even a number, gives None."""
    if isinstance(value, str):
        return TRUTHS.get(value.strip().lower())
    return bool(value) if isinstance(value, bool | np.bool_) else None


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def is_missing(value: Any) -> bool:
    """Tell whether a value stands for an absent field: None, NaN, pandas' NA, or something empty."""
    if isinstance(value, str) or is_list(value):
        return not len(value)
    is_nan = isinstance(value, float | np.floating) and value != value
    return value is None or is_nan or type(value).__name__ == "NAType"


def filled(record: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the fields that hold something. In a table, each record also has the fields of all the others."""
    return {name: value for name, value in record.items() if not is_missing(value)}


def plain_name(name: Any) -> str:
    """Normalize a field's name: lower case, with no outer spaces."""
    return str(name).strip("\ufeff \xa0\t").lower()


def by_plain_name(names: Iterable[Any]) -> dict[str, Any]:
    """Map each normalized name to its own spelling."""
    return {plain_name(name): name for name in names}


def first_of(record: Mapping[Any, Any], names: tuple[str, ...]) -> Any:
    """Return the first value, other than None, of a field that has one of these normalized names."""
    return next((value for key, value in record.items() if plain_name(key) in names and value is not None), None)


def tally(names: Counter[Any], unit: str) -> str:
    """List the commonest fields for a warning, each with the number of records, or other units, that have it."""
    listed = ", ".join(f"{name!r} ({count:,} {unit}s)" for name, count in names.most_common(NAMED))
    return listed + (f" and {len(names) - NAMED:,} more" if len(names) > NAMED else "")
