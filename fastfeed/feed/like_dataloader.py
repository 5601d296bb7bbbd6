"""Take DataLoader's arguments by its rules, and stand in for the attributes that scripts read from one."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler

from fastfeed.arguments import check_dataloader_arguments
from fastfeed.feed import loading
from fastfeed.feed.dataloader import Workers, map_tensors
from fastfeed.feed.order import Chosen
from fastfeed.feed.sampler import Sampler, Unindexed
from fastfeed.feed.supply import Supply

USUAL_BATCH = 64  # at which a collator is tried, if a batch sampler does not tell its size


class _LeftOut:
    """The default of `shuffle`. It is true, but gives way to a sampler, which an explicit True contradicts."""

    def __repr__(self) -> str:
        return "True"


SHUFFLE_BY_DEFAULT: Any = _LeftOut()


class Arguments(NamedTuple):
    """The arguments that a feed shares with DataLoader, but for the collator."""

    data: Any
    batch_size: int | None
    shuffle: bool
    drop_last: bool
    sampler: Any
    batch_sampler: Any
    others: dict[str, Any]

    @property
    def is_unbatched(self) -> bool:
        return self.batch_size is None and self.batch_sampler is None

    @property
    def largest_batch(self) -> int:
        if self.batch_sampler is None:
            return self.batch_size or 1
        if isinstance(self.batch_sampler, list | tuple) and self.batch_sampler:
            return max(map(operator.length_hint, self.batch_sampler))
        size = getattr(self.batch_sampler, "batch_size", None)
        return size if isinstance(size, int) else USUAL_BATCH

    def check(self) -> None:
        check_dataloader_arguments(dict.fromkeys(self.others))  # as None, only their names count
        samplers = {"batch_sampler": self.batch_sampler, "sampler": self.sampler}
        orders = [name for name, value in samplers.items() if value is not None]
        for name in orders:
            if isinstance(samplers[name], str) or not isinstance(samplers[name], Iterable):
                raise TypeError(f"{name}={samplers[name]!r:.40} gives no indices; pass your DataLoader's `{name}`")
        orders += ["an iterable dataset"] * isinstance(self.data, IterableDataset)
        orders += ["shuffle"] * bool(self.shuffle and self.shuffle is not SHUFFLE_BY_DEFAULT)
        if len(orders) > 1:
            raise ValueError(
                f"both {orders[0]} and {orders[1]} would choose the order of the samples; leave out either"
            )
        if self.batch_sampler is not None and (self.batch_size not in (1, None) or self.drop_last):
            raise ValueError("batch_sampler makes whole batches; leave out batch_size and drop_last")

    def workers(self) -> Workers:
        """Unless DataLoader must make the batches itself, or none, it is handed their indices."""
        makes_batches = self.is_unbatched or isinstance(self.data, IterableDataset)
        sizes = {"batch_size": self.batch_size, "drop_last": self.drop_last} if makes_batches else {}
        return Workers(self.others | sizes)

    def chosen_sampler(self, supply: Supply) -> Sampler | None:
        """Return what chooses the order in the feed's place, if anything does."""
        if isinstance(self.data, IterableDataset):
            return Sampler(Unindexed(self.data, self.batch_size, self.drop_last), is_batched=True)
        if self.sampler is not None or self.batch_sampler is not None:
            is_batched = self.sampler is None or self.is_unbatched
            sampler = Sampler(self.batch_sampler if self.sampler is None else self.sampler, is_batched)
            loading.check_indexable(supply.given, supply.pipeline, sampler.name)
            return sampler
        generator = self.others.get("generator")
        if not (self.is_unbatched or (generator and self.shuffle)):
            return None
        loading.check_order(supply.pipeline, "generator")
        rows = supply.given.dataset if supply.fetcher else range(supply.pipeline.count)
        return Sampler(
            RandomSampler(rows, generator=generator) if self.shuffle else SequentialSampler(rows), self.is_unbatched
        )


class Rows:
    """The `dataset` of a feed whose rows are not the items of one, such as packs, windows or the rows of a file."""

    def __init__(self, supply: Supply) -> None:
        self._supply = supply

    def __len__(self) -> int:
        return self._supply.pipeline.count

    def __getitem__(self, index: int) -> Any:
        row = range(len(self))[index]
        [batch] = self._supply.prefetch.batches([Chosen.of(np.array([[row]], np.int64))])
        return map_tensors(operator.itemgetter(0), batch)


class OwnSampler(SequentialSampler):
    """The `sampler` of a feed that was given none. Lightning calls `set_epoch`, and scripts divide by its length.

    For `overfit_batches`, Lightning would try to rebuild a loader whose sampler is of any other class.
    """

    def __init__(self, set_epoch: Callable[[int], None], count: Callable[[], int]) -> None:
        self.set_epoch = set_epoch
        self._count = count

    def __len__(self) -> int:
        return self._count()

    def __iter__(self) -> NoReturn:
        raise TypeError("the feed's own order has no sampler to loop over; ask feed.origins(step) for a batch's rows")
