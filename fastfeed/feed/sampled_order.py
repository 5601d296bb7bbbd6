"""Serve the order that the user's `sampler` or `batch_sampler` gives, share it among the ranks, and keep the place.

An *item* is what the sampler yields: an index, or a batch sampler's list of them. A *step* is the items that all ranks
together take at once. They are dealt as the feed's own positions are, unless the sampler shards the data by itself.
"""

import copy
import itertools
import json
import operator
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fastfeed.constants import UNSHUFFLED
from fastfeed.feed import ranks, under_lightning
from fastfeed.feed.interface import NextPass
from fastfeed.feed.order import Chosen
from fastfeed.feed.sampler import Draw, Sampler, Unindexed
from fastfeed.feed.schedule import Epoch, Schedule, Tail
from fastfeed.feed.state import CannotResume
from fastfeed.feed.supply import Plan, Supply
from fastfeed.notices import notice
from fastfeed.source.arrays import Array
from fastfeed.source.collated.snapshot import preserved_generators


@dataclass
class Place:
    """A feed's place in a sampler's order. Its first four fields mean what they do in own_order.py."""

    epoch: int = 0
    position: int = 0  # counts items
    started: bool = False
    requested: bool = False
    is_over: bool = False  # whether the pass has no step left
    last_step: Sequence[Any] = ()  # its checksum shows whether a resumed sampler gives the same pass again
    origin: dict[str, Any] | None = None  # what the sampler drew this pass from, once it has
    pending: Iterator[Any] | None = None  # the items that are left of a restored pass

    def __copy__(self) -> "Place":
        if self.pending is None:
            return replace(self)
        self.pending, pending = itertools.tee(self.pending)
        return replace(self, pending=pending)

    def following(self) -> "Place":
        return Place(self.epoch + 1) if self.started or (self.is_over and not self.requested) else self


