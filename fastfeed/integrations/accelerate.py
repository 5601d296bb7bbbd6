"""Let accelerate see a feed's epochs.

`prepare()` passes a feed through untouched, which is right, since the feed shards itself. But `accumulate()` would
miss the end of an epoch, and `skip_first_batches` would fail. `loader(feed)` mends both.

On W ranks, accelerate steps a prepared scheduler W times for each optimizer step, since it expects one that was sized
by an unsharded DataLoader. A feed's length is already one rank's, so `loader` warns of a schedule that ends early.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import GradientState, is_initialized

from fastfeed import launcher
from fastfeed.feed import FastFeed, Feed, StreamFeed
from fastfeed.notices import notice
from fastfeed.upstream.accelerate import prepared_schedulers

__all__ = ["loader"]

SCHEDULE_RULE = (
    "accelerate steps a prepared scheduler {ranks} times a step, and len() of a feed already counts one rank's steps; "
    "multiply the scheduler's warmup and total steps by accelerator.num_processes"
)


def loader(feed: Feed, *, evaluation: bool = False, accelerator: Accelerator | None = None) -> "Loader":
    """Wraps a feed for use as accelerate's DataLoader.

    With `evaluation`, it is unshuffled, and its last step is padded in the way that `gather_for_metrics` undoes.
    In training on several ranks, it warns of settings and schedulers of `accelerator` that do not suit a feed.
    """
    if evaluation:
        return Loader(feed.for_evaluation(), evaluation=True)
    return Loader(feed, evaluation=False, edit=_SetupCheck(feed, accelerator))


def _unchanged(batch: Any) -> Any:
    return batch


class Loader:
    """A feed with the attributes of a DataLoader. Each batch passes through `edit`.

    `skip_first_batches` builds a real DataLoader from these attributes, around the batch sampler. So the batch sampler
    yields whole batches, and the dataset and the collator hand them on unchanged.
    """

    sampler = None
    prefetch_factor = None
    collate_fn = staticmethod(_unchanged)

    def __init__(self, feed: Feed, evaluation: bool, edit: Callable[[Any], Any] = _unchanged) -> None:
        self.feed = feed
        self.batch_size = feed.batch_size
        self.dataset = _Dataset(feed)
        self.batch_sampler = _BatchSampler(feed, evaluation, edit)
        self.generator = torch.Generator()  # or that DataLoader would draw from the global generator

    def __len__(self) -> int:
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        self.feed.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.feed.load_state_dict(state)


class _Dataset:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __len__(self) -> int:
        return _sized(self._feed).next_pass().samples

    def __getitems__(self, batch: Any) -> Any:
        return batch


class _BatchSampler(DataLoaderStateMixin):
    """Yields the feed's batches, and tells accelerate which is the last and how many of its rows are not repeats."""

    def __init__(self, feed: Feed, evaluation: bool, edit: Callable[[Any], Any]) -> None:
        self.feed = feed
        self.set_epoch = feed.set_epoch
        self._evaluation = evaluation
        self._edit = edit

    @property
    def gradient_state(self) -> GradientState:
        return GradientState()

    def __len__(self) -> int:
        return len(_sized(self.feed))

    def __iter__(self) -> Iterator[Any]:
        stride = self.feed.next_pass().samples_a_step
        self.begin()
        try:
            with contextlib.closing(self.feed.with_last()) as steps:
                for batch, self.end_of_dataloader, samples in steps:
                    self.remainder = samples % stride if self._evaluation else -1
                    yield self._edit(batch)
        finally:
            self.end()


def _sized(feed: Feed) -> FastFeed:
    if isinstance(feed, StreamFeed):
        raise TypeError("a StreamFeed has no length; count the steps yourself, as with max_steps")
    return feed


class _SetupCheck:
    """Passes batches on unchanged, and warns of settings that go wrong on several ranks since a feed shards itself."""

    def __init__(self, feed: Feed, accelerator: Accelerator | None) -> None:
        self._feed = feed
        self._accelerator = accelerator
        self._schedules: list[_ScheduleCheck] | None = None

    def __call__(self, batch: Any) -> Any:
        if self._schedules is None:  # by the first batch, everything has been prepared
            self._schedules = self._start()
        for schedule in self._schedules:
            schedule.at_batch()
        return batch

    def _start(self) -> list["_ScheduleCheck"]:
        _, ranks = launcher.rank_and_world_size()
        if ranks == 1 or not is_initialized():
            return []
        if self._accelerator is None:
            notice(
                f"the learning rate schedule may end early: {SCHEDULE_RULE.format(ranks=ranks)}. "
                "To have it checked, call loader(feed, accelerator=accelerator)"
            )
            return []
        if self._accelerator.split_batches:
            notice(
                f"split_batches=True has no effect on a feed: each of the {ranks} ranks gets "
                f"{self._feed.batch_size} rows; leave it out, and give the feed one rank's batch size"
            )
        batches = operator.length_hint(self._feed) or None
        schedulers = filter(_steps_for_each_rank, prepared_schedulers(self._accelerator))
        return [_ScheduleCheck(prepared, ranks, batches) for prepared in schedulers]


def _steps_for_each_rank(prepared: Any) -> bool:
    if type(prepared) is not AcceleratedScheduler:  # DeepSpeed's and Megatron's leave the stepping to their engines
        return False
    return prepared.step_with_optimizer and not prepared.split_batches and hasattr(prepared.scheduler, "last_epoch")


class _ScheduleCheck:
    """Warns once of a schedule that ends early. The run's length is unknown, so that may show only at its end."""

    def __init__(self, prepared: AcceleratedScheduler, ranks: int, batches_an_epoch: int | None) -> None:
        self._scheduler = prepared.scheduler
        self._accumulation = prepared.gradient_state.num_steps
        self._ranks = ranks
        self._length = length = _stated_length(prepared.scheduler)
        self._batches_past_end: int | None = None  # None until the schedule has been seen to run
        self._has_warned = False
        if length and batches_an_epoch and self._scheduler.last_epoch == 0:
            is_whole_epochs = length % math.ceil(batches_an_epoch / self._accumulation) == 0
            if is_whole_epochs and length % ranks:  # so it cannot have been multiplied by the ranks
                self._warn(f"will end after {math.ceil(length / ranks)} of its {length} steps")

    def at_batch(self) -> None:
        if not self._has_ended():
            self._batches_past_end = 0
        elif self._batches_past_end is not None:
            self._batches_past_end += 1
            if self._batches_past_end > self._accumulation:  # a loop may draw a step more than it trains on
                self._warn("has ended, and training goes on")

    def _has_ended(self) -> bool:
        if self._length:
            return self._scheduler.last_epoch >= self._length
        rates = [group["lr"] for group in self._scheduler.optimizer.param_groups]
        return all(not torch.is_tensor(rate) and rate == 0 for rate in rates)  # reading a tensor would synchronize

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            notice(f"the learning rate schedule {what}: {SCHEDULE_RULE.format(ranks=self._ranks)}")


def _stated_length(scheduler: Any) -> int | None:
    """Returns the steps that a scheduler was sized for, if it is one of torch's or transformers' that states them."""
    stated = [getattr(scheduler, name, None) for name in ("total_steps", "T_max")]
    stated += [getattr(rule, "keywords", {}).get("num_training_steps") for rule in getattr(scheduler, "lr_lambdas", [])]
    return next((int(steps) for steps in stated if steps), None)
