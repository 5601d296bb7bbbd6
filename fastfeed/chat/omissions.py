"""Count what a rendered chat does not show, or does not learn, of the conversation that was given."""

import collections
import re

from fastfeed.chat.account import Account, Reason
from fastfeed.chat.conversation import REASONING, Conversation
from fastfeed.chat.marking import TOOLS, Part
from fastfeed.chat.template import Layout, Template

READ = {"role", "content", "tool_calls", "weight"}
LINKS = {("tool", "tool_call_id"), ("tool", "name")}  # to a call; most templates go by the order instead

NO_QUESTION = Reason("answer", "come before any other turn, and are not learnt", is_expected=True)
EMPTY = Reason("answer", "are empty, and are not learnt", is_expected=True)
EARLIER_REASONING = Reason(
    "answer", "lose their reasoning, since the chat template drops it from earlier turns", is_expected=True
)
LOST_REASONING = Reason("answer", "reason first, and their reasoning is left out by the model's chat template")
LOST_ARGUMENT = Reason("tool call", "have an argument that the model's chat template leaves out")
OTHER_MARKS = Reason(
    "conversation",
    "are masked otherwise by the chat template's own generation marks, which are not followed",
    "`fastfeed show` prints what is learnt, and an answer with `weight` 0 is not",
)


class Omissions:
    def __init__(self, template: Template, account: Account) -> None:
        self._template = template
        self._account = account
        self._is_read: dict[tuple[str, str, str], bool] = {}  # by the template's source, the role and the field

    def count(self, conversation: Conversation, layout: Layout) -> None:
        self._count_text(conversation, layout)
        self._count_fields(conversation, layout)
        learnt = set(conversation.learnt())
        for at in conversation.answers():
            if at not in learnt and conversation.messages[at].get("weight") != 0:
                self._account.add(EMPTY if at else NO_QUESTION, conversation.place)
        if _generation_marks_differ(conversation, layout, learnt):
            self._account.add(OTHER_MARKS, conversation.place)
        if layout.added_stop:
            text = f"get {layout.added_stop} after their last answer, since the chat template puts no stop there"
            self._account.add(Reason("conversation", text, is_expected=True), conversation.place)

    def _count_text(self, conversation: Conversation, layout: Layout) -> None:
        pieces = layout.marked.pieces
        shown = {mark.piece for mark in layout.marked.marks}
        if len(shown) == len(pieces):
            return
        messages = conversation.messages
        with_reasoning = {pieces[number].turn for number in shown if pieces[number].part is Part.REASONING}
        last = max(conversation.answers(), default=None)
        for turn, part in dict.fromkeys(piece for number, piece in enumerate(pieces) if number not in shown):
            if turn == TOOLS:
                reason = Reason("conversation", "have a tool's description that the model's chat template leaves out")
            elif part is Part.REASONING and turn not in with_reasoning:
                reason = LOST_REASONING if turn == last else EARLIER_REASONING
            elif part is Part.TEXT and messages[turn]["content"]:
                reason = Reason(f"{messages[turn]['role']} turn", "have text that the model's chat template leaves out")
            elif part is Part.ARGUMENT:
                reason = LOST_ARGUMENT
            else:
                continue
            self._account.add(reason, conversation.place)

    def _count_fields(self, conversation: Conversation, layout: Layout) -> None:
        turns = collections.Counter(
            (message["role"], field)
            for message in conversation.messages
            for field, value in message.items()
            if field not in READ and not _is_blank_or_reasoning(message["role"], field, value)
        )
        for (role, field), count in turns.items():
            if not self._reads(conversation, layout, role, field):
                text = f"have the field {field!r}, which is not read"
                cure = "" if (role, field) in LINKS else "put what the model should read into `content`"
                reason = Reason(f"{role} turn", text, cure, is_expected=not cure)
                self._account.add(reason, conversation.place, count)

    def _reads(self, conversation: Conversation, layout: Layout, role: str, field: str) -> bool:
        """Whether the text changes without the field, in the first conversation that has it."""
        renderer = self._template.renderer
        source = renderer.source(conversation)
        key = source, role, field
        if key not in self._is_read:
            self._is_read[key] = bool(re.search(rf"\b{re.escape(str(field))}\b", source))
            if self._is_read[key]:
                messages = [
                    {name: value for name, value in message.items() if (message["role"], name) != (role, field)}
                    for message in conversation.messages
                ]
                try:
                    text = renderer.render(conversation._replace(messages=messages))
                except ValueError:
                    return True
                self._is_read[key] = text + layout.added_stop != layout.text
        return self._is_read[key]


def _is_blank_or_reasoning(role: str, field: str, value: object) -> bool:
    if isinstance(value, str) and role == "assistant" and field in REASONING:
        return True
    return isinstance(value, str | list | dict) and not value


def _generation_marks_differ(conversation: Conversation, layout: Layout, learnt: set[int]) -> bool:
    """As a second opinion on whose text is learnt. Where a header or a line end belongs, templates disagree."""
    unlearnt = set(conversation.answers()) - learnt  # marks cannot know of weights
    for mark in layout.marked.marks:
        turn, part = layout.marked.pieces[mark.piece]
        if mark.is_in_generation is None:
            return False
        if part is not Part.CALL and turn not in unlearnt and mark.is_in_generation != (turn in learnt):
            return True
    return False
