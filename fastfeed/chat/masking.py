"""Find the characters of a rendered conversation that are learnt, and check them against three rules.

1. Nothing of a user's, system or tool turn is learnt: a span lies between the texts of the turns around it.
2. Every answer is learnt through to a stop, and never with one that does not stop generation.
3. A span begins where the template's prefix for an answer ends.

Templates trim, escape, move and drop text, so a message cannot be found by searching for it. Instead the conversation
is rendered a second time, with a numbered sentinel at both ends of each text. If removing the sentinels gives the first
rendering, their positions are exact.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from fastfeed.chat.conversation import REASONING, Conversation, Message
from fastfeed.chat.probing import Delimiters
from fastfeed.chat.rendering import Renderer

TOOLS = -1  # stands for a turn's index where a text belongs to the list of tools
THINK_TAG = re.compile(r"(</?think>)")
GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
# A template may test how a text begins or ends, as for `<tool_response>` and `/nothink`.
LEADING_TAG = re.compile(r"\s*(?:<[^<>\n]{1,40}>\s*)?")
TRAILING_TAG = re.compile(r"(?:<[^<>\n]{1,40}>|/\w{1,12})$")
MAX_TAG_LENGTH = 42

Kind = Literal["content", "reasoning", "call name", "argument"]
Piece = tuple[int, Kind]  # one text of a conversation: the index of its turn, and what it is there


class WrongMask(ValueError):
    """The mask fails a check. The message completes the sentence "conversations are left out, since ..."."""


class Span(NamedTuple):
    """A range of characters that is learnt."""

    turn: int
    start: int
    stop: int


class MaskedText(NamedTuple):
    conversation: Conversation
    text: str
    spans: list[Span]
    added_stop: str  # what was appended to `text`, if the template leaves the last turn open
    dropped: list[Piece]  # the texts that the template does not show
    has_reasoning: bool  # whether the last learnt answer shows reasoning
    contradicts_template: bool  # whether the template's {% generation %} tags would learn other texts


class _Sentinel(NamedTuple):
    position: int  # in the text without sentinels
    turn: int
    kind: Kind
    is_generated: bool | None  # whether {% generation %} tags enclose it; None if the template has none


class _Extent(NamedTuple):
    """Where a turn's texts stand. A turn has several extents if the template puts tool results between them."""

    turn: int
    start: int
    stop: int
    ends_in_call: bool


def mask(conversation: Conversation, renderer: Renderer, delimiters: Delimiters) -> MaskedText:
    """Renders the conversation and finds its learnt spans. Raises WrongMask if they are not certain."""
    text = renderer.render(conversation)
    sentinels, dropped = _locate(conversation, renderer, text)
    learnt = set(conversation.learnt())
    # A template may drop reasoning, or the text beside a tool call, and that is only counted.
    if any(turn in learnt and kind == "call name" for turn, kind in dropped):
        raise WrongMask("the chat template leaves out one of their tool calls")
    if learnt - {sentinel.turn for sentinel in sentinels}:
        raise WrongMask("the chat template leaves out one of their answers")
    spans, added_stop = _learnt_spans(conversation, text, _extents(sentinels), learnt, delimiters)

    reasoning_turns = {sentinel.turn for sentinel in sentinels if sentinel.kind == "reasoning"}
    dropped = [(turn, kind) for turn, kind in dropped if not (kind == "reasoning" and turn in reasoning_turns)]
    has_reasoning = bool(spans) and spans[-1].turn in reasoning_turns
    contradicts = _contradicts_generation_tags(conversation, sentinels, learnt)
    return MaskedText(conversation, text + added_stop, spans, added_stop, dropped, has_reasoning, contradicts)


def _locate(conversation: Conversation, renderer: Renderer, text: str) -> tuple[list[_Sentinel], list[Piece]]:
    """Returns the sentinels in the order of `text`, and the pieces that it lacks."""
    fence = next(fence for size in itertools.count() if (fence := f"zq{'j' * size}x") not in text)
    plain = renderer.source(conversation)
    with_tags_shown = GENERATION_TAG.sub(rf"{{%\1 if true %}}{fence}{fence}{{% endif \2%}}", plain)
    for source, is_cautious in itertools.product(dict.fromkeys([with_tags_shown, plain]), (False, True)):
        writer = _SentinelWriter(fence, is_cautious)
        try:
            parts = renderer.render(writer.conversation(conversation), source).split(fence)
        except ValueError:
            continue
        if "".join(parts[::2]) == text:
            return _read_sentinels(parts, writer.pieces, has_generation_tags=source != plain)
    raise WrongMask("the chat template rewrites their text, so that answers cannot be told from prompts")


