"""Records as release 67afed9 found, recognised and read them."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TextIO

import numpy as np

from fastfeed.source.files.formats import delimited
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text.chat.conversation import Conversation, Message
from fastfeed.source.text.chat.records import Kind
from fastfeed.source.text.passages import Record, by_plain_name, text_columns

LOOKS_LIKE_JSON = re.compile(r'\s*\{\s*"[^"\n]*"\s*:.*(\}[ \t]*(\n|$)|.{4096})')
LIST_OF_TURNS = re.compile(r'\s*\[\{ ?"(role|from)": ?"(system|user|human)"[^\n]*(\]\s*(\n\[|$)|.{4096})')
TURNS_AS_JSON = re.compile(r'\[\s*\{\s*"(role|from|content)"\s*:')
TURN_LISTS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "question", "prompt")
ANSWERS = ("output", "response", "answer", "completion")
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bot", "model", "function_call"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
}
ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
OF_A_TURN = ("role", "from", "content", "value", "tool_calls", "function_call")


def in_text(file: TextIO, suffix: str, options: ReadOptions, reading: Reading) -> Iterator[Record] | None:
    if suffix in delimited.DELIMITERS:
        header = delimited.find_header(file, suffix, options, _is_layout)
        return delimited.records(file, suffix, options, reading, header)
    start = file.read(1 << 16)
    file.seek(0)
    if suffix not in (".json", ".jsonl", ".ndjson") and not LOOKS_LIKE_JSON.match(start):
        return None
    if start.lstrip().startswith("[") and not LIST_OF_TURNS.match(start):
        return ((f"item {at}", record) for at, record in enumerate(json.load(file)))
    lines = (text.strip("\ufeff\x1a \t\n") for text in iter(lambda: file.readline(1 << 26), ""))
    return ((f"line {line}", json.loads(text)) for line, text in zip(itertools.count(1), lines) if text)


def kind_of(record: Any) -> Kind | None:
    if isinstance(record, list):
        return Kind.CHATS if record and isinstance(record[0], Mapping) and {"role", "from"} & record[0].keys() else None
    if not isinstance(record, Mapping) or "input_ids" in record or not _is_layout(record):
        return None
    first, *others = record.values()
    if type(first) is str and not others and not first.lstrip().startswith("["):
        return None
    texts = text_columns(record, None)
    if not texts or not all(isinstance(record[name], str) for name in texts):
        return Kind.CHATS
    return Kind.PROMPTS if len(texts) == 2 else Kind.TEXT_AND_CHATS


def conversation_of(record: Any, place: str) -> Conversation:
    try:
        return _conversation({"messages": record} if isinstance(record, list) else record, place)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(
            f"{place} cannot be read by the rules that the run began with; resume with the data as it was"
        ) from error


def _is_layout(names: Iterable[Any]) -> bool:
    known = by_plain_name(names).keys()
    return bool(known & set(TURN_LISTS) or (known & set(QUESTIONS) and known & set(ANSWERS)))


def _conversation(record: Mapping[Any, Any], place: str) -> Conversation:
    fields = {name: record[key] for name, key in by_plain_name(record).items() if not _is_missing(record[key])}

    def first(*names: str) -> Any:
        return next((fields[name] for name in names if name in fields), None)

    first_learnt = 0
    if (turns := first(*TURN_LISTS)) is not None:
        messages = _messages(turns)
    else:
        messages = _history(first("history")) + _question(first(*QUESTIONS), first("input", "context"))
        answer = first(*ANSWERS)
        first_learnt = len(messages) if _are_turns(answer) else 0
        messages += _messages(answer) if _are_turns(answer) else [_turn("assistant", answer)]
    if messages and messages[0]["role"] != "system" and (system := first("system", "system_prompt")) is not None:
        messages.insert(0, _turn("system", system))
        first_learnt += first_learnt > 0
    return Conversation(messages, place, _tools(_parsed(_without_nulls(first("tools", "functions")))), first_learnt)


def _question(question: Any, context: Any) -> list[Message]:
    if _are_turns(question):
        return _messages(question)
    text = "\n\n".join(part for part in map(_text, (question, context)) if part.strip())
    return [_turn("user", text)] if text else []


def _history(history: Any) -> list[Message]:
    pairs = _parsed(history) or []
    return [_turn(role, text) for pair in pairs for role, text in zip(("user", "assistant"), pair, strict=True)]


def _messages(turns: Any) -> list[Message]:
    return [_message(turn) for turn in _parsed(turns)]


def _message(turn: Mapping[str, Any]) -> Message:
    speaker = str(turn.get("role") or turn.get("from")).strip().lower()
    content = turn["value"] if turn.get("content") is None and "value" in turn else turn.get("content")
    calls = next((turn[name] for name in ("tool_calls", "function_call") if not _is_missing(turn.get(name))), None)
    if speaker == "function_call":
        content, calls = None, content
    message = _turn(ROLE_OF[speaker], content)
    message |= {name: value for name, value in turn.items() if name not in OF_A_TURN and value is not None}
    calls = _parsed(calls)
    if calls is not None and len(calls):
        message["tool_calls"] = [_call(call) for call in (calls if _is_list(calls) else [calls])]
    return message


def _call(call: Any) -> dict[str, Any]:
    function = call.get("function", call)
    arguments = _parsed(_without_nulls(function.get("arguments")) or {})
    identifier = {"id": call["id"]} if call.get("id") else {}
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}} | identifier


def _tools(tools: Any) -> list[Any] | None:
    if tools is None or not len(tools):
        return None
    listed = tools if _is_list(tools) else [tools]
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in listed]


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": _text(content)}


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, int | float):
        return str(content)
    return "".join(part["text"] if isinstance(part, Mapping) else part for part in content)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_nulls(each) for name, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if _is_list(value) else value


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value) or (isinstance(value, str) and not value)


def _are_turns(value: Any) -> bool:
    return _is_list(value) or (isinstance(value, str) and bool(TURNS_AS_JSON.match(value)))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray)


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value
