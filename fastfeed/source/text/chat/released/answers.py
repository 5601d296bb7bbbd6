"""How the release found the answers in a rendered chat.

Templates trim answers, and rewrite earlier turns, so a chat's text does not begin with that of a shorter one. Instead
the same chat is rendered again with a marker in place of an answer, which shows what surrounds it.
"""

import os

from fastfeed.source.text.chat.conversation import Conversation, Message
from fastfeed.source.text.chat.released.template import MARKER, ReleasedTemplate

Span = tuple[int, int]

LONGEST_OPENING = 32  # characters
MARKED: Message = {"role": "assistant", "content": MARKER}


def learnt_spans(template: ReleasedTemplate, conversation: Conversation, text: str) -> list[Span]:
    """The characters of each learnt answer in `text`, with its end of turn."""
    spans = _all_at_once(template, conversation, text) or {}
    found = [spans.get(at) or _alone(template, conversation, at, text) for at in conversation.learnt()]
    calls = ["tool_calls" in conversation.messages[at] for at in conversation.learnt()]
    return [(start, _turn_end(template, text, end, call)) for (start, end), call in zip(found, calls, strict=True)]


def _with(conversation: Conversation, changes: dict[int, Message]) -> Conversation:
    messages = [changes.get(at, message) for at, message in enumerate(conversation.messages)]
    return conversation._replace(messages=messages)


def _all_at_once(template: ReleasedTemplate, conversation: Conversation, text: str) -> dict[int, Span] | None:
    """For answers that stand in the text as they were given, or trimmed. None if any does not."""
    plain = [at for at in conversation.answers() if conversation.messages[at].keys() <= {"role", "content", "weight"}]
    first, *surroundings = template.render(_with(conversation, dict.fromkeys(plain, MARKED))).split(MARKER)
    if len(surroundings) != len(plain) or not text.startswith(first):
        return None
    spans = {}
    start = len(first)
    for at, after in zip(plain, surroundings, strict=True):
        given = conversation.messages[at]["content"]
        forms = given, given.strip(), given.lstrip(), given.rstrip()
        shown = next((form for form in forms if text.startswith(form + after, start)), None)
        if shown is None:
            return None
        spans[at] = start, start + len(shown)
        start += len(shown) + len(after)
    return spans


def _alone(template: ReleasedTemplate, conversation: Conversation, at: int, text: str) -> Span:
    """The stretch of the text that changes when only this answer does."""
    message = conversation.messages[at]
    marked = MARKED
    if "tool_calls" in message:  # later turns may depend on the calls, so they stay, and only their arguments change
        calls = [
            call | {"function": call["function"] | {"arguments": {MARKER: MARKER}}} for call in message["tool_calls"]
        ]
        marked = message | {"tool_calls": calls}
    other = template.render(_with(conversation, {at: marked}))
    end = len(text) - _shared(text[::-1], other[::-1])
    start = _shared(text, other)
    if "tool_calls" in message:
        start = min(start, _start_of_calls(template, conversation, at, text))
    return _start_of(message["content"].lstrip(), text, start), max(start, end)


def _start_of(answer: str, text: str, parting: int) -> int:
    """The template's own text may begin as the answer does, as an empty <think> block and a full one do."""
    for size in range(min(len(answer) - 1, parting, LONGEST_OPENING), 0, -1):
        if text.startswith(answer[: size + 1], parting - size):
            return parting - size
    return parting


def _start_of_calls(template: ReleasedTemplate, conversation: Conversation, at: int, text: str) -> int:
    """Where the text parts from one with a plain answer. A template may refuse the results that then have no call."""
    plain = _with(conversation, {at: MARKED})
    try:
        return _shared(text, template.render(plain))
    except ValueError:
        return _shared(text, template.render(plain._replace(messages=plain.messages[: at + 1])))


def _shared(text: str, other: str) -> int:
    return len(os.path.commonprefix([text, other]))  # noqa: RUF071 (these are no paths)


def _turn_end(template: ReleasedTemplate, text: str, end: int, is_call: bool) -> int:
    """Some templates end a last turn, an earlier one and a tool call each with another token."""
    usual = template.end_of_turn
    if is_call:  # closing brackets and tags come first
        special = template.tokens.special.search(text, end)
        ends = [special.end()] if special else []
        ends += [text.find(usual, end) + len(usual)] if usual.strip() and usual in text[end:] else []
        return min(ends, default=end)
    if usual and text.startswith(usual, end):
        return end + len(usual)
    gap = len(text[end : end + 4]) - len(text[end : end + 4].lstrip())
    control = template.tokens.added.match(text, end + gap)
    return control.end() if control else end
