"""Hand Trainer's collator to a feed, which runs it once over its dataset."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import transformers

from fastfeed.feed import FastFeed
from fastfeed.integrations.trainer import batches, collators
from fastfeed.integrations.trainer.settings import Warn
from fastfeed.source.collated.calls import CollatorFailed, RandomDataset
from fastfeed.source.collated.size import TooLarge

LABEL_COLUMNS = {"label", "label_ids"}  # Trainer keeps them for the collator, whatever the model takes


class Handover:
    """Keeps the feeds that it has made, since Trainer builds its loaders again for each evaluation."""

    def __init__(self) -> None:
        self._made: list[tuple[FastFeed, Any, FastFeed]] = []

    def feed_for(self, feed: FastFeed, collator: Any, used: Collection[str] | None, warn: Warn) -> FastFeed:
        """`feed` itself if it needs no collator, or cannot take one. `used` are the columns that the model takes."""
        if feed.given().dataset is None or collators.is_known(collator, feed.contents()):
            return feed
        for given, its_collator, made in self._made:
            if given is feed and its_collator is collator:
                return made
        made = _with_collator(feed, functools.partial(_collate, collator, used) if used else collator, warn)
        self._made.append((feed, collator, made))
        return made


def _with_collator(feed: FastFeed, collator: Any, warn: Warn) -> FastFeed:
    """Or `feed` itself, where a released program may have relied on a collator that only pads the feed's columns."""
    try:
        made = feed.with_collator(collator)
    except (CollatorFailed, RandomDataset, TooLarge) as error:
        obstacle = str(error)
    except ValueError as error:
        raise ValueError(f"data_collator is handed to the feed as its collate_fn, and {error}") from error
    else:
        batch = made.first_batch()
        if not (isinstance(batch, Mapping) and "label" in batch and "labels" not in batch):
            return made
        obstacle = "it gives `label`, where a model takes `labels`"
    warn(f"data_collator could not be handed to the feed, so it is only tried on one batch: {obstacle}")
    return feed


def _collate(collator: Any, used: Collection[str], samples: list[Any]) -> Any:
    names = {*used, *LABEL_COLUMNS}
    return collator([batches.only(names, sample) for sample in samples])


def check_one_collator(feed: FastFeed, collator: Any, processing_class: Any) -> None:
    """For a feed that the user gave a `collate_fn`. Trainer's defaults stand for "not given"."""
    defaults = transformers.default_data_collator, transformers.DataCollatorWithPadding(processing_class)
    if collator not in (feed.given().collate_fn, *defaults):
        name = getattr(collator, "__name__", type(collator).__name__)
        raise ValueError(
            f"data_collator={name} would not run, since the feed's batches are made by its own collate_fn; "
            "pass the same object to both, or leave data_collator out"
        )
