"""Record the order of the data in Trainer's checkpoints, and resume in that order.

With a FastFeed, Trainer resumes by skipping batches, which is right only in the order that the run began with.
With a StreamFeed, the record holds the feed's own state, and no batch is skipped.
"""

import json
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from fastfeed.feed import Feed, StreamFeed
from fastfeed.feed.interface import Sampling
from fastfeed.feed.state import CannotResume
from fastfeed.migrations import states
from fastfeed.notices import notice

RECORD = "fastfeed"  # the record's key among the callbacks' states
ORDER = ("seed", "shuffle", "drop_last")

Record = dict[str, Any]


class RecordKeeper(TrainerCallback):
    """Keeps the record in Trainer's own state, so that no checkpoint is ever without it."""

    def __init__(self, feed: Feed, resumes_stream: bool) -> None:
        self._feed = feed
        self._resumes_stream = resumes_stream
        self._state_key = "stream" if isinstance(feed, StreamFeed) else None
        if self._state_key is None and "weights" in feed.state_dict():
            self._state_key = "mixture"  # a mixture's order depends on its earlier weights, which its state holds
        if feed.contents().sampled:
            self._state_key = "sampler"  # a sampler's order depends on the random state that its epoch began with

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.stateful_callbacks[RECORD] = _record(self._feed, args)
        if self._resumes_stream:  # Trainer has decided to skip nothing, and checkpoints must store the user's value
            args.ignore_data_skip = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._state_key:
            state.stateful_callbacks[RECORD][self._state_key] = self._feed.state_dict()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Sets the epoch, which some versions of Trainer fail to do on resuming. A stream counts its own epochs."""
        if not isinstance(self._feed, StreamFeed):
            self._feed.set_epoch(int(state.epoch or 0))


def _record(feed: Feed, args: TrainingArguments) -> Record:
    order = {name: getattr(feed.sampling(), name) for name in ORDER}
    rows = feed.next_pass().samples_a_step * args.gradient_accumulation_steps
    return order | {"version": states.TRAINER_RECORD, "rows_a_step": rows}


def saved_record(checkpoint: Any, feed: Feed, args: TrainingArguments) -> Record | None:
    """Reads the record of the checkpoint that `train` was given. Without one, the feed's own order is assumed."""
    folder = get_last_checkpoint(args.output_dir) if checkpoint is True else checkpoint
    if not folder or not (path := Path(folder, TRAINER_STATE_NAME)).is_file():
        return None
    callbacks = json.loads(path.read_text("utf-8")).get("stateful_callbacks") or {}
    record: Record = callbacks.get(RECORD, _record(feed, args))
    if record.get("version") not in range(1, states.TRAINER_RECORD + 1):
        raise ValueError(f"{path} has fastfeed's record in version {record.get('version')}; upgrade fastfeed")
    record = states.trainer_record(record, feed.contents().traits)
    if args.ignore_data_skip:  # a stream then starts again, as a dataset does
        record.pop("stream", None)
    elif isinstance(feed, StreamFeed) and "stream" not in record:
        raise ValueError(
            "the checkpoint was not trained on a StreamFeed, so it has no place in this stream; "
            "pass ignore_data_skip=True to go on from the stream's start"
        )
    return record


def in_saved_order(wanted: Sampling, saved: Record) -> Sampling:
    if changed := [f"{name}={saved[name]}" for name in ORDER if saved[name] != getattr(wanted, name)]:
        notice(
            f"the checkpoint's batches were drawn with {', '.join(changed)}, and the run goes on so, to serve each row "
            "once; for the order that is asked for now, start a new run from the checkpoint's model"
        )
    return wanted._replace(**{name: saved[name] for name in ORDER})


def start(feed: Feed, saved: Record | None, args: TrainingArguments) -> tuple[Feed, RecordKeeper]:
    """Returns the feed as the run begins with it, and its callback. `auto_find_batch_size` may begin several times."""
    if isinstance(feed, StreamFeed):
        if saved and "stream" in saved:
            feed.load_state_dict(saved["stream"])
            args.ignore_data_skip = True
            return feed, RecordKeeper(feed, resumes_stream=True)
        feed.set_epoch(0)
    elif saved:
        if (rows := _record(feed, args)["rows_a_step"]) != saved["rows_a_step"]:
            notice(
                f"a step took {saved['rows_a_step']} rows before the checkpoint and takes {rows} now, so this epoch "
                "will repeat or miss rows; keep the product of batch size, ranks and gradient_accumulation_steps as "
                "it was"
            )
        if "mixture" in saved:
            feed = feed.rewound(saved["mixture"])
        if "sampler" in saved and feed.contents().sampled and not args.ignore_data_skip:
            try:
                feed = feed.rewound(saved["sampler"])
            except CannotResume as error:
                notice(f"the checkpoint's epoch goes on in a new order, as it would with a dataset, since {error}")
    return feed, RecordKeeper(feed, resumes_stream=False)
