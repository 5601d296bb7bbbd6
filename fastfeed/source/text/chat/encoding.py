"""Conversations to tokens with a loss mask."""

import datetime
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastfeed.source.text.chat.account import Account, Reason
from fastfeed.source.text.chat.answers import WrongMask
from fastfeed.source.text.chat.control_tokens import ControlTokens
from fastfeed.source.text.chat.conversation import Conversation
from fastfeed.source.text.chat.omissions import Omissions
from fastfeed.source.text.chat.template import Template
from fastfeed.source.text.tokenizing import in_batches

NO_STOP = Reason(
    "conversation",
    "have answers that the model's chat template ends with no token of the tokenizer's, so the model learns no stop",
    "end each answer with eos_token in the template, or set tokenizer.chat_template = None for a plain one",
)


class Rendered(NamedTuple):
    conversation: Conversation
    text: str
    spans: list[tuple[int, int, int]]  # what is learnt: the turn, and its first and last characters
    has_reasoning: bool = False


class Document(NamedTuple):
    conversation: Conversation
    ids: np.ndarray
    loss_mask: np.ndarray
    answer_ends: np.ndarray  # in tokens, for each learnt answer
    has_reasoning: bool


class Encoder:
    """Counts what it changes or leaves out in `account`."""

    def __init__(self, tokenizer: Any, today: datetime.date | None, account: Account) -> None:
        self._template = Template(tokenizer, today)
        self._account = account
        self._omissions = Omissions(self._template, account)
        self.tokens: ControlTokens = self._template.tokens
        self._has_stops = all(map(self.tokens.added.fullmatch, filter(None, self._template.framing.of_answer)))

    def adapted(self, conversation: Conversation) -> Conversation:
        return self._template.adapted(conversation, self._account)

    def rendered(self, conversation: Conversation, is_part: bool = False) -> Rendered | None:
        """None if its mask fails a check. What a part lacks has been counted for the whole."""
        try:
            layout = self._template.layout(conversation)
        except WrongMask as error:
            unit, text = "conversation", f"are left out, since {error}"
            reason = Reason(f"{unit} part" if is_part else unit, text, "change those turns, or use another template")
            self._account.add(reason, conversation.place)
            return None
        if not is_part:
            self._omissions.count(conversation, layout)
            self._account.add(NO_STOP, conversation.place, not self._has_stops)
        return Rendered(conversation, layout.text, list(layout.spans), layout.ends_with_reasoning())


def encode(tokens: ControlTokens, chats: Iterable[Rendered]) -> Iterator[Document]:
    """A token that holds any of an answer is learnt."""
    for batch in in_batches(chats, size=lambda chat: len(chat.text)):
        for chat, (ids, spans) in zip(batch, tokens.encode([chat.text for chat in batch]), strict=True):
            turns, starts, ends = np.array(chat.spans, np.int64).reshape(-1, 3).T
            # Some tokenizers report no characters for a token that is a space, and place it after that space.
            firsts: Any = spans[:, 1].searchsorted(starts, "right")
            lasts = np.maximum(spans[:, 0].searchsorted(ends, "left"), spans[:, 1].searchsorted(ends, "right"))
            loss_mask = np.zeros(len(ids), np.uint8)
            for first, last in zip(firsts, lasts, strict=True):
                loss_mask[first:last] = 1
            answer_ends = np.array(list(dict(zip(turns.tolist(), lasts.tolist(), strict=True)).values()), np.int64)
            yield Document(chat.conversation, ids, loss_mask, answer_ends, chat.has_reasoning)
