"""Find out how a chat template behaves, by rendering tiny conversations and looking for a known word in the result.

That tells which message format it expects, what it can show, and what it writes before and after an answer.
"""

import itertools
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from fastfeed.chat.conversation import REASONING, Conversation, Message
from fastfeed.chat.rendering import Renderer

NEEDLE = "zqsoughtqz"  # the known word; it has only letters, so that no escaping changes it
# The template variables with which an answer is requested: the default, without thinking, and with it.
THINKING_MODES: tuple[dict[str, Any], ...] = ({}, *({"enable_thinking": on, "thinking": on} for on in (False, True)))
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # looks like a control token, though the tokenizer may not have it as one


def turn(role: str, text: str, **fields: Any) -> Message:
    return {"role": role, "content": text, **fields}


QUESTION = turn("user", "a")
ANSWER = turn("assistant", "b")
NEEDLE_QUESTION = turn("user", NEEDLE)
NEEDLE_ANSWER = turn("assistant", NEEDLE)


def call_id(number: int) -> str:
    return f"call{number % 100_000:05}"  # Mistral's templates insist on nine letters and digits


def reasoned_answer(field: str, reasoning: str, answer: str) -> Message:
    """Returns an answer with its reasoning in `field`, which may be the content itself."""
    if field == "content":
        return turn("assistant", f"<think>\n{reasoning}\n</think>\n\n{answer}")
    return turn("assistant", answer, **{field: reasoning})


def _calls(*arguments: str, name: str = "f", first_id: int = 0) -> Message:
    """Returns an answer that makes one tool call for each argument."""
    calls = [
        {"type": "function", "id": call_id(number), "function": {"name": name, "arguments": {"a": argument}}}
        for number, argument in enumerate(arguments, first_id)
    ]
    return turn("assistant", "", tool_calls=calls)


def _result(text: str, name: str = "f", number: int = 0) -> Message:
    return turn("tool", text, name=name, tool_call_id=call_id(number))


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "description": "a", "parameters": parameters}}


def probe(renderer: Renderer, *messages: Message, tools: list[Any] | None = None, **variables: Any) -> str:
    """Returns the rendered text, or "" if the template refuses the messages both with a list of tools and without."""
    has_calls = any("tool_calls" in message for message in messages)
    choices = [[_tool("f")], None] if has_calls else [None, [_tool("f")]]
    for listed in [tools] if tools else choices:
        try:
            return renderer.render(Conversation(list(messages), "a probe", listed), **variables)
        except ValueError:
            continue
    return ""


def choose_format(renderer: Renderer) -> Renderer:
    """Returns the renderer with the first message format in which the template shows text, and then tool calls."""
    for candidate in (renderer, renderer._replace(content_as_parts=True)):
        if probe(candidate, NEEDLE_QUESTION, NEEDLE_ANSWER).count(NEEDLE) >= 2:
            renderer = candidate
            break
    else:
        if NEEDLE not in probe(renderer, QUESTION, NEEDLE_ANSWER):
            renderer.render(Conversation([QUESTION, ANSWER], "a question and its answer"))  # raises its own error
            raise ValueError("the tokenizer's chat template leaves out the assistant's text; give it another")
    for as_json, null_content in itertools.product((False, True), repeat=2):
        candidate = renderer._replace(arguments_as_json=as_json, null_content=null_content)
        text = probe(candidate, QUESTION, _calls(NEEDLE))
        if NEEDLE in text and str({"a": NEEDLE}) not in text:  # a dict that is printed bare is Python, not JSON
            return candidate
    return renderer


