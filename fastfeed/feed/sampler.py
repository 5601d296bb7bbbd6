"""Draw from the user's sampler as DataLoader would, and note what each pass was drawn from, to draw it again."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from fastfeed.feed.dataloader import Workers
from fastfeed.feed.state import CannotResume
from fastfeed.source.collated.snapshot import GLOBAL_GENERATORS, is_generator, set_state, state_of

# The order of these samplers is settled once a pass has begun, so reading them ahead changes nothing.
SETTLED = (
    data.BatchSampler,
    data.DistributedSampler,
    data.RandomSampler,
    data.SequentialSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    list,
    range,
    tuple,
    np.ndarray,
    torch.Tensor,
)
LIST_ITERATORS = {type(iter(sequence)) for sequence in ([0], (0,), range(1))}
# A sampler that shards the data by itself has attributes like these.
RANK_COUNTS = ("num_replicas", "world_size", "num_processes", "dp_size")
RANKS = ("rank", "process_index")


class Draw(NamedTuple):
    """One pass over a sampler."""

    items: Any  # an iterator, or the sampler until it is drawn from
    origin: dict[str, Any]  # the sampler's `epoch` and `rank`, the `generators` as they were, and `is_settled`
    seeds: Any = None  # the generator that gives the workers' seed


class Unindexed:
    """Stands in for the sampler of an iterable dataset, which ends a pass by itself."""

    def __init__(self, dataset: Any, batch_size: int | None, drop_last: bool) -> None:
        self._loader = data.DataLoader(dataset, batch_size, drop_last=drop_last)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._loader.dataset, "set_epoch"):
            self._loader.dataset.set_epoch(epoch)


class Sampler:
    """With `is_batched`, each item of the `given` sampler makes a batch."""

    def __init__(self, given: Iterable[Any], is_batched: bool) -> None:
        self.given = given
        self.is_batched = is_batched
        self._chain: list[Any] = [given]  # it and the samplers that it wraps
        for outer in self._chain:
            inner = [getattr(outer, name, None) for name in ("sampler", "batch_sampler")]
            self._chain += [each for each in inner if each is not None and id(each) not in map(id, self._chain)]
        settled = [kind.__iter__ for kind in SETTLED]
        self._is_settled = all(getattr(type(each), "__iter__", None) in settled for each in self._chain)
        self.repeats_samples = any(getattr(each, "replacement", False) is True for each in self._chain)
        self.shards = self._attribute(*RANK_COUNTS)  # the number of ranks among which it shards the data, or None
        self.name = type(given).__name__ + (f" for one of {self.shards} ranks" if self.shards else "")

    def set_epoch(self, epoch: int) -> None:
        for each in self._chain:
            if hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def open(self, workers: Workers) -> Callable[[], Draw]:
        """Make the calls and draws of `iter(DataLoader)`, in its order, so that one seed gives both the same indices.

        Returns a function to call when the first batch is due.
        """
        is_asked_twice = workers.count and not workers.are_running
        opened = self._asked()
        seeds = workers.seeds()
        if is_asked_twice:
            opened = self._asked()
        if not workers.count:
            return lambda: self.draw(opened)._replace(seeds=seeds)
        drawn = self.draw(opened)._replace(seeds=seeds)  # workers get their first indices at once
        return lambda: drawn

    def draw(self, opened: Draw | None = None) -> Draw:
        """Make the sampler give its first item, for which most samplers draw the whole pass."""
        asked, origin, _ = opened or self._asked()
        with self._recording(origin):
            items = iter(asked)
            first = list(itertools.islice(items, 1))
        origin["is_settled"] = self._is_settled or self._walks_a_list(items)
        return Draw(itertools.chain(first, items), origin)

    def _walks_a_list(self, items: Iterator[Any]) -> bool:
        """Whether the whole pass is in a list, as after `return iter(indices)` or `yield from indices`."""
        if (delegate := getattr(items, "gi_yieldfrom", None)) is None:
            return type(items) in LIST_ITERATORS
        is_whole_pass = operator.length_hint(delegate) + 1 == operator.length_hint(self.given)
        return type(delegate) in LIST_ITERATORS and is_whole_pass

    def _asked(self) -> Draw:
        origin = self._origin({})
        if not self.is_batched:  # DataLoader's BatchSampler calls iter() only for the first batch
            return Draw(self.given, origin)
        with self._recording(origin):
            return Draw(iter(self.given), origin)

    @contextlib.contextmanager
    def _recording(self, origin: dict[str, Any]) -> Iterator[None]:
        """Keep the earlier state of each generator that the block draws from."""
        of_process = {"torch": torch.default_generator} if self._is_settled else GLOBAL_GENERATORS
        generators = of_process | self._own_generators()
        before = {name: state_of(generator) for name, generator in generators.items()}
        yield
        moved = {name: state for name, state in before.items() if state_of(generators[name]) != state}
        origin["generators"] = moved | origin["generators"]

    def present_origin(self) -> dict[str, Any]:
        """Return what the next pass would be drawn from. The generators of the process are the script's to save."""
        return self._origin({name: state_of(generator) for name, generator in self._own_generators().items()})

    def return_to(self, origin: dict[str, Any]) -> bool:
        """Set the epoch and the generators, those of the process too. Returns whether the origin is this rank's."""
        is_own = origin["rank"] == self._attribute(*RANKS)
        if origin["generators"] and not is_own:
            raise CannotResume(f"the state holds the random numbers of rank {origin['rank']}; save one on each rank")
        generators = GLOBAL_GENERATORS | self._own_generators()
        for name in origin["generators"].keys() & generators.keys():
            set_state(generators[name], origin["generators"][name])
        if origin["epoch"] is not None:
            self.set_epoch(origin["epoch"])
        return is_own

    def _origin(self, generators: dict[str, str]) -> dict[str, Any]:
        return {"epoch": self._attribute("epoch"), "rank": self._attribute(*RANKS), "generators": generators}

    def _own_generators(self) -> dict[str, Any]:
        found = [(at, *item) for at, each in enumerate(self._chain) for item in getattr(each, "__dict__", {}).items()]
        return {f"{at}.{name}": value for at, name, value in found if is_generator(value)}

    def _attribute(self, *names: str) -> int | None:
        values = (getattr(each, name, None) for each in self._chain for name in names)
        return next((value for value in values if type(value) is int), None)
