"""FastFeed, which composes a pipeline with its prefetcher and owns the position."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any, Self

import torch

from fastfeed import arguments
from fastfeed.arguments import integer
from fastfeed.backends.operands import Block
from fastfeed.constants import FILLER, IGNORE_INDEX, UNSHUFFLED
from fastfeed.feed import frameworks, loading, options, pickling, ranks
from fastfeed.feed.columns.pipeline import ColumnPipeline
from fastfeed.feed.interface import BaseFeed, Contents, NextPass, Sampling
from fastfeed.feed.loading import Collator, Given
from fastfeed.feed.permutation import hash_key
from fastfeed.feed.pipeline import Origin, Pipeline
from fastfeed.feed.prefetch import prefetcher
from fastfeed.feed.residency import HOST
from fastfeed.feed.schedule import Cursor, Epoch, Schedule, Tail
from fastfeed.feed.state import check_fits, check_form, phases_of
from fastfeed.migrations import pickles, states
from fastfeed.notices import notice, tentatively
from fastfeed.source.options import Reading

STATE_FORM = {"version": int, "seed": int, "shuffle": bool, "epoch": int, "position": int, "data": dict}


class FastFeed(BaseFeed):
    """A DataLoader replacement that keeps the data on the device, and builds batches there.

    `tokens` is rows of ids, one stream of them, a list of documents, a table, a dataset, or paths to any of these. A
    language-model batch is a dict for `model(**batch)`: `input_ids`, unshifted `labels`, and `shift_labels`. An epoch
    serves each sample once, in an order that depends only on `seed` and the epoch, and a batch is never overwritten.

    `pad_id`, `eos_id` and `tokenizer` find documents, which are padded to `seq_len` or, with `pack`, share rows.
    With `collate_fn`, batches are those that it makes of a dataset's samples. It runs only at load.
    `rank` and `world_size` default to torch.distributed's. docs/api.md lists every argument.
    """

    __slots__ = ("_agreed", "_given", "_left_out", "_pipeline", "_prefetch", "_restored", "_traits")

    _cursor: Cursor

    def __init__(
        self,
        tokens: Any,
        batch_size: int,
        *,
        seq_len: int | None = None,
        shuffle: bool = True,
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
        **dataloader_arguments: Any,
    ) -> None:
        arguments.check_dataloader_arguments(dataloader_arguments)
        super().__init__(batch_size, shuffle, seed, drop_last, device, rank, world_size)
        read_options = options.for_reading(
            seq_len, pad_id, eos_id, pack, tokenizer, token_dtype, overflow, ignore_index
        )
        self._options = options.for_serving(read_options, self.device, output, vocab_size, residency, backend)
        reading = Reading()
        if collate_fn is None:
            self._use(loading.load(tokens, read_options, self._options, self._seed, reading))
            self._given = Given(tokens if loading.could_take_collator(tokens, self._pipeline) else None)
        else:
            loading.check_collator(tokens, collate_fn, read_options)
            self._use(loading.load_collated(tokens, collate_fn, self.batch_size, self._options, self._seed))
            self._given = Given(collate_fn=collate_fn)
        self._left_out = frozenset(reading.left_out)
        self._traits: frozenset[str] = frozenset(reading.traits)
        self._cursor = Cursor()
        self._restored = 0, 0  # the epoch and position of the last state that was loaded
        self._agreed: tuple[int, int] | None = None  # the last start of a pass that all ranks confirmed
        self._schedule()  # refuses data that makes no step

    @property
    def nbytes(self) -> int:
        """The memory that the data takes."""
        return sum(tensor.nbytes for tensor in self._pipeline.tensors)

    def __len__(self) -> int:
        """Return the number of steps in a whole epoch."""
        return self._schedule().steps()

    def __iter__(self) -> Iterator[Any]:
        """Yield one epoch, or what is left of a restored one. Nothing changes until a batch is drawn."""
        schedule = self._schedule()
        if self._cursor.idles:
            self._cursor.idles = False
            return
        cursor = self._cursor.following(schedule)
        if schedule.world_size > 1 and self._agreed != (cursor.epoch, cursor.position):
            self._agree(schedule, cursor)
        if schedule.tail is Tail.UNEVEN and (lost := schedule.left_out(cursor.position)):
            notice(
                f"each epoch leaves out its last {lost} sample(s), too few to give all {schedule.world_size} ranks one"
            )
        epoch = self._epoch(cursor.epoch)
        mixing = self._pipeline.order.mixing
        if mixing and epoch.number and not (self._shuffle or mixing.serves_each_row_once):
            notice(
                "with shuffle=False, a mixture's sources still carry on from epoch to epoch, so each epoch has other "
                "rows; to validate, use the held-out side of split(mix(...)), or a feed for each source"
            )
        self._cursor = cursor
        cursor.started = True

        steps_per_block = self._prefetch.steps_per_block(self.batch_size)
        blocks = schedule.blocks(epoch, cursor.position, steps_per_block)
        stride = schedule.stride
        samples = schedule.samples
        for batch in self._prefetch.batches(blocks):
            position = cursor.position + stride
            cursor.position = position if position < samples else samples  # min() would add a call to every batch
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`: from its start, or from the position that was just restored in it."""
        epoch = integer("epoch", epoch, 0)
        frameworks.before_lightning_epoch(epoch, self._shuffle)
        self._cursor = self._cursor.for_epoch(epoch, self._pipeline.count)

    def skip(self, steps: int) -> None:
        """Make the next pass begin `steps` batches later, in a later epoch if need be. The state shows it at once."""
        self._cursor = self._cursor.skipping(integer("steps", steps, 0), self._schedule())

    def batch_at(self, step: int, epoch: int = 0) -> Any:
        """Return this rank's batch at a step of an epoch, both counted from 0, in constant time. No state changes."""
        [batch] = self._prefetch.batches([self._block_at(step, epoch)])
        return batch

    def origins(self, step: int, epoch: int = 0) -> list[list[Origin]]:
        """List, for each row of `batch_at(step, epoch)`, the `(source, index)` of each document or sample in it."""
        [samples] = self._pipeline.order.samples(self._block_at(step, epoch), HOST).tolist()
        return [[] if sample == FILLER else self._pipeline.origins(sample) for sample in samples]

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out. It is small, JSON-serializable and versioned."""
        state = {
            "version": states.FEED_STATE,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "epoch": self._cursor.epoch,
            "position": self._cursor.position,
            "data": copy.deepcopy(self._pipeline.fingerprint),
        }
        if mixing := self._pipeline.order.mixing:
            state["weights"] = [[start, list(weights)] for start, weights in mixing.phases]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed. Only the data and `shuffle` must be the same."""
        check_form(state, states.FEED_STATE, STATE_FORM)
        pipeline = self._pipeline
        seed, epoch = state["seed"], state["epoch"]
        advice = f". Or, to serve that epoch of this data, pass seed={seed} and call set_epoch({epoch})"
        if pipeline.order.mixing:
            advice = ". A source that joins later must be in the mixture from the start, with a weight of 0"
        with tentatively():
            state = states.feed_state(state, pipeline.fingerprint, pipeline.count, self._traits)
            saved = state["data"] | {"shuffle": state["shuffle"]}
            check_fits(saved, pipeline.fingerprint | {"shuffle": self._shuffle}, advice)

        pipeline = pipeline if seed == self._seed else pipeline.reseeded(seed)
        position = integer("the state's position", state["position"], 0, pipeline.count)
        if mixing := pipeline.order.mixing:
            phases = phases_of(state.get("weights"), len(mixing.names))
            if self.contents().by_length and position % pipeline.count and mixing.changes_weights(phases):
                raise ValueError("by_length sorts a whole epoch's rows, so change the weights between two epochs")
            pipeline = pipeline.remixed(mixing.after(phases, epoch * pipeline.count + position))
        if pipeline is not self._pipeline:
            self._use(pipeline)

        cursor = self._cursor
        has_skipped = cursor.skipped_from is not None and not cursor.started
        if has_skipped and (cursor.epoch, cursor.position) != (epoch, position):
            notice("load_state_dict undoes the skip() before it; load the state first, and then skip")
        self._seed = seed
        self._cursor = Cursor(epoch, position)
        self._restored = epoch, position
        self._agreed = None

    def __repr__(self) -> str:
        """Account for every token of the next epoch."""
        schedule = self._schedule()
        unreached = schedule.dropped(self._epoch(self._cursor.following(schedule).epoch))
        dropped = self._pipeline.order.samples(unreached, HOST).numpy().ravel()
        staging = " from the host" if self._pipeline.placement.staged else ""
        sharding = f" on {schedule.world_size} ranks" if schedule.world_size > 1 else ""
        facts = [
            f"on {self.device}{staging}",
            f"{self.nbytes:,} bytes",
            f"{schedule.samples:,} samples",
            f"{len(self):,} steps of {self.batch_size}{sharding}",
            *self._pipeline.summary(dropped, schedule.filler()),
        ]
        if mixing := self._pipeline.order.mixing:
            facts.append(mixing.summary())
        return f"FastFeed({', '.join(facts)})"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "data": pickling.to_record(self._pipeline),
            "cursor": astuple(self._cursor),
            "history": (self._restored, self._agreed),
            "reading": (self._left_out, self._traits),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        record = pickles.feed_record(self, saved, pickling.open_values)
        self._restore(record)
        self._use(pickling.from_record(record["data"], self._options, self._seed))
        self._cursor = Cursor(*record["cursor"])
        self._restored, self._agreed = record["history"]
        self._left_out, self._traits = record["reading"]
        self._given = Given()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Unlike a pickle, a deep copy still refers to the dataset and the collator, which Trainer looks at."""
        other = memo[id(self)] = object.__new__(type(self))
        other.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        other._given = self._given
        return other

    # What fastfeed's integrations ask of a feed. These are not public API.

    def next_pass(self) -> NextPass:
        schedule = self._schedule()
        steps = 0 if self._cursor.idles else schedule.steps(self._cursor.following(schedule).position)
        samples = schedule.samples - schedule.left_out()
        return NextPass(steps, samples, schedule.stride, schedule.rank, schedule.world_size)

    def contents(self) -> Contents:
        table = self._pipeline.table if isinstance(self._pipeline, ColumnPipeline) else None
        return Contents(
            causal=table is None,
            packed=self._options.pack,
            by_length=bool(table and table.by_length),
            mask_probability=table.mask_probability if table else None,
            pad_id=self._options.pad_id,
            ignore_index=self._options.ignore_index,
            collated=bool(table and table.layout),
            left_out=self._left_out,
            traits=self._traits,
        )

    def given(self) -> Given:
        return self._given

    def with_collator(self, collate_fn: Collator) -> Self:
        """Return another feed, at its start, whose batches the collator makes from `given().dataset`."""
        other = self._restarted()
        other._use(loading.load_collated(self._given.dataset, collate_fn, self.batch_size, self._options, self._seed))
        other._given = Given(collate_fn=collate_fn)
        return other

    def with_sampling(self, sampling: Sampling) -> Self:
        other = super().with_sampling(sampling)
        if sampling.seed != self._seed:
            other._use(self._pipeline.reseeded(sampling.seed))
        return other

    def with_past_weights(self, state: Mapping[str, Any]) -> Self:
        """Return a feed at its start, whose mixture has the saved weights up to `state`, and this feed's after that."""
        other = self._restarted()
        other.load_state_dict(state)
        return other._restarted()

    def _restarted(self) -> Self:
        other = super()._restarted()
        other._agreed = None
        return other

    def _use(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._prefetch = prefetcher(pipeline, self.device)

    def _agree(self, schedule: Schedule, start: Cursor) -> None:
        facts = {
            "data": self._pipeline.fingerprint,
            "the weights": self._pipeline.order.mixing and self._pipeline.order.mixing.phases,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "batch_size": self.batch_size,
            "drop_last": self._drop_last,
            "the epoch and position": [start.epoch, start.position],
            "where the last pass ended": self._cursor.position if self._cursor.started else None,
        }
        ranks.agree(schedule.rank, schedule.world_size, facts)
        self._agreed = start.epoch, start.position

    def _schedule(self) -> Schedule:
        rank, world_size = self._ranks.resolve()
        tail = self._tail(self._pipeline.tail, world_size)
        schedule = Schedule(self._pipeline.count, self.batch_size, rank, world_size, tail)
        if schedule.steps() == 0:
            raise ValueError(
                f"{schedule.samples} samples make no batch of {self.batch_size} on {schedule.world_size} rank(s); "
                "lower batch_size, unset drop_last or add data"
            )
        return schedule

    def _epoch(self, number: int) -> Epoch:
        key = hash_key(self._seed, number) if self._shuffle else UNSHUFFLED
        # In evaluation, a mixture serves the same rows in each pass.
        return Epoch(0 if self._is_for_evaluation else number, key, hash_key("salt", self._seed, number))

    def _block_at(self, step: int, epoch: int) -> Block:
        schedule = self._schedule()
        step = integer("step", step, 0)
        epoch = integer("epoch", epoch, 0)
        if step >= schedule.steps():
            raise ValueError(
                f"step={step} is past an epoch's {schedule.steps()} steps; "
                "for a step of the whole run, use `epoch, step = divmod(step, len(feed))`"
            )
        restored_epoch, position = self._restored
        if epoch == restored_epoch and position % schedule.stride and position < schedule.samples:
            notice(
                f"epoch {epoch} was resumed with another number of rows a step, so its batches were cut elsewhere than "
                "batch_at and origins cut them; ask a feed with the batch size and ranks that the epoch began with"
            )
        return next(schedule.blocks(self._epoch(epoch), step * schedule.stride, 1))
