"""Let accelerate see a feed's epochs.

`prepare()` passes a feed through untouched, which is right, since the feed shards itself. But `accumulate()` would
miss the end of an epoch, and `skip_first_batches` would fail. `loader(feed)` mends both.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState, is_initialized

from fastfeed import launcher
from fastfeed.feed import FastFeed, Feed, StreamFeed
from fastfeed.feed.interface import NextPass
from fastfeed.integrations import schedulers
from fastfeed.notices import notice
from fastfeed.upstream.accelerate import living_accelerators

__all__ = ["loader"]


def loader(feed: Feed, *, evaluation: bool = False, accelerator: Accelerator | None = None) -> "Loader":
    """A feed for accelerate.

    With `evaluation`, it is unshuffled, and its last step is padded in the way that `gather_for_metrics` undoes.
    In training on several ranks, it warns of settings and schedulers of `accelerator` that do not suit a feed. Without
    one, it looks for every Accelerator in the process.
    """
    if evaluation:
        return Loader(feed.for_evaluation(), evaluation=True)
    return Loader(feed, evaluation=False, edit=_SetupCheck(feed, accelerator))


def _same(batch: Any) -> Any:
    return batch


class _SetupCheck:
    """Hands batches on unchanged, and warns of settings that go wrong on several ranks because a feed shards itself."""

    def __init__(self, feed: Feed, accelerator: Accelerator | None) -> None:
        self._feed = feed
        self._accelerator = accelerator
        self._schedulers: list[schedulers.SchedulerCheck] | None = None

    def __call__(self, batch: Any) -> Any:
        if self._schedulers is None:  # by the first batch, everything has been prepared
            self._schedulers = self._start()
        for check in self._schedulers:
            check.at_batch()
        return batch

    def _start(self) -> list[schedulers.SchedulerCheck]:
        _, processes = launcher.rank_and_world_size()
        if processes == 1:
            return []
        accelerators = [self._accelerator] if self._accelerator else living_accelerators()
        if not accelerators and is_initialized():
            notice(
                "loader(feed) found no Accelerator, so it cannot warn of a learning rate schedule that ends early on "
                f"{processes} ranks; call loader(feed, accelerator=accelerator)"
            )
        if any(accelerator.split_batches for accelerator in accelerators):
            notice(
                f"split_batches=True has no effect on a feed: each of the {processes} ranks gets "
                f"{self._feed.batch_size} rows; leave it out, and give the feed one rank's batch size"
            )
        checks = [check for accelerator in accelerators for check in schedulers.checks(accelerator, processes)]
        for check in () if isinstance(self._feed, StreamFeed) else checks:
            check.at_start(len(_sized(self._feed)))
        return checks


class _Passes(DataLoaderStateMixin):
    """The batches, while telling accelerate which one is the last. The feed's state follows the batches handed out."""

    def __init__(self, feed: Feed, evaluation: bool, edit: Callable[[Any], Any]) -> None:
        self.feed = feed
        self._edit = edit
        self._evaluation = evaluation
        self.set_epoch = feed.set_epoch

    @property
    def gradient_state(self) -> GradientState:
        return GradientState()

    def __len__(self) -> int:
        return len(_sized(self.feed))

    def __iter__(self) -> Iterator[Any]:
        coming = self.feed.next_pass()
        self.begin()
        try:
            with contextlib.closing(_batches(self.feed, coming)) as batches:
                for batch, self.end_of_dataloader, samples in batches:
                    self.remainder = samples % coming.samples_a_step if self._evaluation else -1
                    yield self._edit(batch)
        finally:
            self.end()


def _batches(feed: Feed, coming: NextPass) -> Generator[tuple[Any, bool, int]]:
    """Each batch, whether it is the last, and a count of samples whose remainder is the last step's."""
    if isinstance(feed, StreamFeed):
        return ((step.batch, is_last, step.rows) for step, is_last in feed.steps(marks_the_last=True))
    return ((batch, step == coming.steps, coming.samples) for step, batch in enumerate(feed, 1))


def _sized(feed: Feed) -> FastFeed:
    if isinstance(feed, StreamFeed):
        raise TypeError("a StreamFeed has no length; count the steps yourself, as with max_steps")
    return feed


class _Samples:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed

    def __len__(self) -> int:
        return _sized(self._feed).next_pass().samples

    def __getitems__(self, batch: Any) -> Any:
        return batch


class Loader:
    """`skip_first_batches` builds a real DataLoader from these attributes, around the batch sampler.

    So the batch sampler yields whole batches, and the dataset and the collator hand them on unchanged.
    """

    sampler = None
    prefetch_factor = None
    collate_fn = staticmethod(_same)

    def __init__(self, feed: Feed, evaluation: bool, edit: Callable[[Any], Any] = _same) -> None:
        self.feed = feed
        self.batch_size = feed.batch_size
        self.dataset = _Samples(feed)
        self.batch_sampler = _Passes(feed, evaluation, edit)
        self.generator = torch.Generator()  # or that DataLoader would draw from the global one

    def __len__(self) -> int:
        return len(_sized(self.feed))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batch_sampler)

    def set_epoch(self, epoch: int) -> None:
        self.feed.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.feed.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.feed.load_state_dict(state)