@dataclass
class SampledOrder:
    sampler: Sampler
    cursor: Place = field(default_factory=Place)
    has_agreed: bool = False

    def __copy__(self) -> "SampledOrder":
        return replace(self, cursor=copy.copy(self.cursor))

    def restarted(self) -> "SampledOrder":
        return SampledOrder(self.sampler)

    def schedule(self, plan: Plan, items: int = 0) -> Schedule:
        """Only some callers give `items`, since a sampler may not know its length, or work hard to find it."""
        sampler = self.sampler
        batch_size = 1 if sampler.is_batched else plan.sampling.batch_size
        if sampler.shards:
            return Schedule(items, batch_size, 0, 1, Tail.DROPPED if plan.tail is Tail.DROPPED else Tail.UNEVEN)
        if plan.world_size > 1 and isinstance(sampler.given, Unindexed):
            raise ValueError(
                f"the feed cannot share an iterable dataset among {plan.world_size} ranks; let the dataset yield each "
                "rank's own share and pass world_size=1, or for text and tokens use StreamFeed"
            )
        if plan.tail is Tail.PADDED and (sampler.is_batched or not isinstance(sampler.given, Sized)):
            raise ValueError(
                f"the batches of a {sampler.name} cannot be evened out among {plan.world_size} ranks for an "
                "evaluation; pass batch_size and a sampler with a length, or no sampler"
            )
        return Schedule(items, batch_size, plan.rank, plan.world_size, plan.tail)

    def steps(self, plan: Plan) -> int:
        if not isinstance(self.sampler.given, Sized):
            raise TypeError(f"the feed has no length, since its {self.sampler.name} has none; count the steps yourself")
        return self.schedule(plan, len(self.sampler.given)).steps()

    def batches(self, prepare: Callable[[], Plan], early: Supply | None) -> Iterator[Any]:
        """`prepare` is called when the first batch is due. With `early`, the sampler is asked now, as by DataLoader."""
        is_restored = self.cursor.following().pending is not None
        return self._batches(prepare, self.sampler.open(early.given.workers) if early and not is_restored else None)

    def _batches(self, prepare: Callable[[], Plan], begin: Callable[[], Draw] | None) -> Iterator[Any]:
        if (epoch := under_lightning.begin_epoch()) is not None:  # Lightning tells only the user's sampler
            self.set_epoch(epoch)
        plan = prepare()
        workers = plan.supply.given.workers
        cursor = self.cursor = self.cursor.following()
        if cursor.pending is None:
            items, cursor.origin, seeds = (begin or self.sampler.open(workers))()
        else:
            items, cursor.pending, seeds = cursor.pending, None, workers.seeds(draws=False)
        cursor.started = True

        schedule = self.schedule(plan)
        served, ahead = itertools.tee(self._steps(items, schedule))
        # Ranks that later draw other samples with replacement, from a generator of the process, lose nothing by it.
        if schedule.world_size > 1 and not (self.has_agreed and self.sampler.repeats_samples):
            self._agree(next(copy.copy(served), [()])[0], plan)
        indices = map(operator.itemgetter(1), ahead)
        fetcher = plan.supply.fetcher
        batches = fetcher.fetch(indices, seeds) if fetcher else self._gathered(indices, plan, schedule)
        for batch, (step, _) in zip(batches, served, strict=False):
            cursor.position += len(step)
            cursor.last_step = step
            yield batch
        cursor.is_over = True

    def _steps(self, items: Iterator[Any], schedule: Schedule) -> Iterator[tuple[list[Any], Any]]:
        """Yield each step, and this rank's indices."""
        stride = schedule.stride
        first = schedule.rank * schedule.batch_size
        own: Any = first if self.sampler.is_batched else slice(first, first + schedule.batch_size)
        while len(step := list(itertools.islice(items, stride))) == stride:
            yield step, step[own]
        rest = schedule._replace(samples=len(step))
        if rest.tail is Tail.UNEVEN and rest.left_out():
            notice(f"an epoch leaves out the sampler's last {len(step)} item(s), too few to give each rank one")
        for tail in rest.blocks(Epoch(0, UNSHUFFLED, 0), 0, 1):
            yield step, [step[min(position, len(step) - 1)] for position in range(tail.first, tail.first + tail.rows)]

    def _gathered(self, indices: Iterator[Any], plan: Plan, schedule: Schedule) -> Iterator[Any]:
        """A sampler that may follow the loop, as one that mines hard examples does, is asked a batch at a time."""
        prefetch = plan.supply.prefetch
        is_settled = self.cursor.origin and self.cursor.origin["is_settled"]

        def blocks(first: int, salt: int) -> Iterator[Chosen]:
            for rows, alike in itertools.groupby(indices, _size):
                while run := list(itertools.islice(alike, prefetch.steps_per_block(rows) if is_settled else 1)):
                    yield Chosen.of(_checked(run, prefetch.pipeline.count), first, plan.world_size, salt)
                    first += len(run) * plan.world_size

        step = self.cursor.position // schedule.stride
        chosen = blocks(step * plan.world_size + plan.rank, plan.epoch(self.cursor.epoch).salt)
        if is_settled:
            return prefetch.batches(chosen)
        return itertools.chain.from_iterable(prefetch.batches([block]) for block in chosen)

    def _agree(self, first_step: Sequence[Any], plan: Plan) -> None:
        facts = {"data": plan.supply.pipeline.fingerprint, "a checksum of the first indices": _checksum(first_step)}
        advice = (
            f". For that, give the {self.sampler.name} a generator with one seed on all ranks; "
            "or, if each rank's sampler gives just its own share, pass world_size=1"
        )
        ranks.agree(plan.rank, plan.world_size, facts, advice)
        self.has_agreed = True

    def set_epoch(self, epoch: int, supply: Supply | None = None) -> None:
        self.sampler.set_epoch(epoch)
        is_pending = epoch == self.cursor.epoch and not self.cursor.started
        self.cursor = replace(self.cursor if is_pending else Place(epoch), requested=True)

    def state(self, supply: Supply) -> dict[str, Any]:
        """The sampler's part is one text, since torch.distributed.checkpoint needs the same keys in every state."""
        cursor = self.cursor
        of_sampler = {
            "has_begun": cursor.origin is not None,
            "origin": cursor.origin or self.sampler.present_origin(),
            "is_over": cursor.is_over,
            "last_step": [len(cursor.last_step), _checksum(cursor.last_step)],
        }
        data = supply.pipeline.fingerprint | {"sampler": self.sampler.name}
        return {"epoch": cursor.epoch, "position": cursor.position, "data": data, "sampler": json.dumps(of_sampler)}

    def restore(self, state: Mapping[str, Any], plan: Plan, rewinds: bool = False) -> None:
        """Draw the saved pass again, and go to its position. With `rewinds`, stay at the start of an unfinished one."""
        saved = json.loads(state["sampler"])
        cursor = Place(state["epoch"], state["position"], origin=saved["origin"])
        count, expected = saved["last_step"]
        with preserved_generators():
            is_own = self.sampler.return_to(saved["origin"])
            if not saved["has_begun"]:
                self.cursor = Place(cursor.epoch)
                return
            items = self.sampler.draw().items
            start, items = itertools.tee(items) if rewinds else (None, items)
            cursor.last_step = list(itertools.islice(items, cursor.position - count, cursor.position))
            cursor.pending, ahead = itertools.tee(items)
            cursor.is_over = saved["is_over"] or next(self._steps(ahead, self.schedule(plan)), None) is None
        if isinstance(self.sampler.given, Unindexed):  # it never ends, and Lightning stops at its length
            cursor.is_over |= cursor.position == operator.length_hint(self.sampler.given, -1)
        if cursor.is_over:
            cursor.pending = iter(())
        elif is_own and _checksum(cursor.last_step) != expected:
            raise CannotResume(
                f"the {self.sampler.name} does not give the saved epoch's indices again, so its rest is unknown; "
                "let the order depend only on set_epoch, or on a generator among the sampler's attributes"
            )
        elif rewinds:
            cursor = Place(cursor.epoch, origin=cursor.origin, pending=start)
        elif plan.supply.fetcher and cursor.position:
            plan.supply.fetcher.pipeline.check_can_resume()
        self.cursor = cursor

    def next_pass(self, plan: Plan) -> NextPass:
        whole = self.schedule(plan, operator.length_hint(self.sampler.given))
        steps = whole.steps(min(self.cursor.following().position, whole.samples))
        stride = whole.batch_size * plan.world_size
        samples = (whole.samples - whole.left_out()) * plan.world_size // whole.world_size
        if self.sampler.is_batched:  # its rows are unknown, and accelerate must take none of them for repeats
            samples = plan.supply.pipeline.count // stride * stride
        return NextPass(steps, samples, stride, plan.rank, plan.world_size)

    def describe(self, plan: Plan) -> list[str]:
        world_size = self.schedule(plan).world_size
        sharding = f" shared among {world_size} ranks" if world_size > 1 else ""
        about_rows = plan.supply.pipeline.summary(np.empty(0, np.int64), 0)[:1]
        return [f"in the order of the sampler {self.sampler.name}{sharding}", *about_rows]

    def record(self, supply: Supply) -> dict[str, Any]:
        """Return this order's part of a pickle. A restored pass is drawn again when that is opened."""
        return {
            "sampler": (self.sampler.given, self.sampler.is_batched),
            "workers": supply.given.workers.about_draws(),
            "cursor": vars(self.cursor) | {"pending": None},
            "state": None if self.cursor.pending is None else self.state(supply),
        }

    @staticmethod
    def unpickled(record: dict[str, Any], plan: Plan) -> "SampledOrder":
        order = SampledOrder(Sampler(*record["sampler"]), Place(**record["cursor"]))
        if record["state"]:
            order.restore(record["state"], plan)
            order.cursor.requested = record["cursor"]["requested"]
        return order


def _checksum(items: Iterable[Any]) -> int:
    return zlib.crc32(repr([item.tolist() if isinstance(item, Array) else item for item in items]).encode())


def _size(batch: Any) -> int:
    if not operator.length_hint(batch):
        raise ValueError(f"batch_sampler gave {batch!r:.40}; it must give lists of one index or more")
    return len(batch)


def _checked(run: list[Any], count: int) -> np.ndarray:
    """A gather does not check its indices, so the host does. Negative ones count from the end, as in Python."""
    indices = np.array(run)
    if indices.dtype.kind not in "iu" or indices.ndim != 2:
        raise TypeError(
            f"the sampler gave the key {run[0][0]!r:.40}, and stored rows have integer indices; "
            "pass residency='dataloader' to hand such keys to the dataset"
        )
    low, high = indices.min(), indices.max()
    if low < -count or high >= count:
        raise IndexError(f"the sampler gave index {high if high >= count else low}, and the data has {count:,} rows")
    indices = indices.astype(np.int64, copy=False)
    return indices % count if low < 0 else indices
