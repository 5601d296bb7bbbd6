"""Adapts an export's tokenizer, so that other programs prompt and stop the model as it was trained."""

import json
from typing import Any

import jinja2
from transformers import GenerationConfig

from fastfeed.chat.conversation import Message
from fastfeed.chat.template import Template
from fastfeed.cli import stops
from fastfeed.cli.settings import Settings

# These lines go before a chat template, and give it a default system prompt.
AS_A_TURN = (
    "{%- if messages[0]['role'] != 'system' %}\n"
    "{%- set messages = [{'role': 'system', 'content': SYSTEM}] + messages | list %}\n"
    "{%- endif %}\n"
)
# A template with no system turn gets the prompt at the start of the first message, as it did in training.
BEFORE_THE_FIRST_MESSAGE = (
    "{%- set prompt = messages[0]['content'] %}\n"
    "{%- set prompt = (prompt if prompt is string else prompt[0]['text']) + '\\n\\n' %}\n"
    "{%- set first = messages[1]['content'] %}\n"
    "{%- set opening = prompt + first if first is string else [{'type': 'text', 'text': prompt}] + first %}\n"
    "{%- set messages = [{'role': messages[1]['role'], 'content': opening}] + messages[2:] | list %}\n"
)


def is_chat_model(settings: Settings, tokenizer: Any, generation: GenerationConfig, is_recorded: bool) -> bool:
    """Whether the run learnt chats, or the model already stops as its template does.

    Unless it `is_recorded` whether the run was on chats, its options and file names decide.
    """
    if (stop_ids := stops.of_template(tokenizer)) is None:
        return False
    if settings.reasoning is not None or settings.me is not None or set(stop_ids) <= set(stops.listed(generation)):
        return True
    return not (is_recorded or settings.plain or settings.column or all(n.endswith(".txt") for n in settings.data))


def prompt_as_trained(tokenizer: Any, settings: Settings) -> None:
    """Makes the run's system prompt and its way of reasoning the defaults of the chat template."""
    template = Template(tokenizer)
    source = template.source_as_trained(settings.reasoning)
    named = tokenizer.chat_template
    tokenizer.chat_template = named | {"default": source} if isinstance(named, dict) else source
    if settings.system is None or not (settings.system or template.can.system):  # an empty prompt is a turn too
        return
    system = _jinja_string(template.tokens.escape(settings.system))
    if template.renderer.content_as_parts:
        system = f"[{{'type': 'text', 'text': {system}}}]"
    lines = AS_A_TURN if template.can.system else AS_A_TURN + BEFORE_THE_FIRST_MESSAGE
    _prepend(tokenizer, lines.replace("SYSTEM", system))


def has_control_tokens(tokenizer: Any, settings: Settings) -> bool:
    """Whether the system prompt spells out a control token. That was trained as text, and must stay text."""
    return bool(Template(tokenizer).tokens.escape(settings.system) != settings.system)


def _prepend(tokenizer: Any, lines: str) -> None:
    source = tokenizer.chat_template
    is_named = isinstance(source, dict)
    tokenizer.chat_template = {name: lines + each for name, each in source.items()} if is_named else lines + source


def _jinja_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def render(tokenizer: Any, messages: list[Message]) -> str:
    """Returns the prompt that any user of transformers gets, or an empty one if the template refuses the messages."""
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except (jinja2.TemplateError, TypeError):
        return ""


def name_end_of_turn(tokenizer: Any, stop_ids: list[int]) -> None:
    """Makes the end of a turn the `eos_token`, since llama.cpp's converter reads no other stop."""
    if stop_ids and tokenizer.eos_token_id not in stop_ids:
        if tokenizer.eos_token and "eos_token" in str(tokenizer.chat_template):  # it must go on printing the old one
            _prepend(tokenizer, f"{{%- set eos_token = {_jinja_string(tokenizer.eos_token)} %}}\n")
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stop_ids[0])


def should_add_bos(tokenizer: Any, is_chat: bool) -> bool:
    """Whether a server should put the BOS token before each prompt."""
    if tokenizer.bos_token is None or tokenizer("a")["input_ids"][:1] != [tokenizer.bos_token_id]:
        return False
    return not is_chat or render(tokenizer, [{"role": "user", "content": "a"}]).startswith(tokenizer.bos_token)


def adds_space_only_at_start(tokenizer: Any) -> bool:
    """Whether SentencePiece's space is put before a text, but not after a control token."""
    alone, after_control = tokenizer.tokenize("a"), tokenizer.tokenize(f"{tokenizer.eos_token}a")
    return bool(alone[0].startswith("\u2581") and not after_control[1].startswith("\u2581"))
