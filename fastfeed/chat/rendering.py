"""Render a conversation with a tokenizer's chat template, in the message format that the template expects."""

import datetime
import functools
import json
import re
from typing import Any, NamedTuple

from fastfeed.chat.control_tokens import BREAK
from fastfeed.chat.conversation import Conversation, Message

# An answer follows a newline and not a space, since a space may merge into its first token or stand alone.
PLAIN_TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}\n\n{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n{% endfor %}"
    "{{ 'Assistant:\n' if add_generation_prompt }}"
)
ESCAPED_BREAK = ascii(BREAK).strip("'")  # how BREAK comes out of a template that prints a list, or JSON in ASCII
DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Renderer(NamedTuple):
    """The flags choose among the message formats on which templates disagree."""

    tokenizer: Any
    today: datetime.date  # for templates that print the date
    content_as_parts: bool = False  # [{"type": "text", "text": ...}], for a model that also reads images
    arguments_as_json: bool = False  # a tool call's arguments are a string, as in OpenAI's format
    null_content: bool = False  # a tool call with no text has None as its content, in place of ""
    merges_system: bool = False  # the template has no system turn, so the prompt joins the first message

    def source(self, conversation: Conversation) -> str:
        """Returns the Jinja source. A tokenizer may have one template for chats with tools, and one for the rest."""
        return _with_fixed_date(self.tokenizer.get_chat_template(tools=conversation.tools), self.today)

    def render(self, conversation: Conversation, source: str | None = None, **variables: bool) -> str:
        messages = _merge_system(conversation.messages) if self.merges_system else conversation.messages
        if self.content_as_parts or self.arguments_as_json or self.null_content:
            messages = [self._reformat(message) for message in messages]
        source = source or self.source(conversation)
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools=conversation.tools, chat_template=source, tokenize=False, **variables
            )
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(
                f"the model's chat template refuses {conversation.place} ({error}); fix or remove it"
            ) from error
        if ESCAPED_BREAK in text and not any(ESCAPED_BREAK in each["content"] for each in conversation.messages):
            return text.replace(ESCAPED_BREAK, BREAK)
        return text

    def _reformat(self, message: Message) -> Message:
        if self.arguments_as_json and "tool_calls" in message:
            message = message | {"tool_calls": [_with_json_arguments(call) for call in message["tool_calls"]]}
        if self.null_content and "tool_calls" in message and not message["content"]:
            return message | {"content": None}
        if self.content_as_parts:
            return message | {"content": [{"type": "text", "text": message["content"]}]}
        return message


def plain_template(tokenizer: Any) -> str:
    """Returns a chat template for a tokenizer that has none."""
    if tokenizer.eos_token is None:
        raise ValueError("the tokenizer has no chat template and no end-of-text token; use a causal model's")
    adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    return ("{{ bos_token }}" if adds_bos else "") + PLAIN_TEMPLATE


def _merge_system(messages: list[Message]) -> list[Message]:
    """Puts the system prompt before the first question. If an answer comes first, the prompt becomes its question."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    if first["role"] == "assistant":
        return [system | {"role": "user"}, first, *rest]
    return [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


@functools.lru_cache(8)
def _with_fixed_date(source: str, today: datetime.date) -> str:
    """Writes the date into the template, so that a run has the same tokens when it is resumed on another day."""
    return DATE_CALL.sub(lambda call: json.dumps(today.strftime(call[2])), source)
