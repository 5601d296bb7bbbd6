"""`fastfeed export`: writes a run as a plain model, and gives the folder its name only once that passes a check."""

from pathlib import Path

import torch
from transformers import GenerationConfig

from fastfeed import pretrained
from fastfeed.cli import weights
from fastfeed.cli.export import checking, destination, files, merging, modelfile, origin, prompting, serving
from fastfeed.cli.run import formats
from fastfeed.cli.run.folder import has_model
from fastfeed.cli.run.opening import SavedModel, resume_command
from fastfeed.cli.settings import Settings
from fastfeed.cli.terminal import say
from fastfeed.models.traits import context_of

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def export(folder: Path, out: Path, dtype_name: str | None = None) -> None:
    if dtype_name not in (None, *DTYPES):
        raise ValueError(f"--dtype {dtype_name} is unknown; pass one of {', '.join(DTYPES)}")
    pretrained.hush()
    run = SavedModel(str(folder))
    settings, misread = _settings_of(run)
    with run.reading():
        tokenizer = pretrained.tokenizer(run.name)
        first_model = run.base if settings.lora else settings.model
    destination.check_apart(out, {"the run": folder, "the run's base model": Path(first_model)})
    destination.check_replaceable(out)

    with run.reading():
        base = origin.base_of(run, tokenizer)
        model = merging.plain_model(run, base.name, DTYPES.get(dtype_name or ""))
    is_chat = prompting.is_chat_model(settings, tokenizer, model.generation_config, is_recorded="chats" not in misread)
    if tokenizer.chat_template and not is_chat:
        say("the run is taken to be on plain text, so its stops are unchanged, and Ollama gets no chat template")
    summary = f"{model.num_parameters():,} weights in {merging.name_of(model.dtype)}"

    with destination.writing(out) as staged:
        with destination.explaining_failure(out):
            files.write(staged, base, model, tokenizer, settings, is_chat)
            modelfile.write(staged, settings, model.generation_config, tokenizer, is_chat, context_of(model))
        ways = serving.ways_to_serve(out, staged, model, tokenizer, settings, is_chat)
        del model  # the check opens two more, one after the other
        agreement = checking.check(staged, run, base, settings, is_chat)
    say(f"wrote {summary} to {out}\n{agreement}\n{ways}")


def _settings_of(run: SavedModel) -> tuple[Settings, frozenset[str]]:
    """Returns what `formats.read_settings` does, if the folder is a run that holds a model."""
    if not run.is_run:
        raise FileNotFoundError(f"{run.path} is no run, since it has no run.json; name the --out of `fastfeed train`")
    with run.reading():
        settings, misread = formats.read_settings(run.path)
    if not has_model(run.path):
        raise FileNotFoundError(
            f"{run.path} holds no model yet; wait for its first save, or run {resume_command(run.path)}"
        )
    with run.reading():
        if settings.lora and not run.has_adapters:
            raise formats.DamagedError(f"it has no {weights.ADAPTER_CONFIG}")
        if (run.path / weights.GENERATION_CONFIG).exists():  # a model's from_pretrained would pass over a damaged one
            pretrained.load(GenerationConfig, run.name)
    return settings, misread
