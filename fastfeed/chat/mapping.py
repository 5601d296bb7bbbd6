"""`fields`: which of the user's columns has which role in a conversation, and how to tell them so."""

import shlex
from collections.abc import Iterable, Mapping
from typing import Any

ROLES = ("question", "answer", "context", "reasoning", "history", "messages", "system", "tools")
# Only to word an error's example
LIKELY_QUESTIONS = ("instruction", "question", "prompt", "input", "problem", "query", "request", "user", "human", "q")
LIKELY_ANSWERS = ("output", "response", "answer", "completion", "solution", "reply", "target", "assistant", "bot", "a")
UNLIKELY = ("id", "idx", "index", "uuid", "source", "category", "label", "date", "url", "system", "tools", "column 1")


def checked(fields: Any) -> dict[str, str]:
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"fields is a {type(fields).__name__}; pass a dict such as {{'question': NAME, 'answer': NAME}}"
        )
    for role, name in fields.items():
        if role not in ROLES:
            turned = f". The role comes first, as in {example({name: role})}" if name in ROLES else ""
            raise ValueError(f"{role!r} is no role of a field; the roles are {', '.join(ROLES)}{turned}")
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f"the field for {role!r} is {name!r}; give the name of a column")
    names = list(fields.values())
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"the field {twice[0]!r} is given two roles; give it one")
    if "messages" in fields and (unused := [role for role in ("question", "context", "history") if role in fields]):
        raise ValueError(f"the field for 'messages' holds the whole prompt; leave out the one for {unused[0]!r}")
    return dict(fields)


def example(fields: Mapping[str, Any]) -> str:
    """In Python and on the command line."""
    options = " ".join(f"--field {shlex.quote(f'{role}={name}')}" for role, name in fields.items())
    return f"chats(data, tokenizer, fields={dict(fields)}), or {options}"


def guess(record: Mapping[Any, Any]) -> dict[str, str]:
    """The likeliest roles of unknown columns."""
    for name, value in record.items():
        if _holds_objects(value):
            return {"messages": str(name)}
    texts = [str(name) for name, value in record.items() if isinstance(value, str)]
    names = sorted([*texts, *(str(name) for name in record if str(name) not in texts)], key=_is_unlikely)
    answer = _first(names, LIKELY_ANSWERS)
    question = _first(names, LIKELY_QUESTIONS) or next((name for name in names if name != answer), "NAME")
    return {"question": question, "answer": answer or next((name for name in names if name != question), "NAME")}


def _holds_objects(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith(('[{"', "[{'"))
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _is_unlikely(name: str) -> bool:
    return name.lower() in UNLIKELY or name.lower().endswith(("_id", "_ids"))


def _first(names: Iterable[str], likely: tuple[str, ...]) -> str | None:
    return next((name for name in names if name.lower() in likely), None)
