"""A tokenizer's chat template: the text and the learnt spans of a conversation, and the prompt for an answer."""

import datetime
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from fastfeed.chat import adapting, trials
from fastfeed.chat.abilities import abilities_of, spelt
from fastfeed.chat.account import Account
from fastfeed.chat.answers import Span, WrongMask, learnt_spans
from fastfeed.chat.control_tokens import ControlTokens, check_offsets
from fastfeed.chat.conversation import Conversation, Message
from fastfeed.chat.framing import SWITCHES, Framing
from fastfeed.chat.marking import Marked, Part, marked
from fastfeed.chat.rendering import Renderer, give_plain_template
from fastfeed.notices import notice

DEFAULT = "{{%- set {name} = {name} if {name} is defined else {flag} %}}\n"
WITHOUT_SURPLUS = (
    "{{%- set whole_chat %}}\n{source}{{% endset %}}"
    "{{%- set surplus = {surplus} %}}"
    "{{%- set is_cut = add_generation_prompt and whole_chat.endswith(surplus) %}}"
    "{{{{- whole_chat[: -(surplus | length)] if is_cut else whole_chat }}}}"
)


class Layout(NamedTuple):
    text: str
    spans: list[Span]
    marked: Marked
    added_stop: str  # at the end of `text`, and not from the template

    def ends_with_reasoning(self) -> bool:
        """Whether the last answer that is learnt shows a thought."""
        thought = self.spans[-1].turn if self.spans else None, Part.REASONING
        return any(self.marked.pieces[mark.piece] == thought for mark in self.marked.marks)


class Template:
    """A tokenizer that has no template is given a plain one. Templates that print the date print `today`."""

    def __init__(self, tokenizer: Any, today: datetime.date | None = None) -> None:
        self.tokenizer = tokenizer
        check_offsets(tokenizer)
        if not tokenizer.chat_template:
            give_plain_template(tokenizer)
        self.renderer = spelt(Renderer(tokenizer, today or datetime.date.today()))
        self.can = abilities_of(self.renderer)
        self.renderer = self.renderer._replace(
            spelling=self.renderer.spelling._replace(without_system=not self.can.system)
        )
        self.tokens = ControlTokens(tokenizer, trials.tried(self.renderer, *[trials.ASKED, trials.ANSWERED] * 2))
        self.framing = Framing(self.renderer, self.can, self.tokens.added)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens with which an answer or a call ends."""
        return self.tokenizer.convert_tokens_to_ids(self.framing.stops_of_generation())

    def adapted(self, conversation: Conversation, account: Account) -> Conversation:
        """A copy with typed control tokens hidden, in a form that the template can show."""
        messages, tools = self.tokens.hidden_in([conversation.messages, conversation.tools])
        return adapting.adapted(conversation._replace(messages=messages, tools=tools), self.can, account)

    def layout(self, conversation: Conversation) -> Layout:
        """Of an adapted conversation. Raises WrongMask if what is learnt cannot be told for sure."""
        text = self.renderer.render(conversation)
        if (found := marked(self.renderer, conversation, text)) is None:
            raise WrongMask("the chat template rewrites their text, so that answers cannot be told from prompts")
        spans, added = learnt_spans(conversation, text, found, self.framing)
        return Layout(text + added, spans, found, added)

    def prompt(self, conversation: Conversation, reasoning: bool | None) -> list[int]:
        """The tokens that came before an answer in training, where answers did or did not reason first.

        For a model whose training is not known, `reasoning` is None, and the template's own prompt is taken.
        """
        if reasoning is None:
            text = self.renderer.render(self.adapted(conversation, Account()), add_generation_prompt=True)
            return self.tokens.encode([text])[0].ids.tolist()
        layout = self._answered(conversation, reasoning)
        start = layout.spans[-1].start
        if not (reasoning or conversation.tools):  # all that the template puts before plain text is known
            start = layout.text.index(trials.SOUGHT, start)
        [(ids, spans)] = self.tokens.encode([layout.text])
        return ids[: spans[:, 1].searchsorted(start, "right")].tolist()

    def source_as_trained(self, reasoning: bool | None) -> str:
        """The template, changed so that by default it asks for an answer as training did: with thinking or without."""
        source = self.tokenizer.get_chat_template()
        if reasoning is None:
            return source
        asked = Conversation([trials.ASKED], "a question")
        layout = self._answered(asked, reasoning)
        trained = layout.text[: layout.spans[-1].start]
        surplus = self.renderer.render(asked, add_generation_prompt=True).removeprefix(trained)
        for candidate in _variants(source, surplus):
            if self.renderer.render(asked, candidate, add_generation_prompt=True).rstrip() == trained.rstrip():
                return candidate
        notice(f"the chat template asks for an answer otherwise than in training, where one followed {trained[-60:]!r}")
        return source

    def _answered(self, conversation: Conversation, reasoning: bool) -> Layout:
        """With an answer added, which alone is learnt."""
        answer: Message = trials.said("assistant", trials.SOUGHT)
        if reasoning and self.can.reasoning:
            answer = trials.reasoning(self.can.reasoning[0], "a", trials.SOUGHT)
        messages = conversation.messages
        whole = conversation._replace(messages=[*messages, answer], first_learnt=len(messages))
        return self.layout(self.adapted(whole, Account()))


def _variants(source: str, surplus: str) -> Iterator[str]:
    """A template with each switch as its default, and last without the `surplus` that ends its generation prompt."""
    for switch in SWITCHES:
        used = [name for name in switch if re.search(rf"(?<![.\w'\"]){name}\b", source)]
        yield "".join(DEFAULT.format(name=name, flag=json.dumps(switch[name])) for name in used) + source
    yield WITHOUT_SURPLUS.format(source=source.removesuffix("\n"), surplus=json.dumps(surplus, ensure_ascii=False))
