"""Tell which field of a record has which role in its conversation, and recognize preference pairs."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from fastfeed.chat.fields import Fields, Origin, as_bool, is_missing
from fastfeed.source.text.passages import by_plain_name, plain_name

NAMES = {  # the usual names for each role, unless the user's `fields` gives another
    "question": ("instruction", "question", "prompt"),
    "answer": ("output", "response", "answer", "completion"),
    "context": ("input", "context"),  # as in Alpaca and Dolly. With no question, `input` is the question
    "reasoning": (),
    "history": ("history",),
    "messages": ("messages", "conversations", "conversation", "contents"),
    "system": ("system", "system_prompt", "system_instruction", "systeminstruction"),
    "tools": ("tools", "functions"),
}
ESSENTIAL = ("question", "answer", "messages")
NAME_THE_FIELDS = (
    "say which field is which, as in chats(data, tokenizer, fields={'question': NAME, 'answer': NAME}), "
    "or --field question=NAME --field answer=NAME. A field with all the turns has the role 'messages'"
)
GIVE_A_ROLE = "every answer is learnt, whatever such a field says. To read one, give it a role with `fields` or --field"

_ANSWER = r"(?:response|answer|output|completion|reply|text|messages?|conversations?)"
CHOSEN = re.compile(
    rf"(?:{_ANSWER}[ _-]?)?(?:chosen|preferred|accepted)(?:[ _-]?{_ANSWER})?|response_j|(?:good|winning)_{_ANSWER}"
)
REJECTED = re.compile(
    rf"(?:{_ANSWER}[ _-]?)?(?:rejected|reject|dispreferred|non_?preferred)(?:[ _-]?{_ANSWER})?"
    rf"|response_k|(?:bad|losing)_{_ANSWER}"
)


def checked(fields: Any) -> dict[str, str]:
    """Validate the `fields` argument of `chats`, which maps roles to the names of columns."""
    if not isinstance(fields, Mapping):
        raise TypeError(f"fields is a {type(fields).__name__}; {NAME_THE_FIELDS}")
    for role, name in fields.items():
        if role not in NAMES:
            raise ValueError(f"{role!r} is no role of a field (those are {', '.join(NAMES)}); {NAME_THE_FIELDS}")
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"the field for {role!r} is {name!r}; give the name of a column")
    names = list(fields.values())
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the field {twice[0]!r} is given two roles; give it one")
    if "messages" in fields and (unused := [role for role in ("question", "context", "history") if role in fields]):
        raise ValueError(f"the field for 'messages' holds the whole prompt; leave out the one for {unused[0]!r}")
    return dict(fields)


def is_layout(names: Iterable[Any], fields: Mapping[str, str] | None = None) -> bool:
    """Tell whether fields of these names make a conversation: messages, or a question and an answer."""
    plain = by_plain_name(names).keys()
    spellings = NAMES | {"question": (*NAMES["question"], "input")}
    spellings |= {role: (plain_name(name),) for role, name in (fields or {}).items()}
    has = {role for role, known in spellings.items() if not plain.isdisjoint(known)}
    if fields and any(role in fields and role not in has for role in ESSENTIAL):
        return False
    return "messages" in has or {"question", "answer"} <= has


class RecordFields(Fields):
    """A record's fields, taken by their roles."""

    def __init__(self, given: Mapping[Any, Any], fields: Mapping[str, str], origin: Origin) -> None:
        super().__init__(given, "record", origin)
        self._fields = fields
        # The fields that the user named are set aside, so that a column called `answer` can be the question.
        self._named = {
            role: self.left.pop(name, None) if name in given else self.take(plain_name(name))
            for role, name in fields.items()
        }

    def is_named(self, role: str) -> bool:
        """Tell whether the user's `fields` names the field for this role."""
        return role in self._fields

    def has(self, role: str) -> bool:
        return self._named.get(role) is not None if self.is_named(role) else bool(self.keys(*NAMES[role]))

    def take_role(self, role: str) -> Any:
        return self._named.pop(role, None) if self.is_named(role) else self.take(*NAMES[role])

    def count_the_rest(self, cure: str = GIVE_A_ROLE) -> None:
        self.left |= {self._fields[role]: value for role, value in self._named.items() if value is not None}
        super().count_the_rest(cure)


def is_preference_pair(record: Mapping[Any, Any]) -> bool:
    """Tell whether a record has a rejected answer. A yes or no in a lone `rejected` is only a reviewer's flag."""
    if (rejected := _value_named_like(REJECTED, record)) is None:
        return False
    is_digit = isinstance(rejected, str | int | float) and rejected in (0, 1, "0", "1")
    is_flag = is_digit or as_bool(rejected) is not None
    return not is_flag or _value_named_like(CHOSEN, record) is not None


def _value_named_like(pattern: re.Pattern[str], record: Mapping[Any, Any]) -> Any:
    values = (value for name, value in record.items() if pattern.fullmatch(plain_name(name)))
    return next((value for value in values if not (is_missing(value) or isinstance(value, bool))), None)