def _read_sentinels(
    parts: list[str], pieces: list[Piece], has_generation_tags: bool
) -> tuple[list[_Sentinel], list[Piece]]:
    """`parts` alternates between text and a piece's number. A generation tag has an empty number."""
    sentinels = []
    times_seen = [0] * len(pieces)
    is_generated = False if has_generation_tags else None
    for position, number in zip(itertools.accumulate(map(len, parts[::2])), parts[1::2], strict=False):
        if not number:
            is_generated = not is_generated
            continue
        index = int(number)
        turn, kind = pieces[index]
        times_seen[index] += 1
        if times_seen[index] <= 2 or kind != "call name":  # a template may repeat the name above the call's result
            sentinels.append(_Sentinel(position, turn, kind, is_generated))
    return sentinels, list(dict.fromkeys(piece for piece, seen in zip(pieces, times_seen, strict=True) if not seen))


class _SentinelWriter:
    """Copies a conversation, with `{fence}{number}{fence}` at both ends of each text.

    The cautious mode is for templates that inspect the texts. It skips empty texts and the list of tools, and leaves a
    tag at a text's edge outside of the sentinels.
    """

    def __init__(self, fence: str, is_cautious: bool) -> None:
        self._fence = fence
        self._is_cautious = is_cautious
        self.pieces: list[Piece] = []  # indexed by the sentinels' numbers

    def conversation(self, conversation: Conversation) -> Conversation:
        messages = [self._message(message, turn) for turn, message in enumerate(conversation.messages)]
        tools = conversation.tools
        if tools and not self._is_cautious:
            tools = [self._tool(tool) for tool in tools]
        return conversation._replace(messages=messages, tools=tools)

    def _message(self, message: Message, turn: int) -> Message:
        content = message["content"]
        if message["role"] != "assistant":
            return message | {"content": self._text(content, (turn, "content"), even_empty=not self._is_cautious)}
        reasoning, closing_tag, answer = content.rpartition("</think>")
        content = self._between_think_tags(reasoning, (turn, "reasoning")) + closing_tag if closing_tag else ""
        message = message | {"content": content + self._between_think_tags(answer, (turn, "content"))}
        for field in REASONING:
            if isinstance(message.get(field), str):
                message[field] = self._text(message[field], (turn, "reasoning"))
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(call, turn) for call in message["tool_calls"]]
        return message

    def _between_think_tags(self, text: str, piece: Piece) -> str:
        if "think>" not in text:
            return self._text(text, piece)
        return "".join(part if at % 2 else self._text(part, piece) for at, part in enumerate(THINK_TAG.split(text)))

    def _call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        function = call["function"]
        name = self._text(str(function["name"]), (turn, "call name"))
        arguments = self._argument(function["arguments"], turn)
        return call | {"function": function | {"name": name, "arguments": arguments}}

    def _argument(self, value: Any, turn: int) -> Any:
        if isinstance(value, Mapping):
            return {name: self._argument(each, turn) for name, each in value.items()}
        if isinstance(value, list):
            return [self._argument(each, turn) for each in value]
        return self._text(value, (turn, "argument")) if isinstance(value, str) else value

    def _tool(self, tool: Any) -> Any:
        match tool:
            case {"function": {"description": str(description)} as function}:
                return {**tool, "function": {**function, "description": self._text(description, (TOOLS, "content"))}}
        return tool

    def _text(self, text: str, piece: Piece, even_empty: bool = False) -> str:
        """Puts the sentinels inside the text's outer whitespace, which a template may trim."""
        start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
        if not stop and (text or not even_empty):
            return text
        if self._is_cautious:
            start, stop = _inside_tags(text, start, stop)
        sentinel = f"{self._fence}{len(self.pieces)}{self._fence}"
        self.pieces.append(piece)
        return f"{text[:start]}{sentinel}{text[start:stop]}{sentinel}{text[stop:]}"


