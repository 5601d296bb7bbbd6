"""Run a tokenizer's chat template on a conversation, spelt as that template wants it."""

import datetime
import functools
import json
import re
from typing import Any, NamedTuple

from fastfeed.chat.control_tokens import BREAK
from fastfeed.chat.conversation import Conversation, Message

# A line end and not a space comes before an answer, since a space may join its first token or stand alone.
PLAIN = (
    "{% if tools %}Tools: {{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)
ESCAPED_BREAK = ascii(BREAK).strip("'")  # as a template writes it that prints a list, or JSON in ASCII


class Spelling(NamedTuple):
    """The forms of messages on which templates disagree."""

    content_as_parts: bool = False  # [{"type": "text", "text": ...}], for a model that also reads images
    arguments_as_text: bool = False  # JSON, as OpenAI's layout has them
    calls_without_content: bool = False  # None, in place of ""
    without_system: bool = False  # the system prompt goes before the first message, or stands for it

    def of(self, messages: list[Message]) -> list[Message]:
        if self.without_system and len(messages) > 1 and messages[0]["role"] == "system":
            system, first, *rest = messages
            joined = first | {"content": f"{system['content']}\n\n{first['content']}"}
            messages = [system | {"role": "user"}, first, *rest] if first["role"] == "assistant" else [joined, *rest]
        return [self._of_one(message) for message in messages]

    def _of_one(self, message: Message) -> Message:
        message = dict(message)
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = [_with_arguments_as_text(call) for call in message["tool_calls"]]
        if self.calls_without_content and "tool_calls" in message and not message["content"]:
            message["content"] = None
        elif self.content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


class Renderer(NamedTuple):
    tokenizer: Any
    today: datetime.date  # for templates that print the date
    spelling: Spelling = Spelling()

    def source(self, conversation: Conversation) -> str:
        """A tokenizer may have one template for chats with tools, and another for the rest."""
        return _dated(self.tokenizer.get_chat_template(tools=conversation.tools), self.today)

    def render(self, conversation: Conversation, source: str | None = None, **variables: bool) -> str:
        messages = self.spelling.of(conversation.messages) if any(self.spelling) else conversation.messages
        text = self.render_as_given(conversation._replace(messages=messages), source, **variables)
        if ESCAPED_BREAK in text and not any(ESCAPED_BREAK in each["content"] for each in conversation.messages):
            return text.replace(ESCAPED_BREAK, BREAK)
        return text

    def render_as_given(self, conversation: Conversation, source: str | None = None, **variables: bool) -> str:
        source = source or self.source(conversation)
        try:
            return self.tokenizer.apply_chat_template(
                conversation.messages, tools=conversation.tools, chat_template=source, tokenize=False, **variables
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(
                f"the model's chat template refuses {conversation.place} ({error}); mend or remove it"
            ) from error


def give_plain_template(tokenizer: Any) -> None:
    if tokenizer.eos_token is None:
        raise ValueError("the tokenizer has no chat template and no end-of-text token; use a causal model's")
    begins = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    tokenizer.chat_template = ("{{ bos_token }}" if begins else "") + PLAIN


@functools.lru_cache(8)
def _dated(template: str, today: datetime.date) -> str:
    """With the date written in, so that a run's tokens are the same when it is resumed on another day."""
    return re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda call: json.dumps(today.strftime(call[2])), template
    )
