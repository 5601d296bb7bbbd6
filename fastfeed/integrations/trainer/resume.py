"""Trainer resumes by skipping batches, which is right only in the order that the run began with. So that is saved."""

import json
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from fastfeed import migrations
from fastfeed.feed import Feed
from fastfeed.feed.interface import Sampling
from fastfeed.integrations.trainer.settings import Warn

RECORD = "fastfeed"  # its key among the callbacks' states
ORDER = ("seed", "shuffle", "drop_last")

Record = dict[str, Any]


class FollowTraining(TrainerCallback):
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._is_mixture = "weights" in feed.state_dict()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """The record goes into the state's own file, so that no checkpoint is ever without it."""
        state.stateful_callbacks[RECORD] = _record(self._feed, args)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """A mixture's order depends on its earlier weights too, and those are in its state."""
        if self._is_mixture:
            state.stateful_callbacks[RECORD]["mixture"] = self._feed.state_dict()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """On resuming, some versions of Trainer tell the epoch only to a loader that has no `set_epoch`."""
        self._feed.set_epoch(int(state.epoch or 0))


def saved_record(checkpoint: Any, feed: Feed, args: TrainingArguments) -> Record | None:
    """A checkpoint that has none is from a release in which only the feed's own arguments set the order."""
    folder = get_last_checkpoint(args.output_dir) if checkpoint is True else checkpoint
    if not folder or not (path := Path(folder, TRAINER_STATE_NAME)).is_file():
        return None
    callbacks = json.loads(path.read_text("utf-8")).get("stateful_callbacks") or {}
    record: Record = callbacks.get(RECORD, _record(feed, args))
    if record.get("version") not in range(1, migrations.TRAINER_RECORD + 1):
        raise ValueError(f"{path} has fastfeed's record in version {record.get('version')}; upgrade fastfeed")
    return migrations.trainer_record(record, feed.contents().traits)


def in_saved_order(wanted: Sampling, saved: Record, warn: Warn) -> Sampling:
    if changed := [f"{name}={saved[name]}" for name in ORDER if saved[name] != getattr(wanted, name)]:
        warn(
            f"the checkpoint's batches were drawn with {', '.join(changed)}, and the run goes on so, to serve each row "
            "once; for the order that is asked for now, start a new run from the checkpoint's model"
        )
    return wanted._replace(**{name: saved[name] for name in ORDER})


def check_step_size(feed: Feed, args: TrainingArguments, saved: Record, warn: Warn) -> None:
    rows = _record(feed, args)["rows_a_step"]
    if rows != saved["rows_a_step"]:
        warn(
            f"a step took {saved['rows_a_step']} rows before the checkpoint and takes {rows} now, so this epoch will "
            "repeat or miss rows; keep the product of batch size, ranks and gradient_accumulation_steps as it was"
        )


def _record(feed: Feed, args: TrainingArguments) -> Record:
    order = {name: getattr(feed.sampling(), name) for name in ORDER}
    rows = feed.next_pass().samples_a_step * args.gradient_accumulation_steps
    return order | {"version": migrations.TRAINER_RECORD, "rows_a_step": rows}
