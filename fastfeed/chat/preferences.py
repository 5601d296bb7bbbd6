"""Recognise pairs of a chosen and a rejected answer, which fine-tuning on answers cannot use as they are."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fastfeed.chat import cells, mapping, turns
from fastfeed.chat.roles import NAMES
from fastfeed.source.text.passages import by_plain_name, plain_name

ANSWER = r"(?:response|answer|output|completion|reply|text|messages?|conversations?)"


def _spellings(words: str, *others: str) -> re.Pattern[str]:
    return re.compile("|".join([rf"(?:{ANSWER}[ _-]?)?(?:{words})(?:[ _-]?{ANSWER})?", *others]))


CHOSEN = _spellings("chosen|preferred|accepted", "response_j", f"(?:good|winning)_{ANSWER}")
REJECTED = _spellings("rejected|reject|dispreferred|non_?preferred", "response_k", f"(?:bad|losing)_{ANSWER}")


class Pair(NamedTuple):
    chosen: Any  # its key, or None if it stands where an ordinary answer does
    rejected: Any


def pair_in(record: Mapping[Any, Any]) -> Pair | None:
    """A `rejected` that has no `chosen` beside it may be only a reviewer's flag."""
    if (rejected := _key(record, REJECTED)) is None:
        return None
    chosen = _key(record, CHOSEN)
    return None if chosen is None and _is_flag(record[rejected]) else Pair(chosen, rejected)


def _key(record: Mapping[Any, Any], spellings: re.Pattern[str]) -> Any:
    named = (key for key in record if spellings.fullmatch(plain_name(key)))
    return next((key for key in named if not (cells.is_missing(record[key]) or isinstance(record[key], bool))), None)


def _is_flag(value: Any) -> bool:
    return cells.truth(value) is not None or (isinstance(value, str | int | float) and value in (0, 1, "0", "1"))


def cure(given: Mapping[Any, Any], pair: Pair, fields: Mapping[str, str]) -> str:
    """How to learn the chosen answers alone."""
    keys = by_plain_name(given)
    usual = [keys[name] for name in (*NAMES["answer"], *NAMES["messages"]) if name in keys]
    chosen = next((key for key in (pair.chosen, *usual) if key is not None), None)
    if chosen is None:
        return f"name their field, as in {mapping.example({'answer': 'NAME'})}"
    if turns.is_whole(given[chosen]) and not fields.keys() & {"question", "context", "history"}:
        return f"pass {mapping.example({**fields, 'messages': chosen})}"
    if "question" in fields or not keys.keys().isdisjoint((*NAMES["question"], *NAMES["messages"], "input")):
        return f"pass {mapping.example({**fields, 'answer': chosen})}"
    if others := {key: each for key, each in given.items() if key not in pair and isinstance(each, str)}:
        question = mapping.guess(others).get("question", next(iter(others)))
        return f"pass {mapping.example({**fields, 'question': question, 'answer': chosen})}"
    return f"which have no question apart, read them as plain text: pass {{'text': the column}}, or --column {chosen}"
