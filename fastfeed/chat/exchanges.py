"""Records that have a prompt and an answer apart, each as text or as turns."""

from collections.abc import Mapping
from typing import Any

from fastfeed.chat import cells, parts, turns
from fastfeed.chat.account import Reason
from fastfeed.chat.conversation import Message
from fastfeed.chat.fields import Origin
from fastfeed.chat.roles import NAMES, Roles
from fastfeed.source.text.passages import by_plain_name, plain_name

UNASKED = Reason("record", "have an answer and no question", is_expected=True)
READ_AS_TURNS = Reason("record", "have a prompt or an answer that spells turns, and is read so", is_expected=True)
READ_AS_TEXT = Reason(
    "record",
    "have a question or an answer that looks like turns, and is read as the text that it is",
    "if turns are meant, put them all into `messages`",
)


def messages_of(record: Roles, origin: Origin) -> tuple[list[Message], int]:
    """And the first of them that may be learnt: a prompt of turns is only context."""
    is_called_prompt = record.is_named("question") or list(map(plain_name, record.keys(*NAMES["question"]))) == [
        "prompt"
    ]
    if record.is_named("messages") or not (record.is_named("question") or record.has("question")):
        question = _prompt_of_turns(record, origin) if record.has("messages") else record.take("input")
    else:
        question = record.of("question")
    question, answer = _unspelt(question, record.of("answer"), is_called_prompt, origin)
    prompt = _history(record.of("history"), origin) + _question(question, record, origin)
    first_learnt = len(prompt) if _holds_turns(question) or _holds_turns(answer) else 0
    if not _holds_turns(answer):
        said = turns.messages_of([{"role": "assistant", "content": answer}], origin)
    else:
        said = turns.messages_of(answer, origin)
    if repeated := _repeated(prompt, said):
        return said, repeated
    if not prompt and len(said) == 1 and answer is not None:
        origin.count(UNASKED)
    return prompt + said, first_learnt


def _prompt_of_turns(record: Roles, origin: Origin) -> Any:
    return cells.parsed(record.of("messages"), f"{origin.place}'s messages")


def _repeated(prompt: list[Message], answer: list[Message]) -> int:
    """How many of the answer's messages are the prompt again, perhaps after a system turn, as in many pairs."""
    starts = (0, 1) if answer and answer[0]["role"] == "system" else (0,)
    return next(
        (start + len(prompt) for start in starts if prompt and answer[start : start + len(prompt)] == prompt), 0
    )


def _holds_turns(value: Any) -> bool:
    """As against text, or its parts. What is wrong with the turns is for their reader to say."""
    first = None if cells.is_missing(value) else cells.as_list(value)[0]
    if isinstance(first, str):
        return cells.is_list(value) and turns.spelt_by(first) is not None
    return isinstance(first, Mapping) and not by_plain_name(first).keys().isdisjoint(turns.SPEAKERS)


def _unspelt(question: Any, answer: Any, is_called_prompt: bool, origin: Origin) -> tuple[Any, Any]:
    """A CSV cell can hold turns only as text. But a model may also be taught to read or to write such text.

    So a string is turns only where the other side bears that out, or where it is a `prompt` that awaits an answer.
    """
    asked, said = (turns.spelt_by(each) if isinstance(each, str) else None for each in (question, answer))
    if not (asked or said):
        if all(isinstance(each, str) and turns.BEGINS_AS_TURNS.match(each) for each in (question, answer)):
            origin.count(READ_AS_TEXT)
        return question, answer
    is_answered_in_turns = bool(said) or _holds_turns(answer)
    if asked and (is_answered_in_turns or (is_called_prompt and turns.role_of(asked[-1]) != "assistant")):
        question = asked
    if said and (question is None or _holds_turns(question) or question in map(turns.content_of, said[:2])):
        answer = said
    is_left = (asked and question is not asked) or (said and answer is not said)
    origin.count(READ_AS_TEXT if is_left else READ_AS_TURNS)
    return question, answer


def _question(question: Any, record: Roles, origin: Origin) -> list[Message]:
    if _holds_turns(question):
        return turns.messages_of(question, origin)
    texts = [parts.text_of(each, origin) for each in (question, record.of("context"))]
    text = "\n\n".join(each for each in texts if each.strip())
    return [{"role": "user", "content": text}] if text else []


def _history(history: Any, origin: Origin) -> list[Message]:
    """Earlier exchanges, as Alpaca's pairs or as turns."""
    earlier = cells.parsed(history, f"{origin.place}'s history")
    if cells.is_missing(earlier):
        return []
    if _holds_turns(earlier):
        return turns.messages_of(earlier, origin)
    if not all(cells.is_list(pair) and len(pair) == 2 for pair in cells.as_list(earlier)):
        raise ValueError(
            f"{origin.place}'s history is not a list of [question, answer] pairs; make it one, or remove it"
        )
    spoken = (each for pair in earlier for each in zip(("user", "assistant"), pair, strict=True))
    return [{"role": role, "content": parts.text_of(text, origin)} for role, text in spoken]
