"""A conversation in the form that chat templates take, and counts of what became of them."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastfeed.chat.account import Account

Message = dict[str, Any]  # `role` and `content`, and for some `tool_calls`, `name` and the like
REASONING = ("reasoning_content", "thinking", "reasoning")  # fields of an answer


class Conversation(NamedTuple):
    messages: list[Message]
    place: str  # where the user finds it
    tools: list[Any] | None = None
    first_learnt: int = 0  # answers before this message are only context

    def answers(self) -> list[int]:
        """Where the assistant speaks."""
        return [at for at, message in enumerate(self.messages) if message["role"] == "assistant"]

    def learnt(self) -> list[int]:
        """The answers that have something to say, and a turn before them."""
        return [
            at
            for at in self.answers()
            if at >= max(self.first_learnt, 1) and self.messages[at].get("weight") != 0 and _speaks(self.messages[at])
        ]


def _speaks(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls"))


@dataclass
class ChatStats:
    """For the commands, which report it and hold out whole conversations."""

    conversations: dict[int, Conversation] = field(default_factory=dict)  # that gave a document, by their numbers
    unanswered: int = 0  # conversations with no answer to learn
    cut: int = 0  # conversations that were cut between turns
    lost_answers: int = 0  # that fit no row, even with only the turn before them
    longest_lost: int = 0  # tokens
    has_reasoning: bool = False  # whether most conversations end in an answer that reasons first
    account: Account = field(default_factory=Account)
