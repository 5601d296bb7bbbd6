"""What FastFeed and StreamFeed share: their common arguments, their copies, and what integrations ask of them."""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn, Self, cast

import torch

from fastfeed.arguments import integer, optional_integer
from fastfeed.backends import Backend
from fastfeed.backends.devices import choose_device
from fastfeed.feed.options import Options
from fastfeed.feed.ranks import Ranks
from fastfeed.feed.schedule import Tail
from fastfeed.migrations import pickles


class NextPass(NamedTuple):
    """The size of a feed's next pass. A stream knows neither its steps nor its samples, and gives 0 for both."""

    steps: int  # the steps that are left in the epoch
    samples: int  # the samples that a whole epoch serves, over all ranks
    samples_a_step: int  # over all ranks
    rank: int
    world_size: int


class Sampling(NamedTuple):
    """The settings that choose each batch's samples. A framework may have settings of its own for them."""

    batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool


class Contents(NamedTuple):
    """Describes what a feed's batches hold."""

    packed: bool
    pad_id: int
    ignore_index: int
    causal: bool = True  # whether they are language-model batches, and not columns
    by_length: bool = False
    mask_probability: float | None = None  # the one given to `masked`
    collated: bool = False  # whether a collator made them, which may be DataLoader's default
    stored: bool = True  # False on the DataLoader path
    sampled: bool = False  # whether the user's sampler orders them
    left_out: frozenset[str] = frozenset()  # the table's other inputs, such as images, which causal batches lack
    traits: frozenset[str] = frozenset()  # see `Reading.traits`


class BaseFeed:
    """A feed's own attributes are slots, so its `__dict__` holds just what a subclass or a user has added."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_cursor",
        "_drop_last",
        "_is_for_evaluation",
        "_options",
        "_ranks",
        "_seed",
        "_shuffle",
        "batch_size",
        "device",
    )

    _cursor: Any
    _options: Options

    def __new__(cls, *arguments: Any, **named: Any) -> Self:
        """Only an old pickle makes a feed with no arguments. It then names classes that migrations/ stands in for."""
        feed = super().__new__(cls)
        if not (arguments or named):
            pickles.begin_old_pickle(feed)
        return feed

    def __init__(
        self,
        batch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        device: torch.device | str | int | None,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        pickles.end_old_pickle(self)  # `__new__` mistakes a subclass without arguments for one
        self.batch_size = integer("batch_size", batch_size, 1)
        self.device = choose_device(device)
        self._seed = integer("seed", seed)
        self._shuffle = bool(shuffle)
        self._drop_last = bool(drop_last)
        self._is_for_evaluation = False
        self._ranks = Ranks(optional_integer("rank", rank, 0), optional_integer("world_size", world_size, 1))
        self._ranks.resolve()  # refuses impossible ranks before any data is read

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def repeat(self) -> Iterator[Any]:
        """Yield epoch after epoch, without end. The feed's state follows along."""
        while True:
            yield from self

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            f"a {type(self).__name__} serves whole batches, and has no rows to index; loop over it in place of the "
            "DataLoader, and under transformers import Trainer or Seq2SeqTrainer from fastfeed.integrations.trainer"
        )

    def __copy__(self) -> Self:
        """The copy shares the data, and has a position of its own."""
        other = object.__new__(type(self))
        _, slots = cast(tuple[Any, dict[str, Any]], object.__getstate__(self))
        for name, value in (slots | vars(self)).items():
            setattr(other, name, value)
        other._cursor = copy.copy(self._cursor)
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle names the feed's class and holds one record, which names nothing else of fastfeed's."""
        return object.__new__, (type(self),), self.__getstate__()

    def __getstate__(self) -> dict[str, Any]:
        """Return the part of the record that both feeds have. See pickling.py for its rules."""
        return {
            "version": pickles.FEED_RECORD,
            "sampling": tuple(self.sampling()),
            "ranks": tuple(self._ranks),
            "is_for_evaluation": self._is_for_evaluation,
            "options": vars(self._options) | {"backend": self._options.backend.value},
            "attributes": vars(self),
        }

    def _restore(self, record: dict[str, Any]) -> None:
        self.batch_size, self._seed, self._shuffle, self._drop_last = record["sampling"]
        self._ranks = Ranks(*record["ranks"])
        self._is_for_evaluation = record["is_for_evaluation"]
        self._options = Options(**record["options"] | {"backend": Backend(record["options"]["backend"])})
        self.device = self._options.device
        vars(self).update(record["attributes"])

    # What fastfeed's integrations ask of a feed. These are not public API.

    def sampling(self) -> Sampling:
        return Sampling(self.batch_size, self._seed, self._shuffle, self._drop_last)

    def with_sampling(self, sampling: Sampling) -> Self:
        """Return this feed if it already has these settings, and otherwise a copy at its start that has them."""
        if sampling == self.sampling():
            return self
        other = self._restarted()
        other.batch_size = integer("batch_size", sampling.batch_size, 1)
        _, other._seed, other._shuffle, other._drop_last = sampling
        return other

    def for_evaluation(self) -> Self:
        """Return a copy that serves the same rows in each pass, unshuffled, with the tail that accelerate expects."""
        other = self._restarted()
        other._shuffle = False
        other._is_for_evaluation = True
        return other

    def first_batch(self) -> Any:
        """Return the data's first rows, which are the same on every rank. The feed does not move."""
        other = self.for_evaluation()
        other._ranks = Ranks(0, 1)
        return next(iter(other))

    def _restarted(self) -> Self:
        other = copy.copy(self)
        other._cursor = self._cursor.restarted()
        return other

    def _tail(self, usual: Tail, world_size: int) -> Tail:
        if self._drop_last:
            return Tail.DROPPED
        return Tail.PADDED if self._is_for_evaluation and world_size > 1 else usual
