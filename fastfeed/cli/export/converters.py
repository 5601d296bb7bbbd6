"""Put what Ollama's and llama.cpp's converters need where they look for it. transformers reads the same model."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from fastfeed import pretrained
from fastfeed.cli.export import prompts
from fastfeed.cli.run import base

SENTENCEPIECE = "tokenizer.model"


def name_end_of_turn(config: PreTrainedConfig, tokenizer: Any, stop_ids: list[int]) -> None:
    """llama.cpp's converter reads no generation config. It takes one stop: the tokenizer's, or else the config's."""
    if not stop_ids:
        return
    if tokenizer.eos_token_id not in stop_ids:
        if tokenizer.eos_token and "eos_token" in str(tokenizer.chat_template):
            prompts.prepend(tokenizer, f"{{%- set eos_token = {prompts.literal(tokenizer.eos_token)} %}}\n")
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stop_ids[0])
    text_config = config.get_text_config(decoder=True)
    own = getattr(text_config, "eos_token_id", None)
    text_config.eos_token_id = list(dict.fromkeys(own + stop_ids)) if isinstance(own, list) else tokenizer.eos_token_id


def should_add_bos(tokenizer: Any, is_chat: bool) -> bool:
    """Whether a server is to start each prompt with the BOS token by itself."""
    if tokenizer.bos_token is None or tokenizer("a")["input_ids"][:1] != [tokenizer.bos_token_id]:
        return False
    if not is_chat:
        return True
    return (prompts.render(tokenizer, [{"role": "user", "content": "a"}]) or "").startswith(tokenizer.bos_token)


def add_older_forms(folder: Path, adds_bos: bool) -> None:
    """transformers 5 no longer writes these keys, and Ollama silently takes a default for each that is missing."""
    if adds_bos:
        _add_keys(folder / "tokenizer_config.json", {"add_bos_token": True})
    rope = json.loads((folder / "config.json").read_bytes()).get("rope_parameters") or {}
    if "rope_theta" in rope:
        is_scaled = rope.get("rope_type", "default") != "default"
        scaling = {"rope_scaling": rope} if is_scaled else {}
        _add_keys(folder / "config.json", {"rope_theta": rope["rope_theta"], **scaling})


def copy_sentencepiece(base_name: str, tokenizer: Any, folder: Path) -> None:
    """Nor does it save this file, without which Ollama takes any vocabulary for byte-level BPE."""
    source = base.local_folder(base_name)
    if source is None or not (source / SENTENCEPIECE).is_file():
        return
    if pretrained.tokenizer(str(source)).get_vocab() == tokenizer.get_vocab():
        shutil.copyfile(source / SENTENCEPIECE, folder / SENTENCEPIECE)


def _add_keys(path: Path, keys: dict[str, Any]) -> None:
    text = json.dumps(json.loads(path.read_bytes()) | keys, indent=2, sort_keys=True)
    path.write_text(f"{text}\n", encoding="utf-8")
