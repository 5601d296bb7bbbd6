"""A run that has a model to export. Its folder is only read."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from fastfeed import atomic, pretrained
from fastfeed.cli.run import formats
from fastfeed.cli.run.folder import SETTINGS, WEIGHTS
from fastfeed.cli.train import lora, stops
from fastfeed.cli.train.settings import Settings

FIRST_TO_RECORD_CHATS = 5  # the version of run.json


@dataclass(frozen=True)
class SavedRun:
    path: Path
    settings: Settings
    version: int  # of its run.json
    tokenizer: Any
    base: str  # the name or folder of the model with which it began

    def is_chat_model(self, generation: GenerationConfig) -> bool:
        """Whether it learnt chats, or already stops as its template does."""
        settings, stop_ids = self.settings, stops.of_template(self.tokenizer)
        if stop_ids is None:
            return False
        if settings.reasoning is not None or settings.me is not None or set(stop_ids) <= set(stops.listed(generation)):
            return True
        is_text = settings.plain or settings.column or all(name.endswith(".txt") for name in settings.data)
        return self.version < FIRST_TO_RECORD_CHATS and not is_text


def open_run(path: Path) -> SavedRun:
    if (path / atomic.COMMITTED).exists():
        raise ValueError(f"{path} is in the middle of a save; try again or, if it was killed, {resume_command(path)}")
    if not (path / SETTINGS).is_file():
        raise FileNotFoundError(f"{path} is no run, since it has no {SETTINGS}; name the --out of `fastfeed train`")
    with reading(path):
        settings = formats.read_settings(path / SETTINGS)
    if not any((path / name).exists() for name in WEIGHTS):
        raise FileNotFoundError(f"{path} holds no model yet; wait for its first save, or {resume_command(path)}")
    with reading(path):
        if (path / lora.GENERATION_CONFIG).exists():  # a model's from_pretrained would pass over a damaged one
            pretrained.load(GenerationConfig, str(path))
        version = json.loads((path / SETTINGS).read_bytes())["version"]
        return SavedRun(path, settings, version, pretrained.tokenizer(str(path)), _base(path, settings))


def _base(path: Path, settings: Settings) -> str:
    """A resume records a moved base in run.json, and peft's users do so in the adapters' config."""
    if not settings.lora:
        return settings.model
    if not lora.holds_adapters(str(path)):
        raise formats.DamagedError(f"it has no {lora.ADAPTER_CONFIG}")
    named = lora.base_of(str(path))
    return named if Path(named).is_dir() and not Path(settings.model).is_dir() else settings.model


def resume_command(path: Path) -> str:
    return f"run fastfeed train --resume --out {shlex.quote(str(path))}"


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """For the run's own files, whose failure to load is no fault of a name or the network."""
    try:
        yield
    except (formats.DamagedError, OSError) as error:
        reason = str(error.__cause__ or error) if isinstance(error, OSError) else str(error)
        first_line = reason.strip().partition("\n")[0]
        raise ValueError(f"the run in {path} is damaged ({first_line}); put back a copy, or train it again") from error
