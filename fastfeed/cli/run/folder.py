"""A run's folder: its settings, its last checkpoint and its best model, which one command at a time may change."""

import contextlib
import math
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

from transformers import GenerationConfig

from fastfeed import atomic
from fastfeed.cli.run import base, formats
from fastfeed.cli.train import report
from fastfeed.cli.train.distributed import Ranks
from fastfeed.cli.train.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, GENERATION_CONFIG
from fastfeed.cli.train.model import save_model
from fastfeed.cli.train.settings import History, Settings

SETTINGS = "run.json"
CHECKPOINT = "checkpoint.pt"
MODEL = "model.safetensors"
PLOT = "loss.png"
EVENTS = "events.out.tfevents.*"  # TensorBoard's
LOCK = f"{atomic.PARTIAL}lock"
UNSHARDED = 1 << 60  # bytes a shard, so that the weights are one file
WEIGHTS = (MODEL, ADAPTER_WEIGHTS, "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
SHARDS = ("model-?????-of-?????.safetensors", "pytorch_model-?????-of-?????.bin")
# What --overwrite replaces: a run's own files, and all that from_pretrained would read along with the new ones.
REPLACED = (
    *(SETTINGS, CHECKPOINT, PLOT, EVENTS, *WEIGHTS, *SHARDS),
    *("config.json", GENERATION_CONFIG, ADAPTER_CONFIG, base.RECORD),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates"),
)


class RunFolder:
    """Every rank calls every method, and all get the same answer or error. Only the first one locks and writes."""

    def __init__(self, path: Path, resume: bool, overwrite: bool, ranks: Ranks, read_only: bool = False) -> None:
        if resume and overwrite:
            raise ValueError("--resume and --overwrite contradict each other; pass one")
        self.path = path
        self.saved_settings: Settings | None = None  # of the run that is resumed
        self.misread: frozenset[str] = frozenset()  # traits of its data that the release which began it misread
        self.saved_step = 0  # of this run's checkpoint; 0 while it has none
        self.checkpoint_loss = math.inf  # on the validation set
        self.model_loss = math.inf  # the same for this run's exported model
        self.has_checkpoint = False  # to resume from
        self.has_begun = False
        self._resume = resume
        self._overwrite = overwrite
        self._ranks = ranks
        self._read_only = read_only  # for a dry run, which takes no lock, and minds no other run in the folder
        self._lock = contextlib.ExitStack()
        self._is_locked = False
        self._obsolete: list[Path] = []  # the files of an overwritten run, which stay until the first save

    def __enter__(self) -> Self:
        """Checks that the folder may be used. One that does not exist is made only by `begin`."""
        try:
            self.saved_settings, self.misread, self.has_checkpoint = self._ranks.on_rank_zero(self._open)
        except BaseException:
            self._lock.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    @property
    def has_model(self) -> bool:
        return bool(self._matching(WEIGHTS))

    @property
    def recovery(self) -> str:
        """The cure for a run that cannot be resumed."""
        if self.has_model:
            folder = shlex.quote(str(self.path))
            return f"train on from its best model: give your data, --model {folder} and another --out"
        return "start again with --overwrite and the run's first arguments"

    @property
    def holds_this_run(self) -> bool:
        """False while the files that --overwrite is to replace are still there."""
        return not self._obsolete

    def begin(
        self, settings: Settings, tokenizer: Any, generation: GenerationConfig | None, data_checksum: int
    ) -> None:
        """A run that starts again, with smaller batches, calls this again. Only one on chats has a `generation`."""
        self.settings = settings
        self.data_checksum = data_checksum
        self._tokenizer = tokenizer
        self._generation = generation
        self._base_checksum = self._ranks.on_rank_zero(lambda: base.checksum(settings.model)) if settings.lora else None
        if not self.has_begun:
            self._obsolete = self._ranks.on_rank_zero(self._claim)
            self.has_begun = True
        if self.holds_this_run and not self.has_checkpoint:
            self.write_settings()

    def write_settings(self) -> None:
        self._update(lambda staged: self._describe(staged, self.has_model))

    def write_plot(self, history: History) -> None:
        self._update(lambda staged: report.plot(history, staged / PLOT))

    def read_checkpoint(self) -> formats.Checkpoint:
        with self._reading(CHECKPOINT) as path:
            self._ranks.on_rank_zero(lambda: formats.check_checkpoint(path))
            return formats.read_checkpoint(path)

    def would_export(self, history: History, loss: float) -> bool:
        """Only a better model replaces the exported one.

        A stop between two validations exports only if there is no validated model yet, so that the run ends with the
        model that it would have ended with anyway.
        """
        is_candidate = history.is_validated or history.best is None or self.model_loss == math.inf
        return is_candidate and loss < self.model_loss

    def save(self, parts: dict[str, Any], history: History, loss: float) -> None:
        """The checkpoint and, if `loss` on the validation set is the best yet, the model: both, or neither."""
        exporting = self.would_export(history, loss)

        def write(staged: Path) -> None:
            if exporting:
                save_model(parts["model"], staged, UNSHARDED)
                self._tokenizer.save_pretrained(staged)
            states = {name: part.state_dict() for name, part in parts.items()}
            formats.write_checkpoint(staged / CHECKPOINT, formats.Checkpoint(history, states, self.data_checksum))
            self._describe(staged, has_model=True)

        self._update(write)
        self._obsolete = []
        self.saved_step = history.step
        self.checkpoint_loss = loss
        if exporting:
            self.model_loss = loss

    def _describe(self, staged: Path, has_model: bool) -> None:
        """Apart from the weights, so that an older run gains these files even if its best model is never replaced."""
        formats.write_settings(staged / SETTINGS, self.settings)
        if has_model and self._generation is not None:
            self._generation.to_json_file(staged / GENERATION_CONFIG)
        if has_model and self._base_checksum is not None:
            base.write_checksum(staged, self._base_checksum)

    def _open(self) -> tuple[Settings | None, frozenset[str], bool]:
        """The settings of the run to resume, if there is one, its `misread`, and whether it has a checkpoint."""
        if not self.path.exists():
            return None, frozenset(), False
        if not self.path.is_dir():
            raise NotADirectoryError(f"--out {self.path} is a file; name a folder")
        if not self._read_only:
            self._take_lock()
        if not (self._resume and (self.path / SETTINGS).exists()):
            if self._resume or not self._read_only:
                self._refuse_if_used()
            return None, frozenset(), False
        with self._reading(SETTINGS) as path:
            settings, misread = formats.read_run(path)
        has_checkpoint = (self.path / CHECKPOINT).exists()
        if self.has_model and not has_checkpoint:
            raise FileNotFoundError(
                f"{self.path} has no {CHECKPOINT}, and starting again would replace its trained model; {self.recovery}"
            )
        return settings, misread, has_checkpoint

    def _claim(self) -> list[Path]:
        """Returns the files that this run is to replace."""
        if not self._is_locked:
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            self._refuse_if_used()  # by a command that came and went while this one read its data
        if not self._overwrite:
            return []
        inputs = {Path(name).resolve() for name in self.settings.data + self.settings.validation}
        return [path for path in self._matching(REPLACED) if path.resolve() not in inputs]

    def _take_lock(self) -> None:
        self._lock.enter_context(atomic.locked(self.path / LOCK, self.path))
        self._is_locked = True
        atomic.finish_update(self.path)
        is_ours = self._overwrite or (self.path / SETTINGS).exists() or not self._is_used()
        for path in self.path.glob(f"{atomic.PARTIAL}*"):
            if is_ours and path.name != LOCK:  # with the lock held, it is what a killed command left
                atomic.remove(path)

    def _is_used(self) -> bool:
        return any(not path.name.startswith(atomic.PARTIAL) for path in self.path.iterdir())

    def _refuse_if_used(self) -> None:
        if self._overwrite or not self._is_used():
            return
        if (self.path / SETTINGS).exists():
            raise FileExistsError(f"{self.path} already holds a run; pass --resume, --overwrite or another --out")
        if self._resume and (self.path / CHECKPOINT).exists():
            raise FileNotFoundError(f"{self.path} has no {SETTINGS}; put it back, or {self.recovery}")
        raise FileExistsError(f"{self.path} already holds files that are no run; pass --overwrite or another --out")

    def _matching(self, patterns: tuple[str, ...]) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except formats.DamagedError as error:
            raise ValueError(f"{self.path / name} is damaged ({error}); put back a copy, or {self.recovery}") from error

    def _update(self, write: Callable[[Path], None]) -> None:
        """`write` fills a staging folder, whose files then replace this one's together."""
        self._ranks.on_rank_zero(lambda: self._write_atomically(write))

    def _write_atomically(self, write: Callable[[Path], None]) -> None:
        try:
            with atomic.updating(self.path, self._obsolete) as staged:
                write(staged)
        except Exception as error:  # for a full disk, tokenizers raises a bare Exception, and torch a RuntimeError
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            cure = "pass --resume" if self.holds_this_run else "run the command again"
            raise OSError(f"cannot write to {self.path} ({cause}); make room, then {cure}") from error
