"""A chat template that by default writes the prompts on which the run was trained."""

import json
from typing import Any

import jinja2

from fastfeed.chat.conversation import Message
from fastfeed.chat.template import Template
from fastfeed.cli.train.settings import Settings
from fastfeed.notices import notice

# Lines to put before a template. Templates that have no system turn take the second, as they did in training.
AS_A_TURN = (
    "{%- if messages[0]['role'] != 'system' %}\n"
    "{%- set messages = [{'role': 'system', 'content': SYSTEM}] + messages | list %}\n"
    "{%- endif %}\n"
)
BEFORE_THE_FIRST_MESSAGE = AS_A_TURN + (
    "{%- set opening = messages[0]['content'] + '\\n\\n' + messages[1]['content'] %}\n"
    "{%- set messages = [{'role': messages[1]['role'], 'content': opening}] + messages[2:] | list %}\n"
)


def make_as_trained(tokenizer: Any, settings: Settings) -> None:
    """A conversation that has a system prompt of its own keeps it."""
    template = Template(tokenizer)
    source = template.source_as_trained(settings.reasoning)
    named = tokenizer.chat_template
    tokenizer.chat_template = named | {"default": source} if isinstance(named, dict) else source
    if not settings.system:
        return
    without_system = tokenizer.chat_template
    lines = AS_A_TURN if template.can.system else BEFORE_THE_FIRST_MESSAGE
    prepend(tokenizer, lines.replace("SYSTEM", literal(settings.system)))
    if settings.system.strip() not in (render(tokenizer, [{"role": "user", "content": "a"}]) or ""):
        tokenizer.chat_template = without_system
        notice("the chat template cannot take the run's system prompt as its default; send it with each conversation")


def prepend(tokenizer: Any, lines: str) -> None:
    source = tokenizer.chat_template
    is_named = isinstance(source, dict)
    tokenizer.chat_template = {name: lines + each for name, each in source.items()} if is_named else lines + source


def literal(text: str) -> str:
    """As a Jinja string."""
    return json.dumps(text, ensure_ascii=False)


def render(tokenizer: Any, messages: list[Message]) -> str | None:
    """The prompt, as any user of transformers gets it. None if the template refuses these messages."""
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except (jinja2.TemplateError, TypeError):
        return None
