"""A conversation in the form that chat templates take, and the counts of what was changed or left out of it."""

import collections
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastfeed.notices import notice

Message = dict[str, Any]  # has `role` and `content`, and may have `tool_calls`, `name` and the like
REASONING = ("reasoning_content", "thinking", "reasoning")  # the fields in which an answer may hold its reasoning
MAX_WARNINGS = 20  # `fastfeed show` prints every reason


class Conversation(NamedTuple):
    messages: list[Message]
    place: str  # where the user can find it, such as "row 3"
    tools: list[Any] | None = None
    first_learnt: int = 0  # answers before this index are only context
    text: str = ""  # stands in place of the messages, for a record of plain text among conversations
    is_withheld: bool = False  # whether it has lost answers that were someone else's words, or repeats

    def answers(self) -> list[int]:
        """Returns the indices of the assistant's messages."""
        return [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]

    def learnt(self) -> list[int]:
        """Returns the indices of the answers to learn: those that follow a turn, are not empty, and have weight."""
        first = max(self.first_learnt, 1)
        return [at for at in self.answers() if at >= first and _is_learnable(self.messages[at])]


def _is_learnable(answer: Message) -> bool:
    return answer.get("weight") != 0 and bool(answer["content"].strip() or answer.get("tool_calls"))


class Reason(NamedTuple):
    """Why some data was changed or left out. It is printed as "3 {unit}(s) {text} (row 7); {cure}"."""

    unit: str  # what is counted, such as "conversation"
    text: str  # such as "have no answer to learn, and are left out"
    cure: str = ""
    is_expected: bool = False  # a routine change, such as dropping a photo, raises no warning


class Account:
    """Counts how often each reason applies, and remembers where it first did."""

    def __init__(self) -> None:
        self._counts: collections.Counter[Reason] = collections.Counter()
        self._first_places: dict[Reason, str] = {}
        self.traits: set[str] = set()  # for `Reading.traits`

    def add(self, reason: Reason, place: str, count: int = 1) -> None:
        if count:
            self._counts[reason] += count
            self._first_places.setdefault(reason, place)

    def lines(self) -> list[str]:
        return [self._line(reason) for reason in self._counts]

    def warn(self) -> None:
        unexpected = [reason for reason in self._counts if not reason.is_expected]
        for reason in unexpected[:MAX_WARNINGS]:
            notice(self._line(reason))
        if len(unexpected) > MAX_WARNINGS:
            notice(f"the chats are changed for {len(unexpected) - MAX_WARNINGS:,} more reasons; see `fastfeed show`")

    def _line(self, reason: Reason) -> str:
        count, place = self._counts[reason], self._first_places[reason]
        where = place if count == 1 else f"the first is {place}"
        return f"{count:,} {reason.unit}(s) {reason.text} ({where}){'; ' if reason.cure else ''}{reason.cure}"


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
