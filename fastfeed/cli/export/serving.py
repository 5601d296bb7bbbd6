"""Adapts an export's tokenizer and config, so that other programs prompt and stop the model as it was trained."""

import json
import shutil
from pathlib import Path
from typing import Any

import jinja2
from transformers import PreTrainedConfig

from fastfeed import pretrained
from fastfeed.chat.conversation import Message
from fastfeed.chat.template import Template
from fastfeed.cli.run.formats import local_folder
from fastfeed.cli.settings import Settings
from fastfeed.notices import notice

SENTENCEPIECE = "tokenizer.model"
# These lines go before a chat template, and give it a default system prompt.
AS_A_TURN = (
    "{%- if messages[0]['role'] != 'system' %}\n"
    "{%- set messages = [{'role': 'system', 'content': SYSTEM}] + messages | list %}\n"
    "{%- endif %}\n"
)
# A template with no system turn gets the prompt at the start of the first message, as it did in training.
BEFORE_THE_FIRST_MESSAGE = AS_A_TURN + (
    "{%- set opening = messages[0]['content'] + '\\n\\n' + messages[1]['content'] %}\n"
    "{%- set messages = [{'role': messages[1]['role'], 'content': opening}] + messages[2:] | list %}\n"
)


def prompt_as_trained(tokenizer: Any, settings: Settings) -> None:
    """Makes the run's system prompt and its way of reasoning the defaults of the chat template."""
    template = Template(tokenizer)
    source = template.source_as_trained(settings.reasoning)
    named = tokenizer.chat_template
    tokenizer.chat_template = named | {"default": source} if isinstance(named, dict) else source
    if not settings.system:
        return
    without_system = tokenizer.chat_template
    lines = AS_A_TURN if template.can.system else BEFORE_THE_FIRST_MESSAGE
    _prepend(tokenizer, lines.replace("SYSTEM", _jinja_string(settings.system)))
    if settings.system.strip() not in render(tokenizer, [{"role": "user", "content": "a"}]):
        tokenizer.chat_template = without_system
        notice("the chat template cannot take the run's system prompt as its default; send it with each conversation")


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


def name_end_of_turn(config: PreTrainedConfig, tokenizer: Any, stop_ids: list[int]) -> None:
    """Makes the end of a turn the `eos_token`, since llama.cpp's converter reads no other stop."""
    if not stop_ids:
        return
    if tokenizer.eos_token_id not in stop_ids:
        if tokenizer.eos_token and "eos_token" in str(tokenizer.chat_template):  # it must go on printing the old one
            _prepend(tokenizer, f"{{%- set eos_token = {_jinja_string(tokenizer.eos_token)} %}}\n")
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stop_ids[0])
    text_config = config.get_text_config(decoder=True)
    own = getattr(text_config, "eos_token_id", None)
    text_config.eos_token_id = list(dict.fromkeys(own + stop_ids)) if isinstance(own, list) else tokenizer.eos_token_id


def should_add_bos(tokenizer: Any, is_chat: bool) -> bool:
    """Whether a server should put the BOS token before each prompt."""
    if tokenizer.bos_token is None or tokenizer("a")["input_ids"][:1] != [tokenizer.bos_token_id]:
        return False
    return not is_chat or render(tokenizer, [{"role": "user", "content": "a"}]).startswith(tokenizer.bos_token)


def add_keys_for_ollama(folder: Path, adds_bos: bool) -> None:
    """Adds the keys that transformers 5 does not write, and for which Ollama would silently take defaults."""
    if adds_bos:
        _add_keys(folder / "tokenizer_config.json", {"add_bos_token": True})
    rope = json.loads((folder / "config.json").read_bytes()).get("rope_parameters") or {}
    if "rope_theta" in rope:
        is_scaled = rope.get("rope_type", "default") != "default"
        scaling = {"rope_scaling": rope} if is_scaled else {}
        _add_keys(folder / "config.json", {"rope_theta": rope["rope_theta"], **scaling})


def copy_sentencepiece(base_name: str, tokenizer: Any, folder: Path) -> None:
    """Copies the base's tokenizer.model, without which Ollama takes any vocabulary for byte-level BPE."""
    source = local_folder(base_name)
    if source is None or not (source / SENTENCEPIECE).is_file():
        return
    if pretrained.tokenizer(str(source)).get_vocab() == tokenizer.get_vocab():
        shutil.copyfile(source / SENTENCEPIECE, folder / SENTENCEPIECE)


def _add_keys(path: Path, keys: dict[str, Any]) -> None:
    text = json.dumps(json.loads(path.read_bytes()) | keys, indent=2, sort_keys=True)
    path.write_text(f"{text}\n", encoding="utf-8")