class Capabilities:
    """What the template can show."""

    def __init__(self, renderer: Renderer) -> None:
        def shows(*messages: Message, times: int = 1) -> bool:
            return probe(renderer, *messages).count(NEEDLE) >= times

        system = turn("system", NEEDLE)
        call = _calls(NEEDLE)
        call_with_long_id = call | {"tool_calls": [call["tool_calls"][0] | {"id": "call_with_a_long_id"}]}
        self.system = shows(system, QUESTION, ANSWER)
        self.answer_first = shows(NEEDLE_ANSWER, QUESTION, ANSWER)
        self.answer_after_system = shows(system, NEEDLE_ANSWER, QUESTION, ANSWER, times=2)
        self.tools = NEEDLE in probe(renderer, QUESTION, ANSWER, tools=[_tool(NEEDLE)])
        self.calls = shows(QUESTION, call)
        self.parallel_calls = shows(QUESTION, _calls(NEEDLE, NEEDLE), times=2)
        self.text_beside_calls = shows(QUESTION, call | {"content": "b"})
        self.any_call_id = shows(QUESTION, call_with_long_id)
        self.results = shows(QUESTION, _calls("a") if self.calls else ANSWER, _result(NEEDLE), ANSWER)
        self.reasoning_fields = [
            field for field in (*REASONING, "content") if shows(QUESTION, reasoned_answer(field, NEEDLE, "b"))
        ]


class Prefixes(NamedTuple):
    """What the template may write between a turn's text and the answer after it, in order of preference."""

    generation_prompts: set[str]  # one for each thinking mode
    in_history: set[str]  # for an answer that follows no generation prompt, such as a thinking model's earlier ones
    headers: set[str]  # only the role's header, for when the turn before ends in an unusual way


class Stop(NamedTuple):
    """What ends an answer: a token, or text if the template has no token for it."""

    last: str  # ends the conversation's last turn; it is empty if the template leaves that turn open
    earlier: str  # ends any other turn


