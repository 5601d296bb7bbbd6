"""Writes an export's files: the trained weights, and the base's own other files, changed as little as can be."""

import contextlib
import copy
import fnmatch
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import safetensors.torch
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from fastfeed import pretrained
from fastfeed.chat.template import Template
from fastfeed.cli import stops, weights
from fastfeed.cli.export import destination, merging, modelfile, prompting
from fastfeed.cli.run import formats
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.settings import Settings
from fastfeed.cli.terminal import say

SHARD_SIZE = "5GB"
INDEX = "model.safetensors.index.json"
UNUSED = "model-unused.safetensors"
SENTENCEPIECE = "tokenizer.model"
# The files of a base that are not copied. Its weights would be the untrained ones, in any format.
LEFT_OUT = (
    *("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.npz"),
    *("*.gguf", "*.onnx*", "*.tflite", "*/*", ".*", "adapter_*", "quant*config.json", "trainer_state.json", "events.*"),
    *(weights.GENERATION_CONFIG, "chat_template.jinja", modelfile.NAME, destination.RECORD),  # these are written anew
)
TOKENIZER = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model")
# A run's folder may also hold data and logs, so only these are taken from it.
KEPT_OF_A_RUN = (*TOKENIZER, "config.json", "*processor_config.json", "chat_template.json", "LICENSE*")
EDITED = ("config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.json")
# The settings in which two configs of one model may differ.
INCIDENTAL = ("_name_or_path", "architectures", "dtype", "eos_token_id", "quantization_config", "use_cache")


class Base(NamedTuple):
    """The model whose class and files an export has."""

    name: str
    folder: Path
    config: PreTrainedConfig
    files: list[Path]  # those that are copied


def base_of(run: SavedModel, tokenizer: Any) -> Base:
    """Finds the earliest model that the run descends from and still matches. That may be the run's own."""
    wanted, lineage = architecture(run.config()), list(_lineage(run))
    for name in reversed(lineage):
        with contextlib.suppress(OSError):
            if (folder := _folder_of(name)) and architecture(config := pretrained.load(AutoConfig, name)) == wanted:
                break
        say(f"{name} is gone or is another model now, so the export has none of its files")
    assert folder is not None
    data = {Path(path).name for path in (run.settings.data + run.settings.validation if run.settings else ())}
    files = [path for path in sorted(folder.iterdir()) if path.is_file() and path.name not in data]
    if (folder / formats.SETTINGS).exists():
        files = [path for path in files if matches(path.name, KEPT_OF_A_RUN)]
    left_out = LEFT_OUT if _has_tokenizer(folder, tokenizer) else LEFT_OUT + TOKENIZER
    return Base(name, folder, config, [path for path in files if not matches(path.name, left_out)])


def architecture(config: PreTrainedConfig) -> dict[str, Any]:
    """Returns the settings of the language model that decide what it computes."""
    settings = (config.get_text_config(decoder=True) if config.sub_configs else config).to_dict()
    return {name: value for name, value in settings.items() if name not in INCIDENTAL}


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _lineage(saved: SavedModel) -> Iterator[str]:
    """Yields the whole models from which this one was trained, the latest first, and starting with its own."""
    seen = set()
    while saved.path.resolve() not in seen:
        seen.add(saved.path.resolve())
        if saved.has_adapters:
            saved = SavedModel(saved.base)
            continue
        yield saved.name
        saved = SavedModel(saved.settings.model) if saved.settings else saved


def _folder_of(name: str) -> Path | None:
    """Returns a model's folder. For one on the hub, it fetches the small files that loading the model does not."""
    cached = formats.local_folder(name)
    if Path(name).is_dir() or Path(name).is_absolute():
        return cached
    revision = cached.name if cached else None
    try:
        with pretrained.loading(name):
            for file in huggingface_hub.list_repo_files(name, revision=revision):
                if not matches(file, LEFT_OUT):
                    huggingface_hub.hf_hub_download(name, file, revision=revision)
    except OSError as error:  # a language model needs no more than was fetched to train it
        has_no_processor = cached is not None and not any(cached.glob("*processor_config.json"))
        if has_no_processor and "text_config" in pretrained.load(AutoConfig, name).sub_configs:
            raise ValueError(f"the processor of {name} is not on this machine; connect to the hub once") from error
    return formats.local_folder(name)


