"""Tell which field of a record has which role in its conversation, and word the advice where that is unknown."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from fastfeed.chat import turns
from fastfeed.chat.fields import Fields, Origin
from fastfeed.notices import quoted
from fastfeed.source.text.passages import READ, text_columns
from fastfeed.source.text.values import as_bool, by_plain_name, is_missing, plain_name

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

# These only word the example in an error. No field is read because of them.
LIKELY_QUESTIONS = (*NAMES["question"], "input", "problem", "query", "request", "user", "human", "q")
LIKELY_ANSWERS = (*NAMES["answer"], "solution", "reply", "target", "assistant", "bot", "a")
UNLIKELY = re.compile(r"id|idx|index|uuid|source|category|label|date|url|system|tools|column 1|.*_ids?", re.IGNORECASE)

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
        raise TypeError(
            f"fields is a {type(fields).__name__}; pass a dict such as {{'question': NAME, 'answer': NAME}}"
        )
    for role, name in fields.items():
        if role not in NAMES:
            turned = f". The role comes first, as in {advice({name: role})}" if name in NAMES else ""
            raise ValueError(f"{role!r} is no role of a field; the roles are {', '.join(NAMES)}{turned}")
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

    def count_the_rest(self) -> None:
        self.left |= {self._fields[role]: value for role, value in self._named.items() if value is not None}
        super().count_the_rest()


def advice(fields: Mapping[str, Any]) -> str:
    """Show how to pass these `fields`, in Python and on the command line."""
    options = " ".join(f"--field {quoted(f'{role}={name}')}" for role, name in fields.items())
    return f"chats(data, tokenizer, fields={dict(fields)}), or {options}"


def guess(record: Mapping[Any, Any]) -> dict[str, str]:
    """Guess the roles of unknown fields, for `advice`."""
    for name, value in record.items():
        if turns.holds_turns(value) or (isinstance(value, str) and turns.BEGINS_AS_TURNS.match(value)):
            return {"messages": str(name)}
    ranked = sorted(record, key=lambda name: (bool(UNLIKELY.fullmatch(str(name))), not isinstance(record[name], str)))
    names = list(map(str, ranked))
    answer = next((name for name in names if name.lower() in LIKELY_ANSWERS), None)
    question = next((name for name in names if name.lower() in LIKELY_QUESTIONS), None)
    question = question or next((name for name in names if name != answer), "NAME")
    return {"question": question, "answer": answer or next((name for name in names if name != question), "NAME")}


class PreferencePair(NamedTuple):
    """The names of a chosen and a rejected answer, of which fine-tuning can use only the first."""

    chosen: Any  # None if the chosen answer has the name of an ordinary one
    rejected: Any


def preference_pair(record: Mapping[Any, Any]) -> PreferencePair | None:
    """Find a record's chosen and rejected answers. A yes or no in a lone `rejected` is only a reviewer's flag."""
    if (rejected := _name_like(REJECTED, record)) is None:
        return None
    chosen = _name_like(CHOSEN, record)
    value = record[rejected]
    is_flag = as_bool(value) is not None or (isinstance(value, str | int | float) and value in (0, 1, "0", "1"))
    return None if chosen is None and is_flag else PreferencePair(chosen, rejected)


def _name_like(pattern: re.Pattern[str], record: Mapping[Any, Any]) -> Any:
    names = (name for name in record if pattern.fullmatch(plain_name(name)))
    return next((name for name in names if not (is_missing(record[name]) or isinstance(record[name], bool))), None)


def advice_for_pair(given: Mapping[Any, Any], pair: PreferencePair, fields: Mapping[str, str]) -> str:
    """Say how to learn the chosen answers alone."""
    keys = by_plain_name(given)
    usual = [keys[name] for name in (*NAMES["answer"], *NAMES["messages"]) if name in keys]
    chosen = next((key for key in (pair.chosen, *usual) if key is not None), None)
    if chosen is None:
        return f"name their field, as in {advice({'answer': 'NAME'})}"
    if turns.is_whole(given[chosen]) and not fields.keys() & {"question", "context", "history"}:
        return f"pass {advice({**fields, 'messages': chosen})}"
    if "question" in fields or not keys.keys().isdisjoint((*NAMES["question"], *NAMES["messages"], "input")):
        return f"pass {advice({**fields, 'answer': chosen})}"
    if others := {key: each for key, each in given.items() if key not in pair and isinstance(each, str)}:
        question = guess(others).get("question", next(iter(others)))
        return f"pass {advice({**fields, 'question': question, 'answer': chosen})}"
    return f"which have no question apart, read them as plain text: pass {{'text': the column}}, or --column {chosen}"


def unread(names: Collection[Any], fields: Mapping[str, str]) -> set[Any]:
    """Return the names of the fields that cannot change how their record is read, as a conversation or as text."""
    if not (is_layout(names, fields) or text_columns(names, None)):  # an error will look at them all, for its advice
        return set()
    known = {*READ, *itertools.chain(*NAMES.values()), *map(plain_name, fields.values())}
    unknown = (name for name in names if plain_name(name) not in known)
    return {name for name in unknown if not any(side.fullmatch(plain_name(name)) for side in (CHOSEN, REJECTED))}
