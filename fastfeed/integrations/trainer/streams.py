"""Train on a StreamFeed. A checkpoint holds the feed's own state, so a resumed run skips no batches.

Trainer takes a loader with no length to be in its first epoch whenever it resumes. So the feed counts the epochs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from transformers import TrainingArguments

from fastfeed.feed import StreamFeed
from fastfeed.integrations.accelerate import Loader
from fastfeed.integrations.trainer import resume

STATE = "stream"  # its key in the record


class StreamLoader(Loader):
    def set_epoch(self, epoch: int) -> None:
        """Each pass starts the epoch after the last."""


class FollowStream(resume.FollowTraining):
    has_resumed = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Trainer has decided to skip nothing by now, and later checkpoints must store the user's own arguments."""
        super().on_train_begin(args, state, control, **kwargs)
        if self.has_resumed:
            args.ignore_data_skip = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.stateful_callbacks[resume.RECORD][STATE] = self._feed.state_dict()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Each pass starts the epoch after the last."""


def start(feed: StreamFeed, saved: resume.Record | None, args: TrainingArguments) -> FollowStream:
    """Put the feed where the run begins. `auto_find_batch_size` may begin it several times."""
    callback = FollowStream(feed)
    if saved and STATE in saved:
        feed.load_state_dict(saved[STATE])
        callback.has_resumed = args.ignore_data_skip = True
    else:
        feed.set_epoch(0)
    return callback


@contextlib.contextmanager
def resuming(dataset: Any, saved: resume.Record | None, args: TrainingArguments) -> Iterator[None]:
    """Around a run. With the user's own `ignore_data_skip`, the stream starts again, as a dataset does."""
    if not (saved and isinstance(dataset, StreamFeed)):
        yield
    elif args.ignore_data_skip:
        saved.pop(STATE, None)
        yield
    elif STATE not in saved:
        raise ValueError(
            "the checkpoint was not trained on a StreamFeed, so it has no place in this stream; "
            "pass ignore_data_skip=True to go on from the stream's start"
        )
    else:
        try:
            yield
        finally:
            args.ignore_data_skip = False  # if the run failed before it began
