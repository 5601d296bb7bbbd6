"""Count what the rendered text does not show of a conversation, and what the model will not learn from it."""

import collections
import re

from fastfeed.chat.conversation import REASONING, Account, Reason
from fastfeed.chat.masking import TOOLS, MaskedText
from fastfeed.chat.template import Template

KNOWN_FIELDS = {"role", "content", "tool_calls", "weight"}
LINK_FIELDS = {("tool", "tool_call_id"), ("tool", "name")}  # most templates pair a result and its call by order

NO_QUESTION = Reason("answer", "come before any other turn, and are not learnt", is_expected=True)
EMPTY = Reason("answer", "are empty, and are not learnt", is_expected=True)
EARLIER_REASONING = Reason(
    "answer", "lose their reasoning, since the chat template drops it from earlier turns", is_expected=True
)
LOST_REASONING = Reason("answer", "reason first, and their reasoning is left out by the model's chat template")
LOST_ARGUMENT = Reason("tool call", "have an argument that the model's chat template leaves out")
LOST_DESCRIPTION = Reason("conversation", "have a tool's description that the model's chat template leaves out")
OTHER_MASK = Reason(
    "conversation",
    "are masked differently by the chat template's own generation marks, which are not followed",
    "`fastfeed show` prints what is learnt, and an answer with `weight` 0 is not",
)
NO_STOP = Reason(
    "conversation",
    "end an answer with no token that stops generation, so from it the model learns no stop",
    "make that answer the last turn, or end it with eos_token in the chat template",
)
NO_PROMPT = Reason(
    "conversation",
    "have a last answer that does not follow the chat template's own generation prompt, such as an open <think> tag",
    "`fastfeed chat` and an export prompt as training did; elsewhere, end the prompt where the learnt text begins",
)


class Omissions:
    def __init__(self, template: Template, account: Account) -> None:
        self._template = template
        self._account = account
        self._stops = tuple(template.delimiters.generation_stops())
        self._shown_fields: dict[tuple[str, str, str], bool] = {}  # keyed by the Jinja source, the role and the field

    def count(self, masked: MaskedText) -> None:
        conversation = masked.conversation
        self._count_dropped_texts(masked)
        self._count_unread_fields(masked)
        learnt = {span.turn for span in masked.spans}
        for at in conversation.answers():
            if at not in learnt and conversation.messages[at].get("weight") != 0:
                self._account.add(EMPTY if at else NO_QUESTION, conversation.place)
        if masked.contradicts_template:
            self._account.add(OTHER_MASK, conversation.place)
        if masked.added_stop:
            text = f"get {masked.added_stop} after their last answer, since the chat template puts no stop there"
            self._account.add(Reason("conversation", text, is_expected=True), conversation.place)
        false_stop = self._template.delimiters.false_stop
        if false_stop and any(masked.text.startswith(false_stop, span.stop) for span in masked.spans):
            text = f"end an earlier answer with {false_stop}, which does not stop generation and is not learnt"
            self._account.add(Reason("conversation", text, is_expected=True), conversation.place)
            self._account.traits.add("false stops")
        if masked.spans:
            self._check_last_answer(masked)

    def _count_dropped_texts(self, masked: MaskedText) -> None:
        messages, place = masked.conversation.messages, masked.conversation.place
        last_answer = max(masked.conversation.answers(), default=None)
        for turn, kind in masked.dropped:
            if turn == TOOLS:
                self._account.add(LOST_DESCRIPTION, place)
            elif kind == "reasoning":
                self._account.add(LOST_REASONING if turn == last_answer else EARLIER_REASONING, place)
            elif kind == "argument":
                self._account.add(LOST_ARGUMENT, place)
            elif kind == "content" and messages[turn]["content"]:
                text = "have text that the model's chat template leaves out"
                self._account.add(Reason(f"{messages[turn]['role']} turn", text), place)

    def _count_unread_fields(self, masked: MaskedText) -> None:
        turns = collections.Counter(
            (message["role"], field)
            for message in masked.conversation.messages
            for field, value in message.items()
            if field not in KNOWN_FIELDS and not _is_empty_or_reasoning(message["role"], field, value)
        )
        for (role, field), count in turns.items():
            if not self._shows_field(masked, role, field):
                text = f"have the field {field!r}, which is not read"
                cure = "" if (role, field) in LINK_FIELDS else "put what the model should read into `content`"
                reason = Reason(f"{role} turn", text, cure, is_expected=not cure)
                self._account.add(reason, masked.conversation.place, count)

    def _shows_field(self, masked: MaskedText, role: str, field: str) -> bool:
        """Returns whether the text changes without the field. Only the first conversation that has it is tried."""
        renderer, conversation = self._template.renderer, masked.conversation
        source = renderer.source(conversation)
        key = source, role, field
        if key not in self._shown_fields:
            self._shown_fields[key] = bool(re.search(rf"\b{re.escape(str(field))}\b", source))
            if self._shown_fields[key]:
                messages = [
                    {name: value for name, value in message.items() if (message["role"], name) != (role, field)}
                    for message in conversation.messages
                ]
                try:
                    text = renderer.render(conversation._replace(messages=messages))
                except ValueError:
                    return True
                self._shown_fields[key] = text + masked.added_stop != masked.text
        return self._shown_fields[key]

    def _check_last_answer(self, masked: MaskedText) -> None:
        """Checks its prompt and its stop. Earlier answers are written as history, not as a model generates them."""
        messages, place = masked.conversation.messages, masked.conversation.place
        delimiters = self._template.delimiters
        turn, start, stop = masked.spans[-1]
        history_has_stops = self._template.tokens.added.fullmatch(delimiters.answer_stop.earlier)
        if not masked.text.endswith(self._stops, 0, stop) or (len(masked.spans) > 1 and not history_has_stops):
            self._account.add(NO_STOP, place)
        if turn == len(messages) - 1 and messages[turn - 1]["role"] == "user":
            prompts = tuple(delimiters.prefixes_after("user").generation_prompts)
            if prompts and not masked.text.endswith(prompts, 0, start):
                self._account.add(NO_PROMPT, place)


def _is_empty_or_reasoning(role: str, field: str, value: object) -> bool:
    if isinstance(value, str) and role == "assistant" and field in REASONING:
        return True
    return isinstance(value, str | list | dict) and not value
