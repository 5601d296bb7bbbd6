"""The DataLoader path, for a dataset or a collator whose results cannot be stored.

The feed still chooses each batch's indices, so its order, ranks and state are those of stored data. torch's own
DataLoader makes the batches from them, with the user's workers.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sized
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, IterableDataset

from fastfeed.backends.operands import Block
from fastfeed.feed.order import Order
from fastfeed.feed.pipeline import Filled, Pipeline
from fastfeed.feed.prefetch import Inline, Sender, one_ahead
from fastfeed.feed.residency import HOST
from fastfeed.feed.schedule import Tail
from fastfeed.feed.state import CannotResume


@dataclasses.dataclass
class Workers:
    """DataLoader's other arguments, and the one draw that it makes at the start of a pass, for its workers' seed."""

    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    have_started: bool = False

    @property
    def count(self) -> int:
        return self.arguments.get("num_workers") or 0

    @property
    def are_initialized(self) -> bool:
        return bool(self.count and self.arguments.get("worker_init_fn"))

    @property
    def are_running(self) -> bool:
        return bool(self.have_started and self.count and self.arguments.get("persistent_workers"))

    def about_draws(self) -> dict[str, Any]:
        """Return the arguments that matter even where no worker runs."""
        names = {"generator", "num_workers", "persistent_workers"}
        return {name: value for name, value in self.arguments.items() if name in names}

    def seeds(self, draws: bool = True) -> torch.Generator:
        """Draw as DataLoader does, and return a generator that will make the same draw again."""
        generator = self.arguments.get("generator") or torch.default_generator
        seeds = torch.Generator(generator.device).set_state(generator.get_state())
        if draws and not self.are_running:
            torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
        self.have_started = True
        return seeds


class LoaderPipeline(Pipeline):
    """It stores nothing, and its batches are lists of indices."""

    tail = Tail.UNEVEN
    row_bytes = 8

    def __init__(self, dataset: Any, collate_fn: Any, workers: Workers, reason: str) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn
        self.workers = workers
        self.reason = reason  # why the data is not stored
        self.placement = HOST._replace(staged=False)
        self.order = Order(self.placement)

    @property
    def count(self) -> int:  # type: ignore[override]
        return len(self.dataset) if isinstance(self.dataset, Sized) else 0

    @property
    def fingerprint(self) -> dict[str, Any]:  # type: ignore[override]
        return {"rows": self.count}

    @property
    def tensors(self) -> list[torch.Tensor]:
        return []

    def check_can_resume(self) -> None:
        """Raise if the rest of an unfinished pass cannot be served."""
        if isinstance(self.dataset, IterableDataset):
            raise CannotResume(
                "an iterable dataset has no indices to go on from in the middle of an epoch; "
                "call set_epoch to start that epoch again, or for text and tokens use StreamFeed"
            )
        if self.workers.count and not self.workers.arguments.get("in_order", True):
            raise CannotResume(
                "with in_order=False, it is unknown which batches of the epoch were served; leave it out"
            )

    def fill(self, block: Block) -> Filled:
        return Filled(block, {None: self.order.samples(block, self.placement)})

    def split(self, filled: Filled) -> Iterable[Any]:
        return filled.buffers[None].tolist()

    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        return [f"{len(dropped):,} samples left out"] if len(dropped) else []

    def _numbers(self, source: int, sample: int, in_source: int) -> list[int]:
        return [sample]


class _Indices:
    """A DataLoader's sampler cannot be replaced, so this one is given each pass's indices."""

    of_pass: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.of_pass


class Fetcher(Inline):
    """Runs the DataLoader on the pipeline's indices, and sends its batches to the device."""

    pipeline: LoaderPipeline

    def __init__(self, pipeline: LoaderPipeline, device: torch.device) -> None:
        super().__init__(pipeline, device)
        self._sender = Sender(device, map_tensors) if device.type == "cuda" else None
        self._idle: list[tuple[DataLoader[Any], _Indices]] = []  # they keep their persistent workers

    def batches(self, blocks: Iterable[Block], seeds: torch.Generator | None = None) -> Iterator[Any]:
        return self.fetch(super().batches(blocks), seeds or self.pipeline.workers.seeds(draws=False))

    def fetch(self, indices: Iterator[Any], seeds: torch.Generator) -> Iterator[Any]:
        """Yield the batch for each list of indices. DataLoader draws its workers' seed from `seeds`."""
        loader, sampler = self._idle.pop() if self._idle else self._new_loader()
        sampler.of_pass = indices
        loader.generator = seeds if seeds.device == torch.get_default_device() else None
        try:
            if self._sender:
                # With no workers, reading ahead gains nothing, and would reorder the dataset's draws and the loop's.
                sent = map(self._sender.send, loader)
                yield from map(self._sender.receive, one_ahead(sent) if loader.num_workers else sent)
            elif self._device.type == "cpu":
                yield from loader
            else:
                yield from (map_tensors(lambda part: part.to(self._device), batch) for batch in loader)
        finally:
            self._idle.append((loader, sampler))

    def _new_loader(self) -> tuple[DataLoader[Any], _Indices]:
        pipeline = self.pipeline
        indices = _Indices()
        arguments = pipeline.workers.arguments | {"collate_fn": pipeline.collate_fn}
        if not isinstance(pipeline.dataset, IterableDataset):  # `batch_size` is there only if it is None
            arguments["sampler" if "batch_size" in arguments else "batch_sampler"] = indices
        return DataLoader(pipeline.dataset, **arguments), indices


def map_tensors(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply a function to a batch's tensors, and to other objects with a `to`. Containers keep their class."""
    if isinstance(batch, torch.Tensor | PackedSequence):
        return function(batch)
    if isinstance(batch, MutableMapping):
        other = copy.copy(batch)  # a BatchEncoding holds more than its items
        for key, member in batch.items():
            other[key] = map_tensors(function, member)
        return other
    if isinstance(batch, Mapping):
        return type(batch)({key: map_tensors(function, member) for key, member in batch.items()})  # type: ignore[call-arg]
    if type(batch) in (list, tuple) or hasattr(batch, "_make"):
        return getattr(batch, "_make", type(batch))([map_tensors(function, member) for member in batch])
    if dataclasses.is_dataclass(batch) and not hasattr(batch, "to"):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_tensors(function, getattr(batch, field.name)))
        return record
    moved = function(batch) if callable(getattr(batch, "to", None)) else None
    return batch if moved is None else moved
