"""A tokenizer's chat template: what it can render, and conversations adapted to that."""

import collections
import datetime
import functools
import json
import re
from typing import Any

import jinja2

from fastfeed.source.text.chat.control_tokens import ControlTokens
from fastfeed.source.text.chat.conversation import Conversation, Message

MARKER = "\ufdd1"  # a Unicode noncharacter, which stands for a text while the template is being tried
# A line end and not a space comes before an answer, since a space may join its first token or stand alone.
PLAIN = (
    "{% if tools %}Tools: {{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)
REASONING = ("reasoning_content", "thinking")  # fields of an answer
ASKED: Message = {"role": "user", "content": "a"}
ANSWERED: Message = {"role": "assistant", "content": "b"}


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "description": "a", "parameters": parameters}}


def _calling(name: str) -> Message:
    call = {"type": "function", "id": call_id(0), "function": {"name": name, "arguments": {"a": "a"}}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine letters and digits


@functools.lru_cache(8)
def _dated(template: str, today: datetime.date) -> str:
    """With the date written in, so that a run's tokens are the same when it is resumed on another day."""
    return re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: json.dumps(today.strftime(call[2])), template
    )


class Template:
    """A tokenizer that has no template is given a plain one. Templates that print the date print `today`."""

    def __init__(self, tokenizer: Any, today: datetime.date | None = None) -> None:
        self.tokenizer = tokenizer
        self.tokens = ControlTokens(tokenizer)
        self._today = today or datetime.date.today()
        self.changes: collections.Counter[str] = collections.Counter()  # conversations, by what `adapted` did to them
        if not tokenizer.chat_template:
            if tokenizer.eos_token is None:
                raise ValueError("the tokenizer has no chat template and no end-of-text token; use a causal model's")
            begins = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
            tokenizer.chat_template = ("{{ bos_token }}" if begins else "") + PLAIN

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                conversation.messages,
                tools=conversation.tools,
                chat_template=_dated(self.tokenizer.get_chat_template(tools=conversation.tools), self._today),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(
                f"the model's chat template refuses {conversation.place} ({error}); mend or remove it"
            ) from error

    def _shows_marker(self, *messages: Message, tools: list[Any] | None = None) -> bool:
        try:
            return MARKER in self.render(Conversation(list(messages), "a trial", tools))
        except ValueError:
            return False

    @functools.cached_property
    def end_of_turn(self) -> str:
        """What follows a last answer, up to its first control token."""
        text = self.render(Conversation([ASKED, ANSWERED | {"content": MARKER}], "a question and its answer"))
        if MARKER not in text:
            raise ValueError("the tokenizer's chat template leaves out the assistant's text; give it another")
        after = text.rpartition(MARKER)[2]
        control = self.tokens.added.search(after)
        return after[: control.end()] if control else after

    @property
    def stop_ids(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(self.tokens.added.findall(self.end_of_turn))

    def source_as_trained(self, reasoning: bool | None) -> str:
        return self.tokenizer.get_chat_template()

    @functools.cached_property
    def _takes(self) -> dict[str, bool]:
        result = {"role": "tool", "content": MARKER, "name": "f", "tool_call_id": call_id(0)}
        calls = self._shows_marker(ASKED, _calling(MARKER), tools=[_tool("f")])
        return {
            "system": self._shows_marker({"role": "system", "content": MARKER}, ASKED, ANSWERED),
            "tools": self._shows_marker(ASKED, ANSWERED, tools=[_tool(MARKER)]),
            "calls": calls,
            "results": self._shows_marker(ASKED, _calling("f") if calls else ANSWERED, result, ANSWERED),
            "<think>": self._shows_marker(ASKED, ANSWERED | {"content": f"<think>\n{MARKER}\n</think>\n\nb"}),
            **{name: self._shows_marker(ASKED, ANSWERED | {name: MARKER}) for name in REASONING},
            "opening": self._shows_marker(ANSWERED | {"content": MARKER}, ASKED, ANSWERED),
        }

    def adapted(self, conversation: Conversation) -> Conversation:
        """With typed special tokens hidden, and in a form of which the template drops nothing without a word."""
        messages = self.tokens.hidden_in(conversation.messages)
        tools = self.tokens.hidden_in(conversation.tools)
        count = len(messages)
        if tools and not self._takes["tools"]:
            self.changes["their list of tools is left out"] += 1
            tools = None
        last = messages[-1]  # templates drop the reasoning of earlier turns on purpose
        reasons = [name for name in REASONING if last.get(name)]
        reasons += ["<think>"] if "</think>" in last["content"] else []
        if not all(self._takes[name] for name in reasons):
            self.changes["their reasoning is left out"] += 1
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            self._adapt_tool_use(messages)
        if messages[0]["role"] == "assistant" and not self._takes["opening"]:  # it would not be learnt anyway
            del messages[0]
        if len(messages) > 1 and messages[0]["role"] == "system" and not self._takes["system"]:
            self.changes["their system prompt is put before the first message"] += 1
            messages[1]["content"] = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            del messages[0]
        first_learnt = max(conversation.first_learnt - (count - len(messages)), 0)
        return conversation._replace(messages=messages, tools=tools, first_learnt=first_learnt)

    def _adapt_tool_use(self, messages: list[Message]) -> None:
        if not self._takes["calls"]:
            self.changes["their tool calls are written as JSON in the answer"] += 1
        waiting: list[dict[str, Any]] = []
        for at, message in enumerate(messages):
            if "tool_calls" in message and self._takes["calls"]:
                waiting = [
                    {"id": call_id(100 * at + number)} | call for number, call in enumerate(message["tool_calls"])
                ]
                message["tool_calls"] = list(waiting)
            elif "tool_calls" in message:
                calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls")]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            elif message["role"] == "tool" and not self._takes["results"]:
                message["role"] = "user"
            elif message["role"] == "tool" and waiting:
                message.setdefault("tool_call_id", waiting.pop(0)["id"])
