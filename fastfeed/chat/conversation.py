"""A conversation in the form that chat templates take, and the counts of what was changed or left out of it."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastfeed.notices import notice

Message = dict[str, Any]  # has `role` and `content`, and may have `tool_calls`, `name` and the like
REASONING = ("reasoning_content", "thinking", "reasoning")  # the fields in which an answer may hold its reasoning


class Conversation(NamedTuple):
    messages: list[Message]
    place: str  # where the user can find it, such as "row 3"
    tools: list[Any] | None = None

    def answers(self) -> list[int]:
        """Returns the indices of the assistant's messages."""
        return [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]

    def learnt(self) -> list[int]:
        """Returns the indices of the answers to learn: those that follow a turn, are not empty, and have weight."""
        return [at for at in self.answers() if at and _is_learnable(self.messages[at])]


def _is_learnable(answer: Message) -> bool:
    return answer.get("weight") != 0 and bool(answer["content"].strip() or answer.get("tool_calls"))


def as_context(messages: list[Message]) -> list[Message]:
    """Returns the messages with a weight of 0 on each answer, so that it is read and not learnt."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


class Reason(NamedTuple):
    """Why some data was changed or left out. It is printed as "3 {unit}(s) {text}: {names} (row 7); {cure}"."""

    unit: str  # what is counted, such as "conversation"
    text: str  # such as "have no answer to learn, and are left out"
    cure: str = ""
    is_expected: bool = False  # a routine change, such as dropping a photo, raises no warning


class Account:
    """Counts how often each reason applies. Remembers where it first did, and the names of the fields concerned."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Reason] = collections.Counter()
        self._first_places: dict[Reason, str] = {}
        self._names: dict[Reason, set[Any]] = collections.defaultdict(set)

    def add(self, reason: Reason, place: str, count: int = 1, names: Iterable[Any] = ()) -> None:
        if count:
            self._counts[reason] += count
            self._first_places.setdefault(reason, place)
            self._names[reason].update(names)

    def lines(self) -> list[str]:
        return [self._line(reason) for reason in self._counts]

    def warn(self) -> None:
        for reason in self._counts:
            if not reason.is_expected:
                notice(self._line(reason))

    def _line(self, reason: Reason) -> str:
        count, place = self._counts[reason], self._first_places[reason]
        names = ", ".join(sorted(map(repr, self._names[reason])))
        text = f"{reason.text}: {names}" if names else reason.text
        where = place if count == 1 else f"the first is {place}"
        return f"{count:,} {reason.unit}(s) {text} ({where}){'; ' if reason.cure else ''}{reason.cure}"


@dataclass
class ChatStats:
    """What became of the conversations. The commands report it, and use it to hold out whole conversations."""

    conversations: dict[int, Conversation] = field(default_factory=dict)  # those that gave a document, by index
    unanswered: int = 0  # conversations with no answer to learn
    cut: int = 0  # conversations that were cut between turns
    lost_answers: int = 0  # answers that fit no row, even with only the turn before them
    longest_lost: int = 0  # the row length that all of those would fit
    has_reasoning: bool = False  # whether most conversations end in an answer that reasons first
    account: Account = field(default_factory=Account)
