"""The folder that `fastfeed train` writes: its settings, its last checkpoint and its best model."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from transformers import GenerationConfig

from fastfeed import atomic
from fastfeed.cli import sharding, weights
from fastfeed.cli.distributed import Ranks
from fastfeed.cli.run import formats, shards
from fastfeed.cli.run.formats import BASE, CHECKPOINT, SETTINGS, SHARDED_TENSORS
from fastfeed.cli.settings import History, Settings
from fastfeed.cli.weights import ADAPTER_CONFIG, ADAPTER_WEIGHTS, GENERATION_CONFIG
from fastfeed.notices import quoted

MODEL = "model.safetensors"
PLOT = "loss.png"
EVENTS = "events.out.tfevents.*"  # TensorBoard's files
LOCK = f"{atomic.PARTIAL}lock"
UNSHARDED = 1 << 60  # bytes in a shard, so that the weights are one file
WEIGHTS = (MODEL, ADAPTER_WEIGHTS, "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
SHARDS = ("model-?????-of-?????.safetensors", "pytorch_model-?????-of-?????.bin")
# What --overwrite replaces: a run's own files, and all that from_pretrained would read along with the new ones.
REPLACED = (
    *(SETTINGS, CHECKPOINT, SHARDED_TENSORS, PLOT, EVENTS, *WEIGHTS, *SHARDS),
    *("config.json", GENERATION_CONFIG, ADAPTER_CONFIG, BASE),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json", "additional_chat_templates"),
)


def has_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in WEIGHTS)


class RunFolder:
    """Holds the folder's lock while it is entered, and makes each change to it atomic.

    Every rank calls every method, and all get the same result or error. Only rank 0 locks and commits.
    """

    def __init__(self, path: Path, resume: bool, overwrite: bool, ranks: Ranks, dry_run: bool) -> None:
        if resume and overwrite:
            raise ValueError("--resume and --overwrite contradict each other; pass one")
        self.path = path
        self.saved_settings: Settings | None = None  # None unless a run is resumed
        self.misread: frozenset[str] = frozenset()  # the traits of data that were misread when that run began
        self.has_checkpoint = False  # whether that run has one to resume from
        self.saved_step = 0  # the step of the checkpoint; 0 while there is none
        self.checkpoint_loss = math.inf  # the validation loss of the checkpoint
        self.best_loss = math.inf  # the validation loss of the saved model
        self._resume = resume
        self._overwrite = overwrite
        self._dry_run = dry_run  # it takes no lock, and ignores another run in the folder
        self._ranks = ranks
        self._lock = contextlib.ExitStack()
        self._is_locked = False
        self._obsolete: list[Path] | None = None  # an overwritten run's files, which stay until the first save

    def __enter__(self) -> Self:
        """Checks that the folder may be used. A missing one is made only by `begin`."""
        try:
            if resumed := self._ranks.on_rank_zero(self._open):
                self.saved_settings, self.misread, self.has_checkpoint = resumed
        except BaseException:
            self._lock.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    @property
    def recovery(self) -> str:
        """The cure for a run that cannot be resumed."""
        if has_model(self.path):
            return f"train on from its best model: give your data, --model {quoted(self.path)} and another --out"
        return "start again with --overwrite and the run's first arguments"

    @property
    def holds_this_run(self) -> bool:
        """False while the files that --overwrite will replace are still there."""
        return not self._obsolete

    def is_at(self, name: str) -> bool:
        """Whether a model's name leads to this very folder."""
        return self.path.exists() and Path(name).exists() and self.path.samefile(name)

    @property
    def is_in_place(self) -> bool:
        """Whether the folder holds the model that the run began with. That model then counts as the first save."""
        return self.is_at(self.settings.first_adapters or self.settings.model)

    def begin(
        self, settings: Settings, tokenizer: Any, generation: GenerationConfig | None, data_checksum: int
    ) -> None:
        """Claims the folder, and takes what every save will hold. A retry with smaller batches calls it again."""
        self.settings = settings
        self.data_checksum = data_checksum
        self._tokenizer = tokenizer
        self._generation = generation  # None unless this run, or its first adapters, may have added stop tokens
        self._base_checksum = None
        if settings.lora:
            self._base_checksum = self._ranks.on_rank_zero(lambda: formats.base_checksum(settings.model))
        if self._obsolete is None:
            self._obsolete = self._ranks.on_rank_zero(self._claim)
        if self.holds_this_run and not self.has_checkpoint:
            self.write_settings()

    def read_checkpoint(self) -> formats.Checkpoint:
        with self._reading(CHECKPOINT):
            holder = atomic.holder(self.path, CHECKPOINT)
            self._ranks.on_rank_zero(lambda: formats.verify_checkpoint(holder))
            return formats.read_checkpoint(holder)

    def read_shards(self, checkpoint: formats.Checkpoint) -> None:
        """Fills the checkpoint's tensors, if it keeps them in shards."""
        if checkpoint.shards_checksum is not None:
            with self._reading(SHARDED_TENSORS):
                shards.fill(self.path / SHARDED_TENSORS, checkpoint.states, checkpoint.shards_checksum, self._ranks)

    def is_new_best(self, history: History, loss: float) -> bool:
        """Whether a model with this validation loss replaces the saved one.

        A stop between two validations does so only if no validated model is saved yet. An interrupted run therefore
        ends with the same model as one that was left alone.
        """
        is_candidate = history.is_validated or history.best is None or self.best_loss == math.inf
        return is_candidate and loss < self.best_loss

    def save(self, parts: dict[str, Any], history: History, loss: float) -> None:
        """Writes the checkpoint and, if its validation `loss` is the best yet, the model: both, or neither."""
        is_best = self.is_new_best(history, loss)
        states = {name: part.state_dict() for name, part in parts.items()}
        written = self.path / f"{atomic.PARTIAL}{SHARDED_TENSORS}"  # all ranks write here, and rank 0 then stages it
        whole = checksum = None
        if self.settings.shard and not self.settings.lora:
            whole = sharding.gathered(parts["model"], self._ranks.rank == 0) if is_best else None
            with self._writing(removing=written):
                states = shards.write(written, states, self._ranks)
                checksum = shards.checksum(written, self._ranks)

        def write(staged: Path) -> None:
            if checksum is not None:
                written.rename(staged / SHARDED_TENSORS)
            if is_best:
                weights.save(parts["model"], staged, UNSHARDED, whole)
                self._tokenizer.save_pretrained(staged)
            formats.write_checkpoint(staged, formats.Checkpoint(history, states, self.data_checksum, checksum))
            self._write_records(staged, beside_model=True)

        if is_best and self.is_in_place and not self.settings.lora:  # the first model may be in other files
            others = self._files_like(*WEIGHTS, *SHARDS, ADAPTER_CONFIG, BASE)
            self._obsolete = [*(self._obsolete or []), *(path for path in others if path.name != MODEL)]
        self.update(write, self._files_like(SHARDED_TENSORS))
        self._obsolete = []
        self.saved_step = history.step
        self.checkpoint_loss = loss
        if is_best:
            self.best_loss = loss

    def write_settings(self) -> None:
        self.update(lambda staged: self._write_records(staged, has_model(self.path)))

    def _write_records(self, staged: Path, beside_model: bool) -> None:
        """Writes the small files. They are brought up to date even when the best model is not replaced."""
        formats.write_settings(staged, self.settings)
        if beside_model and self._generation is not None:
            self._generation.to_json_file(staged / GENERATION_CONFIG)
        if beside_model and self._base_checksum is not None:
            formats.write_base_checksum(staged, self._base_checksum)

    def update(self, write: Callable[[Path], None], obsolete: Sequence[Path] = ()) -> None:
        """Has `write` fill a staging folder, whose files then replace `obsolete` and their namesakes all at once."""

        def commit() -> None:
            with self._writing(), atomic.updating(self.path, [*(self._obsolete or []), *obsolete]) as staged:
                write(staged)

        self._ranks.on_rank_zero(commit)

    @contextlib.contextmanager
    def _writing(self, removing: Path | None = None) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # on a full disk, tokenizers raises a bare Exception, and torch a RuntimeError
            if removing and self._ranks.rank == 0:
                atomic.remove(removing)
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            cure = "pass --resume" if self.holds_this_run else "run the command again"
            raise OSError(f"cannot write to {self.path} ({cause}); make room, then {cure}") from error

    def _open(self) -> tuple[Settings, frozenset[str], bool] | None:
        """Returns `saved_settings`, `misread` and `has_checkpoint`, or None if there is no run to resume."""
        if not self.path.exists():
            return None
        if not self.path.is_dir():
            raise NotADirectoryError(f"--out {self.path} is a file; name a folder")
        if not self._dry_run:
            self._take_lock()
        holder = atomic.holder(self.path, SETTINGS)  # a dry run leaves a killed save unfinished
        if not (self._resume and (holder / SETTINGS).exists()):
            if self._resume or not self._dry_run:
                self._refuse_if_used()
            return None
        with self._reading(SETTINGS):
            settings, misread = formats.read_settings(holder)
        has_checkpoint = (atomic.holder(self.path, CHECKPOINT) / CHECKPOINT).exists()
        if has_model(self.path) and not has_checkpoint:
            raise FileNotFoundError(
                f"{self.path} has no {CHECKPOINT}, and starting again would replace its trained model; {self.recovery}"
            )
        return settings, misread, has_checkpoint

    def _claim(self) -> list[Path]:
        """Makes and locks the folder if it is missing. Returns the files that this run will replace."""
        if not self._is_locked:
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            self._refuse_if_used()  # another command may have come and gone while this one read its data
        if not self._overwrite:
            return []
        if self.is_in_place:
            return [self.path / SETTINGS, *self._files_like(CHECKPOINT, PLOT, EVENTS)]
        return self._files_like(*REPLACED)

    def _files_like(self, *patterns: str) -> list[Path]:
        """Returns the folder's files that match, but none of the run's own data."""
        inputs = {Path(name).resolve() for name in self.settings.data + self.settings.validation}
        return [path for pattern in patterns for path in self.path.glob(pattern) if path.resolve() not in inputs]

    def _take_lock(self) -> None:
        """Locks the folder, and then finishes or removes whatever a killed command left in it."""
        self._lock.enter_context(atomic.locked(self.path / LOCK, self.path))
        self._is_locked = True
        atomic.finish_update(self.path)
        is_ours = self._overwrite or (self.path / SETTINGS).exists() or not self._is_used()
        for path in self.path.glob(f"{atomic.PARTIAL}*"):
            if is_ours and path.name != LOCK:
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

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except formats.DamagedError as error:
            raise ValueError(f"{self.path / name} is damaged ({error}); put back a copy, or {self.recovery}") from error
