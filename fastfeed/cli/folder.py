"""A run's folder: its settings, its last checkpoint and its best model. Every file is replaced atomically."""

import json
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from fastfeed import atomic
from fastfeed.cli.settings import History, Settings

VERSION = 1  # of both files
SETTINGS = "run.json"
CHECKPOINT = "checkpoint.pt"


class RunFolder:
    def __init__(self, path: Path, resume: bool, overwrite: bool, writes: bool) -> None:
        """Checks that the folder may be used, and writes nothing yet. Of several ranks, only one `writes`."""
        self.path = path
        self.saved_step = -1
        self._writes = writes
        self._tokenizer: Any = None
        self._resume = resume and (path / SETTINGS).exists()
        if resume and overwrite:
            raise ValueError("--resume and --overwrite contradict each other; pass one")
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"--out {path} is a file; name a folder")
        used = any(not entry.name.startswith(atomic.PARTIAL) for entry in path.glob("*"))
        if used and not (self._resume or overwrite):
            holds, cure = ("a run", "--resume, ") if (path / SETTINGS).exists() else ("files that are no run", "")
            raise FileExistsError(f"{path} already holds {holds}; pass {cure}--overwrite or another --out")

    @property
    def has_checkpoint(self) -> bool:
        return self._resume and (self.path / CHECKPOINT).exists()

    def saved_settings(self) -> dict[str, Any]:
        if not self._resume:
            return {}
        try:
            saved = json.loads((self.path / SETTINGS).read_text(encoding="utf-8"))
        except ValueError as error:
            raise ValueError(f"{self.path / SETTINGS} is damaged ({error}); start again with --overwrite") from None
        return dict(self._checked(saved, SETTINGS)["settings"])

    def begin(self, settings: Settings, tokenizer: Any) -> None:
        """Claim the folder. A resumed run's settings are rewritten only once its checkpoint has proved to fit them."""
        self._settings = settings
        self._tokenizer = tokenizer
        if self._writes and not self.has_checkpoint:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / CHECKPOINT).unlink(missing_ok=True)
            self._write_settings()

    def restore(self, stateful: dict[str, Any]) -> History | None:
        if not self.has_checkpoint:
            return None
        try:
            saved = torch.load(self.path / CHECKPOINT, map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise ValueError(f"{self.path / CHECKPOINT} is damaged; start again with --overwrite") from error
        self._checked(saved, CHECKPOINT)
        for name, part in stateful.items():
            if saved[name]:  # a run that began without fp16 has no scaler state
                try:
                    part.load_state_dict(saved[name])
                except RuntimeError as error:
                    raise ValueError(f"the checkpoint is of another model than {self._settings.model}") from error
        if self._writes:
            self._write_settings()
        self.saved_step = saved["history"]["step"]
        return History(**saved["history"])

    def save(self, stateful: dict[str, Any], history: History) -> None:
        """The model goes first: a run killed between the two writes repeats these steps, and writes it again."""
        self.saved_step = history.step
        if not self._writes:
            return
        saved = {name: part.state_dict() for name, part in stateful.items()}
        try:
            if history.best is None or history.best[0] == history.step:
                self._export(stateful["model"])
            with atomic.replacing(self.path / CHECKPOINT) as partial, partial.open("wb") as file:
                torch.save({"version": VERSION, "history": asdict(history), **saved}, file)
        except (OSError, RuntimeError, SafetensorError) as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(f"cannot write to {self.path} ({cause}); make room, then pass --resume") from error

    def _export(self, model: Any) -> None:
        partial = self.path / f"{atomic.PARTIAL}model"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            model.save_pretrained(partial)
            self._tokenizer.save_pretrained(partial)
            for file in sorted(partial.iterdir()):
                if file.is_file():
                    atomic.publish(file, self.path / file.name)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _write_settings(self) -> None:
        with atomic.replacing(self.path / SETTINGS) as partial:
            text = json.dumps({"version": VERSION, "settings": asdict(self._settings)}, indent=2)
            partial.write_text(text, encoding="utf-8")

    def _checked(self, saved: Any, name: str) -> Any:
        if not isinstance(saved, dict) or saved.get("version") != VERSION:
            raise ValueError(f"{self.path / name} is not in format version {VERSION}; upgrade fastfeed")
        return saved
