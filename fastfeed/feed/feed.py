"""FastFeed, which joins the supply of its data to an order: its own, or a sampler's."""

import copy
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Self

import torch

from fastfeed.arguments import integer, one_of
from fastfeed.constants import FILLER, IGNORE_INDEX
from fastfeed.feed import like_dataloader, loading, options, pickling, under_lightning
from fastfeed.feed.interface import BaseFeed, Contents, NextPass, Sampling
from fastfeed.feed.loading import Collator, Given
from fastfeed.feed.own_order import Cursor, OwnOrder
from fastfeed.feed.pipeline import Origin
from fastfeed.feed.residency import HOST
from fastfeed.feed.sampled_order import SampledOrder
from fastfeed.feed.sampler import Sampler
from fastfeed.feed.schedule import Tail
from fastfeed.feed.state import CannotResume, check_fits, check_form, comparable, phases_of
from fastfeed.feed.supply import Plan, Supply
from fastfeed.migrations import pickles, states
from fastfeed.notices import notice, tentatively

STATE_FORM = {"version": int, "seed": int, "shuffle": bool, "epoch": int, "position": int, "data": dict}


class FastFeed(BaseFeed):
    """A DataLoader replacement that keeps the data on the device, and builds batches there.

    `tokens` is rows of ids, one stream of them, a list of documents, a table, a dataset, or paths to any of these. A
    language-model batch is a dict for `model(**batch)`: `input_ids`, unshifted `labels`, and `shift_labels`. An epoch
    serves each sample once, in an order that depends only on `seed` and the epoch, and a batch is never overwritten.

    `pad_id`, `eos_id` and `tokenizer` find documents, which are padded to `seq_len` or, with `pack`, share rows.
    `sampler`, `batch_sampler` and `collate_fn` are DataLoader's. A dataset or a collator whose results cannot be stored
    runs in torch's DataLoader, with its other arguments, and `print(feed)` says why.
    `rank` and `world_size` default to torch.distributed's. docs/api.md lists every argument.
    """

    __slots__ = ("_supply",)

    _cursor: OwnOrder | SampledOrder
    batch_size: Any  # None beside a batch sampler, as in DataLoader

    def __init__(
        self,
        tokens: Any = None,
        batch_size: int | None = 1,
        *,
        seq_len: int | None = None,
        shuffle: bool = like_dataloader.SHUFFLE_BY_DEFAULT,
        seed: int = 0,
        drop_last: bool = False,
        output: str = "dict",
        device: torch.device | str | int | None = None,
        vocab_size: int | None = None,
        pad_id: int | None = None,
        eos_id: int | None = None,
        pack: bool = False,
        tokenizer: Any = None,
        token_dtype: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        residency: str = "auto",
        backend: str = "auto",
        overflow: str | None = None,
        ignore_index: int = IGNORE_INDEX,
        collate_fn: Collator | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        **dataloader_arguments: Any,
    ) -> None:
        data = dataloader_arguments.pop("dataset", None) if tokens is None else tokens
        shared = like_dataloader.Arguments(
            data, batch_size, shuffle, drop_last, sampler, batch_sampler, dataloader_arguments
        )
        shared.check()
        rows = 1 if batch_size is None else batch_size
        super().__init__(rows, shuffle, seed, drop_last, device, rank, world_size)
        read_options = options.for_reading(
            seq_len, pad_id, eos_id, pack, tokenizer, token_dtype, overflow, ignore_index
        )
        obstacle = "batch_size=None asks for single samples" if shared.is_unbatched else None
        if one_of("residency", residency, "auto", "device", "host", "dataloader") == "dataloader":
            residency, obstacle = "auto", "residency='dataloader' asks for that"
        self._options = options.for_serving(read_options, self.device, output, vocab_size, residency, backend)
        is_sampled = sampler is not None or batch_sampler is not None
        given = Given(shared.workers(), data, collate_fn, read_options, shared.largest_batch, obstacle, is_sampled)
        self._supply = Supply.load(data, loading.with_dataset(given), self._options, self._seed)
        self._cursor = OwnOrder()
        if chosen := shared.chosen_sampler(self._supply):
            self._cursor, self._shuffle = SampledOrder(chosen), False
            self.batch_size = batch_size if batch_sampler is None else None
        self._cursor.schedule(self._plan())  # refuses data that makes no step

    @property
    def dataset(self) -> Any:
        """The dataset that the feed was given, if each of its items is one row, and otherwise the feed's rows."""
        supply = self._supply
        dataset = supply.given.dataset
        is_row_by_row = supply.fetcher or (dataset is not None and len(dataset) == supply.pipeline.count)
        return vars(self).get("dataset", dataset if is_row_by_row else like_dataloader.Rows(supply))

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        """A subclass may keep its own."""
        vars(self)["dataset"] = dataset

    @property
    def sampler(self) -> Any:
        """The user's sampler, or else a stand-in with `set_epoch` and the number of this rank's samples."""
        if (sampler := self._cursor.sampler) and not sampler.is_batched:
            return sampler.given
        return like_dataloader.OwnSampler(
            self.set_epoch, lambda: self._supply.pipeline.count // self._plan().world_size
        )

    @property
    def batch_sampler(self) -> Any:
        sampler = self._cursor.sampler
        return sampler.given if sampler and sampler.is_batched else None

    @property
    def nbytes(self) -> int:
        """The memory that the data takes."""
        return sum(tensor.nbytes for tensor in self._supply.pipeline.tensors)

    def __len__(self) -> int:
        """Return the number of steps in a whole epoch."""
        return self._cursor.steps(self._plan())

    def __iter__(self) -> Iterator[Any]:
        """Yield one epoch, or what is left of a restored one. The position does not change until a batch is drawn."""
        # DataLoader draws random numbers here. Lightning calls this once more than it would on a DataLoader.
        return self._cursor.batches(self._prepare, None if under_lightning.is_running() else self._supply)

    def repeat(self) -> Iterator[Any]:
        """Yield epoch after epoch, without end. The feed's state follows along."""
        while True:
            yield from self
            if isinstance(order := self._cursor, SampledOrder) and not order.cursor.position:
                raise ValueError(f"the {order.sampler.name} gives no batch; pass one that each iter() starts again")

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`: from its start, or from the position that was just restored in it."""
        epoch = integer("epoch", epoch, 0)
        under_lightning.begin_epoch()
        self._cursor.set_epoch(epoch, self._supply)

    def skip(self, steps: int) -> None:
        """Make the next pass begin `steps` batches later, in a later epoch if need be. The state shows it at once."""
        self._own_order("skip").skip(steps, self._plan())

    def batch_at(self, step: int, epoch: int = 0) -> Any:
        """Return this rank's batch at a step of an epoch, both counted from 0, in constant time. No state changes."""
        [batch] = self._supply.prefetch.batches([self._own_order("batch_at").block_at(step, epoch, self._plan())])
        return batch

    def origins(self, step: int, epoch: int = 0) -> list[list[Origin]]:
        """List, for each row of `batch_at(step, epoch)`, the `(source, index)` of each document or sample in it."""
        pipeline = self._supply.pipeline
        block = self._own_order("origins").block_at(step, epoch, self._plan())
        [samples] = pipeline.order.samples(block, HOST).tolist()
        return [[] if sample == FILLER else pipeline.origins(sample) for sample in samples]

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out. It is small, JSON-serializable and versioned."""
        state: dict[str, Any] = {"version": states.FEED_STATE, "seed": self._seed, "shuffle": self._shuffle}
        state |= copy.deepcopy(self._cursor.state(self._supply))
        if mixing := self._supply.pipeline.order.mixing:
            state["weights"] = [[start, list(weights)] for start, weights in mixing.phases]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed. Only the data and `shuffle` must be the same."""
        check_form(state, states.FEED_STATE, STATE_FORM)
        pipeline = self._supply.pipeline
        seed, epoch = state["seed"], state["epoch"]
        advice = f". Or, to serve that epoch of this data, pass seed={seed} and call set_epoch({epoch})"
        if pipeline.order.mixing:
            advice = ". A source that joins later must be in the mixture from the start, with a weight of 0"
        with tentatively():
            state = states.feed_state(state, pipeline.fingerprint, pipeline.count, self._supply.traits)
            saved, here = comparable(state["data"], self._cursor.state(self._supply)["data"])
            check_fits(saved | {"shuffle": state["shuffle"]}, here | {"shuffle": self._shuffle}, advice)

        pipeline = pipeline if seed == self._seed else pipeline.reseeded(seed)
        if mixing := pipeline.order.mixing:
            position = state["position"]
            phases = phases_of(state.get("weights"), len(mixing.names))
            if self.contents().by_length and position % pipeline.count and mixing.changes_weights(phases):
                raise ValueError("by_length sorts a whole epoch's rows, so change the weights between two epochs")
            pipeline = pipeline.remixed(mixing.after(phases, epoch * pipeline.count + position))
        supply = self._supply.using(pipeline)
        try:
            self._cursor.restore(state, self._plan()._replace(supply=supply))
        except CannotResume as error:
            if not under_lightning.is_running():  # which has no way to load all of a checkpoint but this state
                raise
            notice(f"the saved epoch starts again, since {error}")
        self._supply = supply
        self._seed = seed

    def __repr__(self) -> str:
        """Say which path the data takes, and account for every token of the next epoch."""
        return f"FastFeed({', '.join(self._supply.describe(self._cursor.describe(self._plan())))})"

    def __getstate__(self) -> dict[str, Any]:
        supply = self._supply
        of_data = {"data": pickling.to_record(supply.pipeline), "reading": (supply.left_out, supply.traits)}
        return super().__getstate__() | of_data | self._cursor.record(supply)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        record = pickles.feed_record(self, saved, pickling.open_values)
        self._restore(record)
        pipeline = pickling.from_record(record["data"], self._options, self._seed)
        self._supply = Supply.unpickled(pipeline, self._options, record.get("workers", {}), *record["reading"])
        if "sampler" in record:
            self._cursor = SampledOrder.unpickled(record, self._plan())
        else:
            self._cursor = OwnOrder(Cursor(*record["cursor"]), *record["history"])

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a deep copy of stored data still refers to the dataset and the collator."""
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if not self._supply.fetcher:
            workers = (other if isinstance(self._cursor, SampledOrder) else self).given().workers
            given = replace(self.given(), workers=workers)
            other._supply = replace(other._supply, given=given, watched=self._supply.watched)
        return other

    # What fastfeed's integrations ask of a feed. These are not public API.

    def next_pass(self) -> NextPass:
        return self._cursor.next_pass(self._plan())

    def contents(self) -> Contents:
        return self._supply.contents()._replace(sampled=isinstance(self._cursor, SampledOrder))

    def given(self) -> Given:
        return self._supply.given

    def with_last(self) -> Generator[tuple[Any, bool, int]]:
        """Yield each batch, whether it is the last, and the epoch's samples. A sampler is told its epoch first.

        The last batch of a sampler or a DataLoader shows only by drawing one ahead. The state leaves that one out.
        """
        steps, samples, *_ = self.next_pass()
        order: Any = self._cursor
        if order.sampler:
            self.set_epoch(order.cursor.following().epoch)
        elif not self._supply.fetcher:
            yield from ((batch, step == steps, samples) for step, batch in enumerate(self, 1))
            return
        batches = iter(self)
        ahead = list(itertools.islice(batches, 1))
        moving = shown = order.cursor
        while ahead:
            [batch] = ahead
            before = copy.copy(moving)
            ahead = list(itertools.islice(batches, 1))
            if order.cursor is shown:  # or else the loop has set an epoch, or loaded a state
                shown = order.cursor = before if ahead else moving
            yield batch, not ahead, samples

    def first_batch(self) -> Any:
        other = self._restarted()
        other._cursor, other.batch_size = OwnOrder(), self.batch_size or 1  # a sampler must not be drawn from
        return BaseFeed.first_batch(other)

    def with_collator(self, collate_fn: Collator, dataloader_arguments: dict[str, Any]) -> Self:
        """Return another feed, at its start, whose batches the collator makes from `given().dataset`."""
        other = self._restarted()
        other._supply = self._supply.with_collator(collate_fn, dataloader_arguments, self._seed)
        return other

    def with_sampler(self, sampler: Iterable[Any]) -> Self:
        """Return another feed, at its start, in this sampler's order."""
        chosen = Sampler(sampler, is_batched=False)
        loading.check_indexable(self.given(), self._supply.pipeline, chosen.name)
        other = self._restarted()
        other._cursor, other._shuffle = SampledOrder(chosen), False
        return other

    def with_sampling(self, sampling: Sampling) -> Self:
        other = super().with_sampling(sampling)
        if sampling.seed != self._seed:
            other._supply = self._supply.using(self._supply.pipeline.reseeded(sampling.seed))
        return other

    def rewound(self, state: Mapping[str, Any]) -> Self:
        """Return a feed that serves a saved epoch from its start, in the order that its sampler or mixture had."""
        other = self._restarted()
        if isinstance(other._cursor, SampledOrder):
            other._cursor.restore(state, self._plan(), rewinds=True)
            return other
        other.load_state_dict(state)
        return other._restarted()

    def _plan(self) -> Plan:
        rank, world_size = self._ranks.resolve()
        tail = self._tail(Tail.UNEVEN, world_size)
        return Plan(self._supply, self.sampling(), rank, world_size, tail, self._is_for_evaluation)

    def _prepare(self) -> Plan:
        self._supply = self._supply.up_to_date(self._seed)
        plan = self._plan()
        if under_lightning.needs_order():
            return plan._replace(sampling=plan.sampling._replace(shuffle=False))
        return plan

    def _own_order(self, method: str) -> OwnOrder:
        if isinstance(self._cursor, SampledOrder):
            raise TypeError(
                f"{method}() needs the feed's own order, and a {self._cursor.sampler.name} chooses this one's; "
                "draw the batches with itertools.islice"
            )
        return self._cursor
