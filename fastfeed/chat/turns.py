"""Convert turns, as OpenAI, ShareGPT, Anthropic, Gemini and ms-swift write them, into a chat template's messages."""

import contextlib
import itertools
import re
from collections.abc import Mapping
from typing import Any

from fastfeed.chat import calls, parts
from fastfeed.chat.conversation import REASONING, Message, Reason
from fastfeed.chat.fields import Fields, Origin, as_list, parsed, plain_copy, shown
from fastfeed.chat.parts import SPEAKERS, Part
from fastfeed.source.text.values import as_bool, by_plain_name, first_of, is_list, is_number, plain_name

CALLERS = ("function_call", "tool_call", "tool_calls")  # speakers whose whole turn is tool calls
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bard", "bot", "model", "ai", *CALLERS),
    "tool": ("tool", "observation", "function", "function_response", "ipython", "tool_response", "tool_result"),
}
ROLE_OF = {name: role for role, names in ROLES.items() for name in names}
CONTENTS = ("content", "value", "parts")
CALLS = ("tool_calls", "toolcalls", "function_calls", "function_call", "tool_call")
# In OpenAI's Responses API, a call, its result and reasoning are items of their own, with a type and no role.
SPEAKER_OF_ITEM = {"function_call": "function_call", "function_call_output": "tool", "reasoning": "assistant"}
BEGINS_AS_TURNS = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""", re.IGNORECASE)
THOUGHT_BEFORE_CALLS = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
WEIGHTS = (
    *("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "step_loss_mask", "compute_loss"),
    *("train", "training", "trainable", "learn"),
)
MASKS = ("masked", "is_masked", "no_loss", "ignore_loss", "skip_loss")  # these are true where a weight is 0

MARKED = Reason("answer", "are marked not to be learnt, and are only context", is_expected=True)
REASONS_TWICE = Reason("answer", "have thinking parts beside `reasoning_content`, and only the field is read")


def role_of(turn: Mapping[Any, Any]) -> str | None:
    speaker = first_of(turn, SPEAKERS)
    return ROLE_OF.get(plain_name(speaker)) if isinstance(speaker, str) else None


def content_of(turn: Mapping[Any, Any]) -> Any:
    return first_of(turn, CONTENTS)


def is_turn(value: Any) -> bool:
    """Tell whether a value has a known speaker, and a field for what is said."""
    if not isinstance(value, Mapping) or role_of(value) is None:
        return False
    return not by_plain_name(value).keys().isdisjoint((*CONTENTS, *CALLS))


def are_turns(value: Any) -> bool:
    """Tell whether a value is a list that begins with a turn."""
    return is_list(value) and len(value) > 0 and is_turn(value[0])


def holds_turns(value: Any) -> bool:
    """Tell turns, even faulty ones, from text and its parts: the first of them has a field for its speaker."""
    first = value[0] if is_list(value) and len(value) else value
    if isinstance(first, str):
        return is_list(value) and spelt_by(first) is not None
    return isinstance(first, Mapping) and not by_plain_name(first).keys().isdisjoint(SPEAKERS)


def spelt_by(text: str) -> list[Any] | None:
    """Parse a string that is turns as JSON or Python source. Any other string gives None."""
    if BEGINS_AS_TURNS.match(text):
        with contextlib.suppress(ValueError):
            listed = as_list(parsed(text, "the text"))
            return listed if all(map(is_turn, listed)) else None
    return None


def is_whole(value: Any) -> bool:
    """Tell whether an answer is a whole conversation, with its prompt, as in many preference pairs."""
    listed = (spelt_by(value) or []) if isinstance(value, str) else value
    return are_turns(listed) and role_of(listed[0]) != "assistant"


def messages_of(turns: Any, origin: Origin) -> list[Message]:
    messages: list[Message] = []
    for turn in _listed(turns, origin):
        speaker, found = _messages(turn, origin)
        if speaker in CALLERS and messages and _can_join(messages[-1], found[0]):
            messages[-1].setdefault("tool_calls", []).extend(found.pop(0).get("tool_calls", []))
        messages += found
    return messages


def _can_join(answer: Message, calling: Message) -> bool:
    """Tell whether a turn of calls belongs to the answer before it. It does unless they differ, as in their weight."""
    names = (answer.keys() - {"reasoning_content"}) | calling.keys()
    return all(answer.get(name) == calling.get(name) for name in names - {"content", "tool_calls"})


def _listed(given: Any, origin: Origin) -> list[Mapping[Any, Any]]:
    """Return turns as a list of mappings, however a table or a file has stored them."""
    what = f"{origin.place}'s messages"
    turns = parsed(given, what)
    if isinstance(turns, str):  # encoded twice
        turns = parsed(turns, what)
    if isinstance(turns, Mapping) and turns and all(map(is_list, turns.values())):  # a list for each field
        turns = [dict(zip(turns, row, strict=True)) for row in itertools.zip_longest(*turns.values())]
    listed = [
        parsed(turn, what) if isinstance(turn, str) and turn.lstrip().startswith("{") else turn
        for turn in as_list(turns)
    ]
    if not all(isinstance(turn, Mapping) for turn in listed):
        raise ValueError(f"{what} are {shown(turns)}; give a list of {{'role': ..., 'content': ...}}")
    return listed


def _messages(given: Mapping[Any, Any], origin: Origin) -> tuple[str, list[Message]]:
    """Return a turn's speaker and its messages. There are several if the turn holds the results of tools."""
    # Most turns are only a speaker and a text, and need no accounting.
    if len(given) == 2 and isinstance(text := given.get("content", given.get("value")), str):
        speaker = given.get("role", given.get("from"))
        if isinstance(speaker, str) and speaker in ROLE_OF and speaker not in CALLERS:
            return speaker, [{"role": ROLE_OF[speaker], "content": text}]
    turn = Fields(given, "turn", origin)
    if not turn.keys(*SPEAKERS) and (speaker := SPEAKER_OF_ITEM.get(str(given.get("type")))):
        return speaker, _joined(ROLE_OF[speaker], parts.parts_of([given], "assistant", origin))
    speaker = _take_speaker(turn, origin)
    role = ROLE_OF[speaker]
    is_marked_out = _is_marked_out(turn, role, origin)
    said = _take_parts(turn, speaker, origin)
    if not said and not by_plain_name(given).keys() & {*CONTENTS, *CALLS, *REASONING}:
        raise ValueError(f"{origin.place} has a turn with no `content` (only {list(given)}); put its text there")
    what = f"a turn of {origin.place}"
    others = plain_copy(turn.left, what, origin.is_arrow) | ({"weight": 0} if is_marked_out else {})
    messages = _joined(role, said)
    own = [message for message in messages if message["role"] == role] or messages
    for message in own:
        if "reasoning_content" in message.keys() & others.keys():
            origin.count(REASONS_TWICE)
        message |= others
    return speaker, messages


