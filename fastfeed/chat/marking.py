"""Find where each turn's own text stands in a rendered chat.

Templates trim, escape, move and drop text, so it cannot be searched for. Instead the chat is rendered again with a
numbered mark at both ends of each text. If that gives the same chat once the marks are removed, their places are exact.
"""

import itertools
import re
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

from fastfeed.chat.conversation import REASONING, Conversation, Message
from fastfeed.chat.rendering import Renderer

TOOLS = -1  # stands for a turn's number, in the marks of the list of tools
THOUGHT_TAGS = re.compile(r"(</?think>)")
GENERATION_TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")
# A template may test how a text begins or ends, as in `<tool_response>` and `/nothink`.
LEADING_TAG = re.compile(r"\s*(?:<[^<>\n]{1,40}>\s*)?")
TRAILING_TAG = re.compile(r"(?:<[^<>\n]{1,40}>|/\w{1,12})$")
LONGEST_TAG = 42


class Part(Enum):
    TEXT = "text"
    REASONING = "reasoning"
    CALL = "call"  # its name
    ARGUMENT = "argument"


class Piece(NamedTuple):
    """One text of one turn."""

    turn: int
    part: Part


class Mark(NamedTuple):
    position: int  # in the text without marks
    piece: int  # its number
    is_in_generation: bool | None  # whether the template's own generation marks enclose it, if it has any


class Marked(NamedTuple):
    pieces: list[Piece]
    marks: list[Mark]  # in the order of the text


def marked(renderer: Renderer, conversation: Conversation, text: str) -> Marked | None:
    """None if the template treats marked text differently."""
    stem = next(stem for size in itertools.count() if (stem := f"zq{'j' * size}x") not in text)
    source = renderer.source(conversation)
    with_generation = GENERATION_TAG.sub(rf"{{%\1 if true %}}{stem}{stem}{{% endif \2%}}", source)
    for trial_source, is_careful in itertools.product(dict.fromkeys([with_generation, source]), (False, True)):
        marker = _Marker(stem, is_careful)
        try:
            parts = renderer.render(marker.conversation(conversation), trial_source).split(stem)
        except ValueError:
            continue
        if "".join(parts[::2]) == text:
            return Marked(marker.pieces, _marks(parts, has_generation=trial_source != source))
    return None


def _marks(parts: list[str], has_generation: bool) -> list[Mark]:
    """`parts` are text and a mark's number in turn. A generation tag has no number."""
    marks = []
    is_inside = False if has_generation else None
    for position, number in zip(itertools.accumulate(map(len, parts[::2])), parts[1::2], strict=False):
        if number:
            marks.append(Mark(position, int(number), is_inside))
        else:
            is_inside = not is_inside
    return marks


class _Marker:
    def __init__(self, stem: str, is_careful: bool) -> None:
        """The careful one marks no empty text and no tool, and leaves a tag at a text's edge outside of the marks."""
        self._stem = stem
        self._is_careful = is_careful
        self.pieces: list[Piece] = []

    def conversation(self, conversation: Conversation) -> Conversation:
        messages = [self._message(message, turn) for turn, message in enumerate(conversation.messages)]
        tools = conversation.tools
        if tools and not self._is_careful:
            tools = [self._tool(tool) for tool in tools]
        return conversation._replace(messages=messages, tools=tools)

    def _message(self, message: Message, turn: int) -> Message:
        content = message["content"]
        if message["role"] != "assistant":
            return message | {"content": self._text(content, Piece(turn, Part.TEXT), even_empty=not self._is_careful)}
        thought, closing, answer = content.rpartition("</think>")
        content = self._around_tags(thought, Piece(turn, Part.REASONING)) + closing if closing else ""
        message = message | {"content": content + self._around_tags(answer, Piece(turn, Part.TEXT))}
        for field in REASONING:
            if isinstance(message.get(field), str):
                message[field] = self._text(message[field], Piece(turn, Part.REASONING))
        if "tool_calls" in message:
            message["tool_calls"] = [self._call(call, turn) for call in message["tool_calls"]]
        return message

    def _around_tags(self, text: str, piece: Piece) -> str:
        if "think>" not in text:
            return self._text(text, piece)
        parts = THOUGHT_TAGS.split(text)
        return "".join(part if at % 2 else self._text(part, piece) for at, part in enumerate(parts))

    def _call(self, call: dict[str, Any], turn: int) -> dict[str, Any]:
        function = call["function"]
        name = self._text(str(function["name"]), Piece(turn, Part.CALL))
        return call | {"function": function | {"name": name, "arguments": self._value(function["arguments"], turn)}}

    def _value(self, value: Any, turn: int) -> Any:
        if isinstance(value, Mapping):
            return {name: self._value(each, turn) for name, each in value.items()}
        if isinstance(value, list):
            return [self._value(each, turn) for each in value]
        return self._text(value, Piece(turn, Part.ARGUMENT)) if isinstance(value, str) else value

    def _tool(self, tool: Any) -> Any:
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("description"), str)):
            return tool
        description = self._text(function["description"], Piece(TOOLS, Part.TEXT))
        return {**tool, "function": {**function, "description": description}}

    def _text(self, text: str, piece: Piece, even_empty: bool = False) -> str:
        """The marks stand inside the white space, which a template may trim."""
        start, stop = len(text) - len(text.lstrip()), len(text.rstrip())
        if not stop:
            if text or not even_empty:
                return text
        elif self._is_careful:
            start, stop = _inside_tags(text, start, stop)
        mark = f"{self._stem}{len(self.pieces)}{self._stem}"
        self.pieces.append(piece)
        return f"{text[:start]}{mark}{text[start:stop]}{mark}{text[stop:]}"


def _inside_tags(text: str, start: int, stop: int) -> tuple[int, int]:
    leading = LEADING_TAG.match(text)
    trailing = TRAILING_TAG.search(text, max(stop - LONGEST_TAG, 0), stop)
    inner = leading.end() if leading else start, len(text[: trailing.start()].rstrip()) if trailing else stop
    return inner if inner[0] < inner[1] else (start, stop)
