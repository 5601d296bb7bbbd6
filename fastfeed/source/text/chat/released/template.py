"""How the release adapted a conversation to a chat template."""

import datetime
import json
from collections.abc import Mapping
from typing import Any

from fastfeed.source.text.chat.control_tokens import ControlTokens, Encoded
from fastfeed.source.text.chat.conversation import Conversation, Message
from fastfeed.source.text.chat.rendering import Renderer, give_plain_template
from fastfeed.source.text.chat.trials import ANSWERED, ASKED, calling, result, said, tool

MARKER = "\ufdd1"


class _Tokens(ControlTokens):
    def hidden_in(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self.hidden_in(each) for name, each in value.items()}
        return super().hidden_in(value)

    def encode(self, texts: list[str]) -> list[Encoded]:
        return self.encode_whole(texts)


class ReleasedTemplate:
    def __init__(self, tokenizer: Any, today: datetime.date | None) -> None:
        if not tokenizer.chat_template:
            give_plain_template(tokenizer)
        self.tokens = _Tokens(tokenizer)
        self.render = Renderer(tokenizer, today or datetime.date.today()).render_as_given
        after = self.render(Conversation([ASKED, said("assistant", MARKER)], "a trial")).rpartition(MARKER)[2]
        control = self.tokens.added.search(after)
        self.end_of_turn = after[: control.end()] if control else after
        self._system = self._shows(said("system", MARKER), ASKED, ANSWERED)
        self._tools = self._shows(ASKED, ANSWERED, tools=[tool(MARKER)])
        self._calls = self._shows(ASKED, calling("a", name=MARKER), tools=[tool("f")])
        self._results = self._shows(ASKED, calling("a") if self._calls else ANSWERED, result(MARKER), ANSWERED)
        self._opening = self._shows(said("assistant", MARKER), ASKED, ANSWERED)

    def _shows(self, *messages: Message, tools: list[Any] | None = None) -> bool:
        try:
            return MARKER in self.render(Conversation(list(messages), "a trial", tools))
        except ValueError:
            return False

    def adapted(self, conversation: Conversation) -> Conversation:
        messages, tools = self.tokens.hidden_in([conversation.messages, conversation.tools])
        count = len(messages)
        self._adapt_tool_use(messages)
        if messages[0]["role"] == "assistant" and not self._opening:
            del messages[0]
        if len(messages) > 1 and messages[0]["role"] == "system" and not self._system:
            messages[1]["content"] = f"{messages[0]['content']}\n\n{messages[1]['content']}"
            del messages[0]
        first_learnt = max(conversation.first_learnt - (count - len(messages)), 0)
        return Conversation(messages, conversation.place, tools if self._tools or not tools else None, first_learnt)

    def _adapt_tool_use(self, messages: list[Message]) -> None:
        waiting: list[dict[str, Any]] = []
        for at, message in enumerate(messages):
            if "tool_calls" in message and self._calls:
                waiting = [{"id": f"call{100 * at + n:05}"} | call for n, call in enumerate(message["tool_calls"])]
                message["tool_calls"] = list(waiting)
            elif "tool_calls" in message:
                calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls")]
                message["content"] = "\n".join(filter(None, [message["content"], *calls]))
            elif message["role"] == "tool" and not self._results:
                message["role"] = "user"
            elif message["role"] == "tool" and waiting:
                message.setdefault("tool_call_id", waiting.pop(0)["id"])
