"""Writes an export's files: the trained weights, and the base's own other files, changed as little as can be."""

import contextlib
import copy
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from transformers import PreTrainedModel

from fastfeed.chat.template import Template
from fastfeed.cli import stops, weights
from fastfeed.cli.export import merging, prompting
from fastfeed.cli.export.origin import OF_EMBEDDINGS, Base
from fastfeed.cli.settings import Settings

SHARD_SIZE = "5GB"
INDEX = "model.safetensors.index.json"
UNUSED = "model-unused.safetensors"
OLD_BUFFERS = (".attn.bias", ".attention.bias", ".masked_bias", ".inv_freq")  # every program computes these
SENTENCEPIECE = "tokenizer.model"
EDITED = ("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json")


def write(folder: Path, base: Base, model: PreTrainedModel, tokenizer: Any, settings: Settings, is_chat: bool) -> None:
    """After chats, it first gives `model` and `tokenizer` the prompt and the stops that were trained."""
    generation = model.generation_config
    stop_ids = Template(tokenizer).stop_ids if is_chat else []
    if (generation.pad_token_id or 0) >= len(model.get_input_embeddings().weight):
        generation.pad_token_id = None
    if is_chat:
        stops.add(generation, stop_ids, tokenizer)
        prompting.prompt_as_trained(tokenizer, settings)
        prompting.name_end_of_turn(tokenizer, stop_ids)
    weights.save(model, folder, SHARD_SIZE)
    _keep_unused_tensors(folder, base, model)
    for shard in folder.glob("*.safetensors"):  # only their owner could read them, and a server may be another user
        shutil.copymode(folder / weights.GENERATION_CONFIG, shard)
    tokenizer.save_pretrained(folder)
    for path in base.files:
        shutil.copyfile(path, folder / path.name)
    _edit_config(folder, base, model, tokenizer.eos_token_id, stop_ids)
    _edit_tokenizer(folder, tokenizer, is_chat)
    if is_chat:
        _edit_prompts(folder, tokenizer, settings)


def _keep_unused_tensors(folder: Path, base: Base, model: PreTrainedModel) -> None:
    """Copies the base's tensors that transformers skips and other programs need, as for multi-token prediction."""
    saved, stored = _tensors_in(folder), _tensors_in(base.folder)
    if len(saved.keys() - stored.keys()) > 1 or getattr(base.config, "quantization_config", None):
        return  # the base names its tensors in another way. One new name is only that of an untied head
    skipped = (*model.all_tied_weights_keys, *OLD_BUFFERS)  # a stored copy of a tied weight would now be stale
    if not (names := [name for name in stored if name not in saved and not name.endswith(skipped)]):
        return
    unused = {}
    for name in names:
        with safetensors.safe_open(stored[name], "pt") as file:
            unused[name] = file.get_tensor(name)
    safetensors.torch.save_file(unused, folder / UNUSED, {"format": "pt"})
    if (folder / INDEX).exists():
        with _editing(folder / INDEX) as index:
            index["weight_map"] |= dict.fromkeys(names, UNUSED)


def _tensors_in(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for shard in folder.glob("model*.safetensors"):
        with safetensors.safe_open(shard, "pt") as file:
            found |= dict.fromkeys(file.keys(), shard)
    return found


def _edit_config(folder: Path, base: Base, model: PreTrainedModel, eos_id: int, stop_ids: list[int]) -> None:
    with _editing(folder / "config.json") as config:
        config["architectures"] = [type(model).__name__]
        if "torch_dtype" not in config:
            config.setdefault("dtype")
        for part in (config, *(each for each in config.values() if isinstance(each, dict))):
            part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, merging.name_of(model.dtype))
            part.pop("quantization_config", None)
        text = config.get("text_config") or config
        first, trained = base.config.get_text_config(), model.config.get_text_config()
        for name in OF_EMBEDDINGS:
            if getattr(trained, name, None) != getattr(first, name, None):
                config[name] = text[name] = getattr(trained, name)
        if stop_ids:
            own = text.get("eos_token_id")
            text["eos_token_id"] = list(dict.fromkeys(own + stop_ids)) if isinstance(own, list) else eos_id
        # If transformers 5 wrote the config, programs that know only the older keys would silently take defaults.
        rope = text.get("rope_parameters") or {}
        if "rope_theta" in rope:
            text.setdefault("rope_theta", rope["rope_theta"])
            if rope.get("rope_type", "default") != "default":
                text.setdefault("rope_scaling", rope | {"type": rope["rope_type"]})


def _edit_tokenizer(folder: Path, tokenizer: Any, is_chat: bool) -> None:
    """Spells out what converters would otherwise guess: whether a prompt gets a BOS token, and the added tokens."""
    adds_bos = prompting.should_add_bos(tokenizer, is_chat)
    with _editing(folder / "tokenizer_config.json") as config:
        config["add_bos_token"] = adds_bos
        if (folder / SENTENCEPIECE).exists():  # converters then ignore the vocabulary in tokenizer.json
            added = {str(number): token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()}
            config.setdefault("added_tokens_decoder", added)
            with _editing(folder / "added_tokens.json") as listed:
                listed |= {token: at for token, at in tokenizer.get_added_vocab().items() if at >= tokenizer.vocab_size}
    if not adds_bos and prompting.should_add_bos(tokenizer, is_chat=False):  # no trained prompt had one
        with _editing(folder / "tokenizer.json") as state:
            state["post_processor"] = None


def _edit_prompts(folder: Path, tokenizer: Any, settings: Settings) -> None:
    """Brings the base's own copies of the end of a turn and of the chat template up to date."""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        with _editing(folder / name) as config:
            eos = config.get("eos_token")
            if config and (eos["content"] if isinstance(eos, dict) else eos) != tokenizer.eos_token:
                config["eos_token"] = tokenizer.eos_token
            if config.get("chat_template", tokenizer.chat_template) != tokenizer.chat_template:
                del config["chat_template"]  # chat_template.jinja has it
    with _editing(folder / "chat_template.json") as config:
        if config:  # a processor's template, which may differ from the tokenizer's
            of_processor = copy.copy(tokenizer)
            of_processor.chat_template = config["chat_template"]
            prompting.prompt_as_trained(of_processor, settings)
            config["chat_template"] = of_processor.chat_template
    if prompting.has_control_tokens(tokenizer, settings):
        _pin_tokenizer(folder, Template(tokenizer).tokens.unescaping_tokenizer)
    elif (folder / SENTENCEPIECE).exists() and prompting.adds_space_only_at_start(tokenizer):
        # In GGUF, that space would follow each control token too. A chat starts with one, so it never has the space.
        _pin_tokenizer(folder, tokenizer.backend_tokenizer, add_prefix_space=False)


def _pin_tokenizer(folder: Path, backend: Any, **settings: Any) -> None:
    """Makes transformers use this very tokenizer. A family's own class would build another from its settings."""
    with _editing(folder / "tokenizer.json") as state:
        state |= json.loads(backend.to_str()) | {"post_processor": state.get("post_processor")}
    with _editing(folder / "tokenizer_config.json") as config:
        config |= {"tokenizer_class": "PreTrainedTokenizerFast", **settings}


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the content of a JSON file, which is written only if the block changes it. A missing file is empty."""
    original = path.read_bytes() if path.exists() else b"{}"
    content = json.loads(original)
    yield content
    if content != json.loads(original):
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