def _has_tokenizer(folder: Path, tokenizer: Any) -> bool:
    try:
        own = pretrained.tokenizer(str(folder))
    except OSError:
        return False
    return bool((own.get_vocab(), own.eos_token) == (tokenizer.get_vocab(), tokenizer.eos_token))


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
    _edit_config(folder, model, tokenizer.eos_token_id, stop_ids)
    _edit_tokenizer(folder, tokenizer, is_chat)
    if is_chat:
        _edit_prompts(folder, tokenizer, settings)


def _keep_unused_tensors(folder: Path, base: Base, model: PreTrainedModel) -> None:
    """Copies the base's tensors that transformers skips and other programs need, as for multi-token prediction."""
    saved, stored = _tensors_in(folder), _tensors_in(base.folder)
    if not saved.keys() <= stored.keys() or getattr(base.config, "quantization_config", None):
        return  # the base names its tensors in another way
    tied = tuple(model.all_tied_weights_keys)  # a base may store a copy of one, which would now be stale
    if not (names := [name for name in stored if name not in saved and not name.endswith(tied)]):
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


def _edit_config(folder: Path, model: PreTrainedModel, eos_id: int, stop_ids: list[int]) -> None:
    with _editing(folder / "config.json") as config:
        config["architectures"] = [type(model).__name__]
        if "torch_dtype" not in config:
            config.setdefault("dtype")
        for part in (config, *(each for each in config.values() if isinstance(each, dict))):
            part |= dict.fromkeys(part.keys() & {"dtype", "torch_dtype"}, merging.name_of(model.dtype))
            part.pop("quantization_config", None)
        text = config.get("text_config") or config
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
    own_adds_bos = prompting.should_add_bos(tokenizer, is_chat=False)
    has_pieces = (folder / SENTENCEPIECE).exists()
    with _editing(folder / "tokenizer_config.json") as config:
        if own_adds_bos or has_pieces:
            config["add_bos_token"] = adds_bos
        if has_pieces:  # converters then ignore the vocabulary in tokenizer.json
            added = {str(number): token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()}
            config.setdefault("added_tokens_decoder", added)
            with _editing(folder / "added_tokens.json") as listed:
                listed |= {token: at for token, at in tokenizer.get_added_vocab().items() if at >= tokenizer.vocab_size}
    if own_adds_bos and not adds_bos:  # the chat template has none, so no trained prompt had one
        with _editing(folder / "tokenizer.json") as state:
            state["post_processor"] = None


def _edit_prompts(folder: Path, tokenizer: Any, settings: Settings) -> None:
    """Brings the base's own copies of the end of a turn and of the chat template up to date."""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        with _editing(folder / name) as config:
            eos = config.get("eos_token", tokenizer.eos_token if name != "tokenizer_config.json" else None)
            if (eos["content"] if isinstance(eos, dict) else eos) != tokenizer.eos_token:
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
        with _editing(folder / "tokenizer.json") as state:
            escaping = json.loads(Template(tokenizer).tokens.unescaping_tokenizer.to_str())
            state |= escaping | {"post_processor": state["post_processor"]}
        with _editing(folder / "tokenizer_config.json") as config:
            config["tokenizer_class"] = "PreTrainedTokenizerFast"  # a family's own class builds its own normalizer


@contextlib.contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the content of a JSON file, which is written only if the block changes it. A missing file is empty."""
    original = path.read_bytes() if path.exists() else b"{}"
    content = json.loads(original)
    yield content
    if content != json.loads(original):
        path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
