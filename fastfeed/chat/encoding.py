"""Conversations to tokens with a loss mask."""

import datetime
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastfeed.chat.account import Account, Reason
from fastfeed.chat.answers import WrongMask
from fastfeed.chat.control_tokens import ControlTokens
from fastfeed.chat.conversation import Conversation
from fastfeed.chat.omissions import Omissions
from fastfeed.chat.template import Layout, Template
from fastfeed.source.text.tokenizing import in_batches

SURROGATE = re.compile("[\ud800-\udfff]")
NO_STOP = Reason(
    "conversation",
    "end an answer with no token that stops generation, so from it the model learns no stop",
    "make that answer the last turn, or end it with eos_token in the chat template",
)
NO_PROMPT = Reason(
    "conversation",
    "have a last answer that does not follow the chat template's own generation prompt, such as an opened thought",
    "`fastfeed chat` and an export ask as training did; elsewhere, end the prompt where the learnt text begins",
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
        self._stops = tuple(self._template.framing.stops_of_generation())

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
            if SURROGATE.search(layout.text):
                raise ValueError(f"{conversation.place} holds half of a surrogate pair, such as a cut emoji; remove it")
            self._omissions.count(conversation, layout)
            self._count_last_answer(conversation, layout)
        return Rendered(conversation, layout.text, list(layout.spans), layout.ends_with_reasoning())

    def _count_last_answer(self, conversation: Conversation, layout: Layout) -> None:
        """Templates write earlier answers as history, which is not how a model gives them."""
        for turn, start, stop in layout.spans[-1:]:
            has_ends = len(layout.spans) == 1 or self.tokens.added.fullmatch(self._template.framing.of_answer.earlier)
            if not (has_ends and layout.text.endswith(self._stops, 0, stop)):
                self._account.add(NO_STOP, conversation.place)
            role = conversation.messages[turn - 1]["role"]
            prompts = tuple(self._template.framing.leads(role).prompts)
            is_asked_for = turn == len(conversation.messages) - 1 and role == "user"
            if is_asked_for and prompts and not layout.text.endswith(prompts, 0, start):
                self._account.add(NO_PROMPT, conversation.place)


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
