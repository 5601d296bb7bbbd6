"""Read the content of a turn: text, or a list of parts that hold text, reasoning, tool calls and results."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from fastfeed.chat import calls
from fastfeed.chat.conversation import Message, Reason
from fastfeed.chat.fields import Fields, Origin, as_list, shown
from fastfeed.source.text.values import as_bool, by_plain_name, first_of, is_list, is_number, plain_name

TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
THINKING_TYPES = ("thinking", "reasoning", "thought", "think", "redacted_thinking")
CALL_TYPES = ("tool_use", "tool_call", "tool-call", "function_call", "function")
RESULT_TYPES = ("tool_result", "tool-result", "tool_response", "function_call_output")
MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video", "document", "file", "input_file")
SPEAKERS = ("role", "from")  # a turn has one of these fields, and a part does not
TEXTS = ("text", "content", "value", "refusal")
RESULT_WRAPPERS = ("functionresponse", "function_response", "toolresult")  # Gemini's and Bedrock's parts have no type
RESULTS = ("content", "response", "output", "result")

MISPLACED = Reason("part", "hold reasoning outside an answer, and are left out")


class Part(NamedTuple):
    """The value for one field of a message. A `result` is a whole message of its own, from a tool."""

    kind: Literal["content", "reasoning_content", "tool_calls", "result"]
    value: Any


def parts_of(content: Any, role: str, origin: Origin) -> list[Part]:
    if content is None:
        return []
    if isinstance(content, str) or is_number(content):  # an answer such as 42
        return [Part("content", origin.text(content))]
    if role == "tool" and not _are_parts(content):
        return [Part("content", _as_json(content, origin))]
    found = [_part(part, origin) for part in _listed(content, origin)]
    if role != "assistant":
        origin.account.add(MISPLACED, origin.place, sum(part.kind == "reasoning_content" for part in found))
        return [part for part in found if part.kind != "reasoning_content"]
    return found


def text_of(content: Any, origin: Origin) -> str:
    """Read content that may only be text, such as a system prompt."""
    if content is None or isinstance(content, str) or is_number(content):
        return "" if content is None else origin.text(content)
    return "".join(_text(part, origin) for part in _listed(content, origin))


def _listed(content: Any, origin: Origin) -> list[Any]:
    """Return content as a list of parts. Refuse several bare strings or turns, which joining would garble."""
    if isinstance(content, Mapping) and _are_parts(content):
        return [content]
    parts = list(content) if is_list(content) else [None]
    objects = [part for part in parts if not isinstance(part, str)]
    is_odd = not all(isinstance(part, Mapping) and first_of(part, SPEAKERS) is None for part in objects)
    if is_odd or len(parts) - len(objects) > 1:
        raise ValueError(
            f"{origin.place} holds {shown(content)} where text should be; "
            "give one string, or a list of parts such as {'type': 'text', 'text': ...}"
        )
    return parts


def _are_parts(content: Any) -> bool:
    """Tell parts from the arbitrary JSON that a tool may return."""
    return all(isinstance(part, Mapping) and _is_part(part) for part in as_list(content))


def _is_part(part: Mapping[Any, Any]) -> bool:
    names = {name: part[key] for name, key in by_plain_name(part).items() if part[key] is not None}
    kind = plain_name(names.pop("type", ""))
    if kind in TEXT_TYPES:
        return bool(names.keys() & set(TEXTS))
    return kind in (*RESULT_TYPES, *MEDIA_TYPES) or bool(names.keys() & set(RESULT_WRAPPERS))


def _part(given: Any, origin: Origin) -> Part:
    if isinstance(given, str):
        return Part("content", given)
    part = Fields(given, "part", origin)
    kind = plain_name(part.take("type") or "")
    if kind in CALL_TYPES or part.keys(*calls.WRAPPERS):
        return Part("tool_calls", calls.calls_in(given, origin))
    if kind in RESULT_TYPES or part.keys(*RESULT_WRAPPERS):
        return Part("result", _result(part, origin))
    flags = [key for key in part.keys("thought") if as_bool(part.left[key]) is not None]  # Gemini's way
    is_thought = True in [as_bool(part.left.pop(key)) for key in flags]
    if kind in THINKING_TYPES or is_thought or (not kind and part.keys("thinking")):
        reasoning = text_of(part.take(*THINKING_TYPES, *TEXTS, "summary"), origin)
        part.count_the_rest()
        return Part("reasoning_content", reasoning)
    return Part("content", _text(part.left | {"type": kind}, origin))


def _text(given: Any, origin: Origin) -> str:
    if isinstance(given, str):
        return given
    part = Fields(given, "part", origin)
    kind = plain_name(part.take("type") or "")
    text = part.take(*TEXTS)
    is_text = isinstance(text, str) or is_number(text) or (text is None and (kind or not part.left))
    if kind not in ("", *TEXT_TYPES) or not is_text:
        raise ValueError(
            f"{origin.place} has a part that is not text, such as an image ({kind or shown(given)}); "
            "remove those parts or records"
        )
    part.count_the_rest()
    return "" if text is None else origin.text(text)


def _result(part: Fields, origin: Origin) -> Message:
    """Make a tool's message of a part that holds its result."""
    if part.keys(*RESULT_WRAPPERS):
        wrapped = origin.value(part.take(*RESULT_WRAPPERS), "tool result")
        part.count_the_rest()
        part = Fields(wrapped if isinstance(wrapped, Mapping) else {"content": wrapped}, "part", origin)
    content = part.take(*RESULTS)
    is_text = content is None or isinstance(content, str) or _are_parts(content)
    message = {"role": "tool", "content": text_of(content, origin) if is_text else _as_json(content, origin)}
    for name, spellings in (("name", calls.NAMES), ("tool_call_id", calls.IDS)):
        if (value := part.take(*spellings)) is not None:
            message[name] = str(value)
    part.count_the_rest()
    return message


def _as_json(result: Any, origin: Origin) -> str:
    return json.dumps(origin.value(result, "tool result"), ensure_ascii=False, default=str)
