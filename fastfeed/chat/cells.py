"""The values in a record, in the forms that JSON, CSV, Arrow and pandas give them."""

import ast
import json
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastfeed.source.files.formats.json_values import DEEPEST

TRUTHS = {"true": True, "yes": True, "false": False, "no": False}

_short = reprlib.Repr()
_short.maxlevel, _short.maxstring = 3, 40


def shown(value: Any) -> str:
    """For an error."""
    return f"{_short.repr(value):.80}"


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def as_list(value: Any) -> list[Any]:
    return list(value) if is_list(value) else [value]


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def is_missing(value: Any) -> bool:
    """Tables fill an absent field with None, NaN, pandas' NA, or something empty."""
    if isinstance(value, str) or is_list(value):
        return not len(value)
    return value is None or (isinstance(value, float | np.floating) and value != value) or _is_pandas_na(value)


def _is_pandas_na(value: Any) -> bool:
    return type(value).__name__ == "NAType"


def truth(value: Any) -> bool | None:
    """A boolean, or the word for one. A number is neither."""
    if isinstance(value, str):
        return TRUTHS.get(value.strip().lower())
    return bool(value) if isinstance(value, bool | np.bool_) else None


def parsed(value: Any, what: str) -> Any:
    """What a string spells: as JSON, or as the Python literal that pandas writes into a CSV file."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except RecursionError:
        raise _too_deep(what) from None
    except ValueError as error:
        fault = error
    try:
        with warnings.catch_warnings(action="ignore"):  # of a stray backslash
            literal = ast.literal_eval(value.strip()) if value.lstrip().startswith(("[", "{")) else None
        json.dumps(literal)  # no sets, bytes or `...`
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        literal = None
    if literal is None:
        raise ValueError(f"{what} should be JSON, and is {shown(value)} ({fault}); mend or remove it")
    return literal


def copied(value: Any, what: str, drops_nulls: bool, depth: int = 0) -> Any:
    """As plain dicts and lists, which a template can walk without overflowing the stack."""
    if depth > DEEPEST:
        raise _too_deep(what)
    if isinstance(value, Mapping):
        kept = ((name, each) for name, each in value.items() if not (drops_nulls and each is None))
        return {name: copied(each, what, drops_nulls, depth + 1) for name, each in kept}
    if is_list(value):
        return [copied(each, what, drops_nulls, depth + 1) for each in value]
    return value.item() if isinstance(value, np.generic) else value


def _too_deep(what: str) -> ValueError:
    return ValueError(f"{what} is nested too deeply, past the limit of {DEEPEST} levels; flatten or remove it")