def _take_speaker(turn: Fields, origin: Origin) -> str:
    names = list(turn.left)
    speaker = turn.take(*SPEAKERS)
    if speaker is None and plain_name(turn.left.get("type")) in ROLE_OF:  # as LangChain has it
        speaker = turn.take("type")
    if speaker is None:
        raise ValueError(f"{origin.place} has a turn with no `role` (only {names}); give it one of {', '.join(ROLES)}")
    if not isinstance(speaker, str) or plain_name(speaker) not in ROLE_OF:
        raise ValueError(f"{origin.place} has a turn from {shown(speaker)}; rename it to one of {', '.join(ROLES)}")
    return plain_name(speaker)


def _take_parts(turn: Fields, speaker: str, origin: Origin) -> list[Part]:
    """Take a turn's content and its tool calls."""
    content = turn.take(*CONTENTS)
    called = turn.take(*CALLS)
    said = []
    if speaker in CALLERS and called is None:
        content, called = None, content
        if isinstance(called, str) and (thought := THOUGHT_BEFORE_CALLS.match(called)):
            said.append(Part("reasoning_content", thought[1].strip()))
            called = called[thought.end() :]
    said += parts.parts_of(content, ROLE_OF[speaker], origin)
    if called is not None:
        said.append(Part("tool_calls", calls.calls_in(called, origin)))
    if ROLE_OF[speaker] != "assistant" and any(part.kind == "tool_calls" and part.value for part in said):
        raise ValueError(f"{origin.place} has a tool call in a turn from {speaker!r}; move it to the assistant's turn")
    return said


def _joined(role: str, said: list[Part]) -> list[Message]:
    """Make a message of each tool result, and one of each run of other parts."""
    messages = []
    for are_results, stretch in itertools.groupby(said, lambda part: part.kind == "result"):
        found = list(stretch)
        messages += [part.value for part in found] if are_results else [_message(role, found)]
    return messages or [_message(role, [])]


def _message(role: str, said: list[Part]) -> Message:
    """Join adjacent texts directly, as chat templates do, and those around a call or a thought as paragraphs."""
    runs = itertools.groupby(said, lambda part: part.kind)
    texts = ["".join(part.value for part in run) for kind, run in runs if kind == "content"]
    message: Message = {"role": role, "content": "\n\n".join(filter(None, texts))}
    if thoughts := [part.value for part in said if part.kind == "reasoning_content" and part.value]:
        message["reasoning_content"] = "\n\n".join(thoughts)
    if called := [call for part in said if part.kind == "tool_calls" for call in part.value]:
        message["tool_calls"] = called
    return message


def _is_marked_out(turn: Fields, role: str, origin: Origin) -> bool:
    """Take a turn's `weight`, `masked` and the like, and tell whether any of them says not to learn it."""
    weights = {key: _weight(turn.left.pop(key)) for key in turn.keys(*WEIGHTS)}
    for key in turn.keys(*MASKS):
        mask = _weight(turn.left.pop(key))
        weights[key] = 1 - mask if mask in (0, 1) else None
    if any(weight is not None and weight <= 0 for weight in weights.values()):
        if role == "assistant":
            origin.count(MARKED)
        return role == "assistant"
    for key, weight in weights.items():
        if role != "assistant":
            origin.count(
                Reason(f"{role} turn", f"ask by {key!r} to be learnt, but only answers are", "remove the mark")
            )
        elif weight != 1:
            text = f"have a {key!r} that is neither 0 nor 1, such as 0.5, and are learnt in full"
            origin.count(Reason("answer", text, "make it 0 or 1"))
    return False


def _weight(mark: Any) -> float | None:
    if (truth := as_bool(mark)) is not None:
        return float(truth)
    if isinstance(mark, str) or is_number(mark):
        with contextlib.suppress(ValueError, OverflowError):
            return float(mark)
    return None
