"""Finds the model that a run descends from, and those of its files that belong in an export."""

import contextlib
import fnmatch
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
from transformers import AutoConfig, PreTrainedConfig

from fastfeed import pretrained
from fastfeed.cli import weights
from fastfeed.cli.export import destination, modelfile
from fastfeed.cli.run import formats
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.terminal import say

# The files of a base that are not copied. Its weights would be the untrained ones, in any format.
LEFT_OUT = (
    *("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.npz"),
    *("*.gguf", "*.onnx*", "*.tflite", "*/*", ".*", "adapter_*", "quant*config.json", "trainer_state.json", "events.*"),
    *(weights.GENERATION_CONFIG, "chat_template.jinja", modelfile.NAME, destination.RECORD),  # these are written anew
)
TOKENIZER = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model")
# A run's folder may also hold data and logs, so only these are taken from it.
KEPT_OF_A_RUN = (*TOKENIZER, "config.json", "*processor_config.json", "chat_template.json", "LICENSE*")
# The settings in which two configs of one model may differ.
OF_EMBEDDINGS = ("tie_word_embeddings", "vocab_size")  # adapters can change these
INCIDENTAL = ("_name_or_path", "architectures", "dtype", "eos_token_id", "quantization_config", "use_cache")


class Base(NamedTuple):
    """The model whose class and files an export has."""

    name: str
    folder: Path
    config: PreTrainedConfig
    files: list[Path]  # those that are copied


def base_of(run: SavedModel, tokenizer: Any) -> Base:
    """Finds the earliest model that the run descends from and still matches. That may be the run's own."""
    own = run.config()
    for name in reversed(list(_lineage(run))):
        with contextlib.suppress(OSError):
            if (folder := _folder_of(name)) and not differences(config := pretrained.load(AutoConfig, name), own):
                break
        say(f"{name} is gone or is another model now, so the export has none of its files")
    assert folder is not None
    data = {Path(path).name for path in (run.settings.data + run.settings.validation if run.settings else ())}
    files = [path for path in sorted(folder.iterdir()) if path.is_file() and path.name not in data]
    if (folder / formats.SETTINGS).exists():
        files = [path for path in files if matches(path.name, KEPT_OF_A_RUN)]
    left_out = LEFT_OUT if _has_tokenizer(folder, tokenizer) else LEFT_OUT + TOKENIZER
    return Base(name, folder, config, [path for path in files if not matches(path.name, left_out)])


def differences(one: PreTrainedConfig, other: PreTrainedConfig) -> list[str]:
    """Describes the settings by which two language models compute differently."""
    ours, theirs = (
        (config.get_text_config(decoder=True) if config.sub_configs else config).to_dict() for config in (one, other)
    )
    for settings in (ours, theirs):
        (settings.get("rope_parameters") or {}).pop("type", None)  # the older name of its `rope_type`
    names = sorted(ours.keys() & theirs.keys() - {*OF_EMBEDDINGS, *INCIDENTAL})
    return [f"{name} is {ours[name]}, and not {theirs[name]}" for name in names if ours[name] != theirs[name]]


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
