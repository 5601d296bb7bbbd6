"""Tiny conversations on which a template is tried, to learn how it behaves."""

from typing import Any

from fastfeed.chat.conversation import Conversation, Message
from fastfeed.chat.rendering import Renderer

SOUGHT = "zqsoughtqz"  # letters only, so that no escaping changes it


def said(role: str, text: str, **fields: Any) -> Message:
    return {"role": role, "content": text, **fields}


ASKED = said("user", "a")
ANSWERED = said("assistant", "b")


def call_id(number: int) -> str:
    return f"call{number % 100_000:05}"  # Mistral's templates insist on nine letters and digits


def calling(*arguments: str, name: str = "f", first_id: int = 0) -> Message:
    """A call for each argument."""
    calls = [
        {"type": "function", "id": call_id(number), "function": {"name": name, "arguments": {"a": argument}}}
        for number, argument in enumerate(arguments, first_id)
    ]
    return said("assistant", "", tool_calls=calls)


def result(text: str, name: str = "f", first_id: int = 0) -> Message:
    return said("tool", text, name=name, tool_call_id=call_id(first_id))


def reasoning(field: str, thought: str, answer: str) -> Message:
    """With the thought in that field, which may be the content itself."""
    if field == "content":
        return said("assistant", f"<think>\n{thought}\n</think>\n\n{answer}")
    return said("assistant", answer, **{field: thought})


def tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}, "required": ["a"]}
    return {"type": "function", "function": {"name": name, "description": "a", "parameters": parameters}}


def tried(renderer: Renderer, *messages: Message, tools: list[Any] | None = None, **variables: Any) -> str:
    """The text, or nothing if the template refuses. Some templates need tools, and some have a form for them alone."""
    has_calls = any("tool_calls" in message for message in messages)
    for listed in [tools] if tools else [[tool("f")], None] if has_calls else [None, [tool("f")]]:
        try:
            return renderer.render(Conversation(list(messages), "a trial", listed), **variables)
        except ValueError:
            continue
    return ""