def _inside_tags(text: str, start: int, stop: int) -> tuple[int, int]:
    """Narrows the range to exclude a tag at either edge, unless nothing would be left."""
    leading = LEADING_TAG.match(text)
    trailing = TRAILING_TAG.search(text, max(stop - MAX_TAG_LENGTH, 0), stop)
    inner_start = leading.end() if leading else start
    inner_stop = len(text[: trailing.start()].rstrip()) if trailing else stop
    return (inner_start, inner_stop) if inner_start < inner_stop else (start, stop)


def _extents(sentinels: list[_Sentinel]) -> list[_Extent]:
    runs = (list(run) for _, run in itertools.groupby(sentinels, lambda sentinel: sentinel.turn))
    return [
        _Extent(run[0].turn, run[0].position, run[-1].position, run[-1].kind in ("call name", "argument"))
        for run in runs
    ]


def _learnt_spans(
    conversation: Conversation, text: str, extents: list[_Extent], learnt: set[int], delimiters: Delimiters
) -> tuple[list[Span], str]:
    """Returns the spans, and the stop to append to the text if the template leaves the last turn open."""
    spans: list[Span] = []
    added_stop = ""
    is_open = False  # whether the previous span runs on into this one
    for before, extent, after in zip([None, *extents], extents, [*extents[1:], None], strict=False):
        if extent.turn not in learnt:
            continue
        start = spans[-1].stop if spans else 0
        adjoins_previous = bool(spans) and (is_open or not text[start : extent.start].strip())
        if not adjoins_previous:
            start = max(start, _end_of_prefix(conversation, text, before, extent, delimiters))
        stop = _end_of_stop(text, extent, after.start if after else len(text), delimiters)
        is_open = False
        if stop is None:
            if after is not None and after.turn in learnt:  # the template joins two answers into one turn
                stop, is_open = extent.stop, True
            elif after is None and (added_stop := delimiters.missing_stop(extent.ends_in_call)):
                stop = len(text) + len(added_stop)
            elif not (extent.ends_in_call or delimiters.answer_stop.earlier):  # the template has no stops at all
                stop = extent.stop
            else:
                raise WrongMask("the chat template ends one of their answers with no stop token")
        elif text.endswith(delimiters.false_stop, extent.stop, stop):
            stop -= len(delimiters.false_stop)
        spans.append(Span(extent.turn, start, stop))
    return spans, added_stop


def _end_of_prefix(
    conversation: Conversation, text: str, before: _Extent | None, extent: _Extent, delimiters: Delimiters
) -> int:
    """Returns the position after the longest prefix that stands between the previous text and the answer's."""
    previous_turn = extent.turn - 1
    if before and before.turn > extent.turn:  # the answer goes on after the result of its own tool call
        previous_turn = before.turn
    gap_start = before.stop if before else 0
    gap = text[gap_start : extent.start]
    # If the previous turn is empty or not shown, the gap holds its delimiters too, so the last match is the answer's.
    find = gap.find if before and before.turn in (previous_turn, TOOLS) else gap.rfind
    for prefixes in delimiters.prefixes_after(conversation.messages[previous_turn]["role"]):
        if ends := [at + len(prefix) for prefix in prefixes if (at := find(prefix)) >= 0]:
            return gap_start + max(ends)
    raise WrongMask("the chat template begins one of their answers without its usual prompt")


def _end_of_stop(text: str, extent: _Extent, limit: int, delimiters: Delimiters) -> int | None:
    """Returns the position after the first stop that follows the answer's text, or None if a turn begins before it."""
    if (turn_start := delimiters.turn_start) and (at := text.find(turn_start, extent.stop, limit)) >= 0:
        limit = at + len(turn_start)
    stops = {*delimiters.answer_stop, *(delimiters.call_stop if extent.ends_in_call else ())} - {""}
    return min((at + len(stop) for stop in stops if (at := text.find(stop, extent.stop, limit)) >= 0), default=None)


def _contradicts_generation_tags(conversation: Conversation, sentinels: list[_Sentinel], learnt: set[int]) -> bool:
    """Compares only the turns' own texts, since templates disagree on whether headers and newlines are learnt."""
    if not sentinels or sentinels[0].is_generated is None:
        return False
    context_only = set(conversation.answers()) - learnt  # the tags cannot know of an answer's weight
    compared = (each for each in sentinels if each.kind != "call name" and each.turn not in context_only)
    return any(each.is_generated != (each.turn in learnt) for each in compared)
