"""A tokenizer's chat template: it masks a conversation for training, and builds the same prompt for generation."""

import datetime
import json
import os
import re
from collections.abc import Iterator
from typing import Any

from fastfeed.chat import adapting, masking, probing
from fastfeed.chat.control_tokens import ControlTokens
from fastfeed.chat.conversation import Account, Conversation
from fastfeed.chat.masking import MaskedText
from fastfeed.chat.probing import ANSWER, NEEDLE, NEEDLE_ANSWER, QUESTION, THINKING_MODES
from fastfeed.chat.rendering import Renderer, plain_template

# Jinja that gives a variable a default, and Jinja that puts `missing` in place of the `surplus` of a generation prompt.
SET_DEFAULT = "{{%- set {name} = {name} if {name} is defined else {value} %}}\n"
REPLACE_END = (
    "{{%- set whole_chat %}}\n{source}{{% endset %}}"
    "{{%- set surplus = {surplus} %}}"
    "{{%- set is_cut = add_generation_prompt and whole_chat.endswith(surplus) %}}"
    "{{{{- whole_chat[: (whole_chat | length) - (surplus | length)] + {missing} if is_cut else whole_chat }}}}"
)


class Template:
    """A tokenizer that has no template is given a plain one. Templates that print the date print `today`."""

    def __init__(self, tokenizer: Any, today: datetime.date | None = None) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(
                f"a {type(tokenizer).__name__} cannot say which characters a token stands for, so answers cannot be "
                "told from prompts; load the tokenizer from a tokenizer.json"
            )
        if not tokenizer.chat_template:
            tokenizer.chat_template = plain_template(tokenizer)
        self.tokenizer = tokenizer
        renderer = probing.choose_format(Renderer(tokenizer, today or datetime.date.today()))
        self.can = probing.Capabilities(renderer)
        self.renderer = renderer._replace(merges_system=not self.can.system)
        self.tokens = ControlTokens(tokenizer, probing.probe(self.renderer, QUESTION, ANSWER, QUESTION, ANSWER))
        self.delimiters = probing.Delimiters(self.renderer, self.can, self.tokens.added)

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer or a tool call."""
        return self.tokenizer.convert_tokens_to_ids(self.delimiters.generation_stops())

    def adapt(self, conversation: Conversation, account: Account) -> Conversation:
        """Returns a copy that the template can show, in which control tokens that someone typed are escaped."""
        messages, tools = self.tokens.escape([conversation.messages, conversation.tools])
        return adapting.adapt(conversation._replace(messages=messages, tools=tools), self.can, account)

    def mask(self, adapted: Conversation) -> MaskedText:
        return masking.mask(adapted, self.renderer, self.delimiters)

    def prompt(self, conversation: Conversation, reasoning: bool | None) -> list[int]:
        """Returns the tokens that would precede the next answer in training.

        `reasoning` says whether the trained answers reason first. None, for a model whose training is not known,
        gives the template's own generation prompt.
        """
        if reasoning is None:
            text = self.renderer.render(self.adapt(conversation, Account()), add_generation_prompt=True)
            return self.tokens.encode([text])[0].ids.tolist()
        text, start = self.render_with_answer(conversation, reasoning)
        if not (reasoning or conversation.tools):  # only plain text can follow, so all before it joins the prompt
            start = text.index(NEEDLE, start)
        [(ids, offsets)] = self.tokens.encode([text])
        return ids[: offsets[:, 1].searchsorted(start, "right")].tolist()

    def source_as_trained(self, reasoning: bool | None) -> str:
        """Returns the Jinja source, changed so that its default generation prompt is the one that was trained on."""
        source = self.tokenizer.get_chat_template()
        if reasoning is None:
            return source
        question = Conversation([QUESTION], "a question")
        text, start = self.render_with_answer(question, reasoning)
        trained = text[:start]
        for candidate in _in_each_thinking_mode(source):
            prompt = self.renderer.render(question, candidate, add_generation_prompt=True)
            if prompt.startswith(trained) and text.startswith(prompt) and not prompt[start:].strip():
                return candidate
        own = self.renderer.render(question, add_generation_prompt=True)
        shared = len(os.path.commonprefix([own, trained]))  # noqa: RUF071 (these are not paths)
        surplus, missing = (json.dumps(prompt[shared:], ensure_ascii=False) for prompt in (own, trained))
        return REPLACE_END.format(source=source.removesuffix("\n"), surplus=surplus, missing=missing)

    def render_with_answer(self, conversation: Conversation, reasoning: bool) -> tuple[str, int]:
        """Appends a dummy answer. Returns the text, and the position from which that answer would be learnt."""
        fields = self.can.reasoning_fields
        answer = probing.reasoned_answer(fields[0], "a", NEEDLE) if reasoning and fields else NEEDLE_ANSWER
        messages = conversation.messages
        answered = conversation._replace(messages=[*messages, answer], first_learnt=len(messages))
        masked = self.mask(self.adapt(answered, Account()))
        return masked.text, masked.spans[-1].start


def _in_each_thinking_mode(source: str) -> Iterator[str]:
    """Yields the template with each thinking mode as its default."""
    for mode in THINKING_MODES:
        used = [name for name in mode if re.search(rf"(?<![.\w'\"]){name}\b", source)]
        yield "".join(SET_DEFAULT.format(name=name, value=json.dumps(mode[name])) for name in used) + source
