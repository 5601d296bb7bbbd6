"""Count what the rendered text does not show of a conversation, and what the model will not learn from it."""

from collections.abc import Iterator

from fastfeed.chat.conversation import REASONING, Account, Message, Reason
from fastfeed.chat.masking import TOOLS, MaskedText
from fastfeed.chat.template import Template

KNOWN_FIELDS = {"role", "content", "tool_calls", "weight"}
LINK_FIELDS = ("tool_call_id", "name")  # these pair a result with its call, which most templates do by their order

NOT_LEARNT = Reason("answer", "are empty or come before any other turn, and are not learnt", is_expected=True)
EARLIER_REASONING = Reason(
    "answer", "lose their reasoning, since the chat template drops it from earlier turns", is_expected=True
)
LOST_REASONING = Reason("answer", "reason first, and their reasoning is left out by the model's chat template")
LOST_TEXT = Reason("text", "are left out by the model's chat template")
UNREAD_FIELD = Reason(
    "conversation", "have fields in their turns that are not read", "put what the model should read into `content`"
)
OTHER_MASK = Reason(
    "conversation",
    "are masked differently by the chat template's own generation marks, which are not followed",
    "`fastfeed show` prints what is learnt, and an answer with `weight` 0 is not",
)
ADDED_STOP = Reason("conversation", "get a stop that the chat template omits at their end", is_expected=True)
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
        messages, place, answers = conversation.messages, conversation.place, conversation.answers()
        for turn, kind in masked.dropped:
            if turn == TOOLS:
                self._account.add(LOST_TEXT, place, names=["tool description"])
            elif kind == "reasoning":
                self._account.add(LOST_REASONING if turn == answers[-1] else EARLIER_REASONING, place)
            elif kind == "argument" or (kind == "content" and messages[turn]["content"]):
                self._account.add(LOST_TEXT, place, names=[f"{messages[turn]['role']} {kind}"])
        fields = {(message["role"], field) for message in messages for field in _other_fields(message)}
        if unread := [field for role, field in fields if not self._shows_field(masked, role, field)]:
            self._account.add(UNREAD_FIELD, place, names=unread)
        weighted = [at for at in answers if messages[at].get("weight") != 0]
        self._account.add(NOT_LEARNT, place, len(weighted) - len(conversation.learnt()))
        if masked.contradicts_template:
            self._account.add(OTHER_MASK, place)
        if masked.added_stop:
            self._account.add(ADDED_STOP, place, names=[masked.added_stop])
        if masked.spans:
            self._check_last_answer(masked)

    def _shows_field(self, masked: MaskedText, role: str, field: str) -> bool:
        """Returns whether the text changes without the field. Only the first conversation that has it is tried."""
        renderer, conversation = self._template.renderer, masked.conversation
        key = renderer.source(conversation), role, field
        if key not in self._shown_fields:
            messages = [
                {name: value for name, value in message.items() if (message["role"], name) != (role, field)}
                for message in conversation.messages
            ]
            try:
                text = renderer.render(conversation._replace(messages=messages))
            except ValueError:  # the template needs the field
                text = ""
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


def _other_fields(message: Message) -> Iterator[str]:
    """Yields the fields that are not empty, and of which only the template can tell whether they are read."""
    for field in message.keys() - KNOWN_FIELDS:
        value = message[field]
        is_reasoning = message["role"] == "assistant" and field in REASONING and isinstance(value, str)
        is_link = message["role"] == "tool" and field in LINK_FIELDS
        if not (is_reasoning or is_link or value in ("", [], {})):
            yield field