class Delimiters:
    """What the template writes around an answer: a prefix before it, and a stop after it."""

    def __init__(self, renderer: Renderer, can: Capabilities, added_tokens: re.Pattern[str]) -> None:
        self._renderer = renderer
        self._can = can
        self._tokens = added_tokens
        self._token_or_tag = re.compile(f"{added_tokens.pattern}|{TAG}")
        self._prefixes: dict[str, Prefixes] = {}
        self.turn_start = self._find_turn_start()
        self.answer_stop = self._find_stop(NEEDLE_ANSWER, NEEDLE_QUESTION, [renderer.tokenizer.eos_token])
        self.call_stop = self.answer_stop
        if can.calls:
            reply = _result(NEEDLE) if can.results else NEEDLE_QUESTION
            between_calls = self._between_needles(QUESTION, _calls(NEEDLE, NEEDLE))
            self.call_stop = self._find_stop(_calls(NEEDLE), reply, list(self.answer_stop), between_calls)
        # gpt-oss ends an earlier answer with a token that also ends a thought. It would learn not to stop from that.
        earlier = self.answer_stop.earlier
        self.false_stop = earlier if added_tokens.fullmatch(earlier) and earlier not in self.generation_stops() else ""

    def prefixes_after(self, role: str) -> Prefixes:
        if role not in self._prefixes:
            self._prefixes[role] = self._find_prefixes(role)
        return self._prefixes[role]

    def missing_stop(self, is_call: bool) -> str:
        """Returns the stop for a last turn that the template leaves open. In GLM's, the next role's token ends it."""
        earlier = (self.call_stop if is_call else self.answer_stop).earlier
        return earlier if self._tokens.fullmatch(earlier) else self._renderer.tokenizer.eos_token or ""

    def generation_stops(self) -> list[str]:
        """Returns the tokens at which to stop generating. One that also ends reasoning, as in gpt-oss, is left out."""
        reasoned = [reasoned_answer(field, NEEDLE, NEEDLE) for field in self._can.reasoning_fields[:1]]
        after_reasoning = self._between_needles(QUESTION, *reasoned)
        stops = [self.answer_stop.last or self.missing_stop(False), self.call_stop.last or self.missing_stop(True)]
        stops += [stop for stop in (self.answer_stop.earlier, self.call_stop.earlier) if stop not in after_reasoning]
        return [stop for stop in dict.fromkeys(stops) if self._tokens.fullmatch(stop)]

    def _find_prefixes(self, role: str) -> Prefixes:
        def prefix_of(*turns: Message) -> str | None:
            return self._split_after(role, lambda start: _before_needle(probe(self._renderer, *start, *turns)))[1]

        last = prefix_of(NEEDLE_ANSWER)
        earlier = prefix_of(NEEDLE_ANSWER, QUESTION, ANSWER)
        of_call = prefix_of(_calls("a", name=NEEDLE, first_id=9)) if self._can.calls else None
        of_reasoning = [prefix_of(reasoned_answer(field, NEEDLE, "b")) for field in self._can.reasoning_fields[:1]]
        seen = [prefix for prefix in (last, earlier, of_call, *of_reasoning) if prefix is not None]
        in_history = {self._common_start(seen)} if seen else set()
        headers = {each[each.rindex(tokens[-1]) :] for each in in_history if (tokens := self._tokens.findall(each))}
        if last is not None and earlier not in (None, last):  # the template adds, say, an empty <think> block
            in_history.add(last)
        return Prefixes(self._find_generation_prompts(role), in_history, headers)

    def _find_generation_prompts(self, role: str) -> set[str]:
        """A thinking mode is skipped if it also changes earlier text, such as the system prompt."""

        def split(**variables: Any) -> tuple[str, str | None]:
            return self._split_after(role, lambda start: probe(self._renderer, *start, **variables))

        prompts = [split(add_generation_prompt=True, **mode) for mode in THINKING_MODES]
        if set(prompts) == {split()}:  # the template has no generation prompt
            return set()
        return {prompt for start, prompt in prompts if start == prompts[0][0] and prompt is not None}

    def _split_after(self, role: str, render: Callable[[list[Message]], str]) -> tuple[str, str | None]:
        """Renders a chat that ends in a turn of `role`, and splits the result after that turn's text.

        The second part is the ending that two such chats with different words share, or None if they are refused.
        """
        texts = [render(self._chat_ending_in(role, word, number)) for number, word in enumerate("yz", 1)]
        ending = _common_prefix([text[::-1] for text in texts])[::-1]
        return texts[0].removesuffix(ending), ending if all(texts) else None

    def _chat_ending_in(self, role: str, word: str, number: int) -> list[Message]:
        if role == "tool":
            call = _calls(word, name=word, first_id=number) if self._can.calls else turn("assistant", word)
            return [turn("user", word), call, _result(word, word, number)]
        return [turn("user", word), turn(role, word)] if role == "assistant" else [turn(role, word)]

    def _find_stop(self, answer: Message, reply: Message, preferred: list[str], between_calls: str = "") -> Stop:
        """Compares what follows `answer` at the end of a chat with what follows it before `reply`."""
        last = probe(self._renderer, QUESTION, answer).rpartition(NEEDLE)[2]
        earlier = self._between_needles(QUESTION, answer, reply, ANSWER) or last
        shared = self._common_start([last, earlier])
        if self.turn_start:  # a template may add a turn of its own after the last one
            shared = shared.partition(self.turn_start)[0]
        if stop := next((stop for stop in preferred if stop and stop in shared), None):
            return Stop(stop, stop)
        tokens = self._tokens.findall(shared)
        if tokens and tokens[-1] not in between_calls:
            return Stop(tokens[-1], tokens[-1])
        last_token, earlier_token = (self._tokens.search(text, len(shared)) for text in (last, earlier))
        if earlier_token:
            return Stop(last_token[0] if last_token else "", earlier_token[0])
        return Stop(last_token[0] if last_token else last, shared)

    def _find_turn_start(self) -> str | None:
        """Returns the token that begins a turn, or None if there is none or it also occurs inside tool calls."""
        start = _before_needle(probe(self._renderer, NEEDLE_QUESTION, ANSWER))
        bos_token = self._renderer.tokenizer.bos_token
        token = next((token for token in self._tokens.findall(start) if token != bos_token), None)
        return None if token and token in self._between_needles(QUESTION, _calls(NEEDLE, name=NEEDLE)) else token

    def _between_needles(self, *messages: Message) -> str:
        parts = probe(self._renderer, *messages).split(NEEDLE)
        return parts[1] if len(parts) > 2 else ""

    def _common_start(self, texts: list[str]) -> str:
        """Returns the texts' common prefix, shortened so that it does not end inside a token or a tag."""
        size = len(_common_prefix(texts))
        tags = (tag for text in texts for tag in self._token_or_tag.finditer(text))
        return texts[0][: min((tag.start() for tag in tags if tag.start() < size < tag.end()), default=size)]


def _common_prefix(texts: list[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)


def _before_needle(text: str) -> str:
    return text.partition(NEEDLE)[0] if NEEDLE in text else ""
