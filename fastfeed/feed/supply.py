"""A feed's data, ready to serve on the path that suits it, and the settings that one pass over it has."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fastfeed.constants import UNSHUFFLED
from fastfeed.feed import loading
from fastfeed.feed.columns.pipeline import ColumnPipeline
from fastfeed.feed.dataloader import Fetcher, LoaderPipeline, Workers
from fastfeed.feed.interface import Contents, Sampling
from fastfeed.feed.loading import Collator, Given
from fastfeed.feed.options import Options
from fastfeed.feed.permutation import hash_key
from fastfeed.feed.pipeline import Pipeline
from fastfeed.feed.prefetch import Inline, prefetcher
from fastfeed.feed.schedule import Epoch, Tail
from fastfeed.source.builders import as_columns
from fastfeed.source.collated.snapshot import Part, preserved_generators
from fastfeed.source.options import Reading


@dataclass(frozen=True, eq=False)
class Supply:
    """Copies of a feed share this, so a change of the data or of its order makes a new one."""

    given: Given
    options: Options
    pipeline: Pipeline
    prefetch: Inline
    left_out: frozenset[str] = frozenset()  # see `Reading`
    traits: frozenset[str] = frozenset()
    watched: tuple[Part, ...] = ()  # the state of the user's code that the stored batches depend on

    @staticmethod
    def load(data: Any, given: Given, options: Options, seed: int) -> "Supply":
        reading = Reading()
        with preserved_generators() if given.runs_code else contextlib.nullcontext():  # even an import may draw
            pipeline = loading.load(data, given, options, seed, reading)
        found = frozenset(reading.left_out), frozenset(reading.traits), tuple(loading.watched(given, pipeline))
        return Supply(given, options, pipeline, _prefetcher(pipeline, options.device), *found)

    @staticmethod
    def unpickled(pipeline: Pipeline, options: Options, about_draws: dict[str, Any], *reading: Any) -> "Supply":
        given = Given(Workers(about_draws))
        if isinstance(pipeline, LoaderPipeline):
            given = Given(pipeline.workers, pipeline.dataset, pipeline.collate_fn)
        return Supply(given, options, pipeline, _prefetcher(pipeline, options.device), *reading)

    @property
    def fetcher(self) -> Fetcher | None:
        """What runs the DataLoader, if the data takes that path."""
        return self.prefetch if isinstance(self.prefetch, Fetcher) else None

    def using(self, pipeline: Pipeline) -> "Supply":
        if pipeline is self.pipeline:
            return self
        return replace(self, pipeline=pipeline, prefetch=_prefetcher(pipeline, self.options.device))

    def with_collator(self, collate_fn: Collator, arguments: dict[str, Any], seed: int) -> "Supply":
        """`arguments` are for DataLoader, and count only if the feed has no workers of its own."""
        workers = Workers(self.given.workers.arguments)
        given = replace(self.given, collate_fn=collate_fn, workers=workers)
        other = Supply.load(given.dataset, given, self.options, seed)
        if not workers.count:  # only now, since Trainer's worker_init_fn is no reason not to store the data
            workers.arguments = workers.arguments | arguments
        return other

    def up_to_date(self, seed: int) -> "Supply":
        """A script may change its dataset or its collator between epochs, as with `dataset.set_epoch`."""
        changed = next((part for part in self.watched if part.has_changed()), None)
        if changed is None:
            return self
        table = self.pipeline.table if isinstance(self.pipeline, ColumnPipeline) else None
        if not (table and (table.positional or table.layout)):  # DataLoader would not give the feed's own dicts
            dataset = self.given.dataset
            is_wrapped = self.given.is_built and self.given.collate_fn is None  # no other builder's data is watched
            return Supply.load(as_columns(dataset) if is_wrapped else dataset, self.given, self.options, seed)
        pipeline = loading.through_dataloader(self.given, self.options, f"`{changed.name}` has been changed")
        return replace(self.using(pipeline), watched=())

    def contents(self) -> Contents:
        table = self.pipeline.table if isinstance(self.pipeline, ColumnPipeline) else None
        return Contents(
            causal=table is None and not self.fetcher,
            packed=self.options.pack,
            by_length=bool(table and table.by_length),
            mask_probability=table.mask_probability if table else None,
            pad_id=self.options.pad_id,
            ignore_index=self.options.ignore_index,
            collated=bool(self.fetcher or (table and table.layout)),
            stored=not self.fetcher,
            left_out=self.left_out,
            traits=self.traits,
        )

    def describe(self, about_order: list[str]) -> list[str]:
        """Return the facts for `repr`, which say which path the data takes and why."""
        pipeline = self.pipeline
        device = self.options.device
        about_rows = [f"{pipeline.count:,} samples", *about_order]
        if isinstance(pipeline, LoaderPipeline):
            path = f"to {device} through a DataLoader with {pipeline.workers.count} workers"
            return [path, *about_rows, f"not stored since {pipeline.reason}"]
        place = f"on {device}{' from the host' if pipeline.placement.staged else ''}"
        nbytes = sum(tensor.nbytes for tensor in pipeline.tensors)
        reason = ["stored since each sample came out alike twice"] if self.given.runs_code else []
        return [place, f"{nbytes:,} bytes", *about_rows, *reason]


def _prefetcher(pipeline: Pipeline, device: torch.device) -> Inline:
    return Fetcher(pipeline, device) if isinstance(pipeline, LoaderPipeline) else prefetcher(pipeline, device)


class Plan(NamedTuple):
    """What a feed tells its order. It is made anew for each use, since the process group may start late."""

    supply: Supply
    sampling: Sampling
    rank: int
    world_size: int
    tail: Tail  # what becomes of a short last step. If it is UNEVEN, an order may fill it instead
    is_for_evaluation: bool

    def epoch(self, number: int) -> Epoch:
        seed = self.sampling.seed
        key = hash_key(seed, number) if self.sampling.shuffle else UNSHUFFLED
        # In evaluation, a mixture serves the same rows in each pass.
        return Epoch(0 if self.is_for_evaluation else number, key, hash_key("salt", seed, number))
