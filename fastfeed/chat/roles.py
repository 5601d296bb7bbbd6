"""Which field of a record has which role in its conversation."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastfeed.chat.fields import Fields, Origin
from fastfeed.source.text.passages import by_plain_name, plain_name

NAMES = {  # that have each role, unless `fields` names another
    "messages": ("messages", "conversations", "conversation", "contents"),
    "question": ("instruction", "question", "prompt"),
    "answer": ("output", "response", "answer", "completion"),
    "context": ("input", "context"),  # Alpaca's and Dolly's. With no question, `input` is the question
    "reasoning": (),
    "history": ("history",),
    "system": ("system", "system_prompt", "system_instruction", "systeminstruction"),
    "tools": ("tools", "functions"),
}
ESSENTIAL = ("question", "answer", "messages")


def is_layout(names: Iterable[Any], fields: Mapping[str, str] | None = None) -> bool:
    """Whether these are the columns of a conversation, with those that `fields` gives a role."""
    plain = by_plain_name(names).keys()
    spellings = NAMES | {"question": (*NAMES["question"], "input")}
    spellings |= {role: (plain_name(name),) for role, name in (fields or {}).items()}
    has = {role for role, known in spellings.items() if not plain.isdisjoint(known)}
    if fields and any(role in fields and role not in has for role in ESSENTIAL):
        return False
    return "messages" in has or {"question", "answer"} <= has


class Roles(Fields):
    """A record's fields, by role."""

    def __init__(self, given: Mapping[Any, Any], fields: Mapping[str, str], origin: Origin) -> None:
        super().__init__(given, "record", origin)
        self._fields = fields
        # Set aside, so that a column called `answer` can be the question
        self._named = {
            role: self.left.pop(name, None) if name in given else self.take(plain_name(name))
            for role, name in fields.items()
        }

    def is_named(self, role: str) -> bool:
        return role in self._fields

    def has(self, role: str) -> bool:
        return self._named.get(role) is not None if self.is_named(role) else bool(self.keys(*NAMES[role]))

    def of(self, role: str) -> Any:
        """Takes it."""
        return self._named.pop(role, None) if self.is_named(role) else self.take(*NAMES[role])

    def count_the_rest(self) -> None:
        self.left |= {self._fields[role]: value for role, value in self._named.items() if value is not None}
        super().count_the_rest()
