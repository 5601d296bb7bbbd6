"""FastFeed: composes a pipeline and its prefetcher, and owns the position."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, Self

import torch

from fastfeed import arguments, migrations
from fastfeed.arguments import integer, optional_integer
from fastfeed.backends.devices import choose_device
from fastfeed.backends.operands import Block
from fastfeed.constants import FILLER, IGNORE_INDEX, UNSHUFFLED
from fastfeed.feed import collating, frameworks, loading, ranks
from fastfeed.feed.cursor import Cursor
from fastfeed.feed.interface import Contents, NextPass, Sampling
from fastfeed.feed.options import checked_options
from fastfeed.feed.permutation import SHUFFLE, hash_key
from fastfeed.feed.pipeline import Origin, Pipeline
from fastfeed.feed.prefetch import prefetcher
from fastfeed.feed.residency import HOST
from fastfeed.feed.schedule import Epoch, Schedule, Tail
from fastfeed.feed.state import State
from fastfeed.feed.tokens import TokenPipeline
from fastfeed.notices import notice, tentatively


class FastFeed:
    """A DataLoader replacement that keeps the data on the device, and builds batches there.

    `tokens` is rows of ids, one stream of them, a list of documents, a table, a dataset, or paths to any of these. A
    language-model batch is a dict for `model(**batch)`: `input_ids`, unshifted `labels`, and `shift_labels`. An epoch
    serves each sample once, in an order that depends only on `seed` and the epoch, and a batch is never overwritten.

    `pad_id`, `eos_id` and `tokenizer` find documents, which are padded to `seq_len` or, with `pack`, share rows.
    With `collate_fn`, batches are those that it makes of a dataset's samples. It runs only at load.
    `rank` and `world_size` default to torch.distributed's. docs/api.md lists every argument.
    """

    batch_sampler = None  # Lightning reads it from any loader that has a `sampler`
    _traits: frozenset[str] = frozenset()
    _given = collating.Given()
    _left_out: frozenset[str] = frozenset()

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
        collate_fn: collating.Collator | None = None,
        **dataloader_arguments: Any,
    ) -> None:
        arguments.check_dataloader_arguments(dataloader_arguments)
        self.batch_size = integer("batch_size", batch_size, 1)
        self.device = choose_device(device)
        self._seed = integer("seed", seed)
        self._shuffle = bool(shuffle)
        self._ranks = ranks.Ranks(optional_integer("rank", rank, 0), optional_integer("world_size", world_size, 1))
        self._ranks.resolve()
        self._cursor = Cursor()
        self._restored = 0, 0  # the epoch and position of the last state that was loaded
        self._is_for_evaluation = False
        self._agreed: tuple[int, int] | None = None  # the last start of a pass that all ranks confirmed
        read_options, self._options = checked_options(
            self.device,
            seq_len=seq_len,
            output=output,
            vocab_size=vocab_size,
            pad_id=pad_id,
            eos_id=eos_id,
            pack=pack,
            tokenizer=tokenizer,
            token_dtype=token_dtype,
            residency=residency,
            backend=backend,
            overflow=overflow,
            ignore_index=ignore_index,
        )
        pipeline, reading, self._given = loading.load_samples(
            tokens, collate_fn, self.batch_size, read_options, self._options, self._seed
        )
        self._left_out = frozenset(reading.left_out)
        with torch.inference_mode(False):
            self._use(pipeline)
        self._traits = frozenset(reading.traits)
        self._tail = Tail.DROPPED if drop_last else self._pipeline.tail
        len(self)  # refuses data that makes no step

    @property
    def nbytes(self) -> int:
        """The memory that the data takes."""
        return sum(tensor.nbytes for tensor in self._pipeline.gather.tensors)

    @property
    def sampler(self) -> "FastFeed":
        """The feed itself, for Lightning and other code that calls `loader.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return self._schedule.steps()

    def __iter__(self) -> Iterator[Any]:
        """One epoch, or what is left of a restored one. Nothing changes until a batch is drawn."""
        schedule = self._schedule
        if self._cursor.idles:
            self._cursor.idles = False
            return
        cursor = self._next_cursor()
        if schedule.world_size > 1 and self._agreed != (cursor.epoch, cursor.position):
            self._agree(schedule, cursor)
        if schedule.tail is Tail.UNEVEN and (lost := schedule.left_out(cursor.position)):
            notice(
                f"each epoch leaves out its last {lost} sample(s), too few to give all {schedule.world_size} ranks one"
            )
        epoch = self._epoch(cursor.epoch)
        mixing = self._pipeline.mixing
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

    def repeat(self) -> Iterator[Any]:
        """Epoch after epoch, without end. The feed's state follows it."""
        while True:
            yield from self

    def __getitem__(self, index: Any) -> NoReturn:
        """Reached when a feed is taken for a dataset."""
        raise TypeError(
            "a FastFeed serves whole batches, and has no rows to index; loop over it in place of the DataLoader, "
            "and under transformers import Trainer or Seq2SeqTrainer from fastfeed.integrations.trainer"
        )

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`: from its start, or from the position that was just restored in it."""
        epoch = integer("epoch", epoch, 0)
        frameworks.before_lightning_epoch(epoch, self._shuffle)
        self._cursor = self._cursor.for_epoch(epoch, self._pipeline.count)

    def skip(self, steps: int) -> None:
        """Make the next pass begin `steps` batches later, in a later epoch if need be. The state shows it at once."""
        self._cursor = self._cursor.skipping(integer("steps", steps, 0), self._schedule)

    def batch_at(self, step: int, epoch: int = 0) -> Any:
        """This rank's batch at a step of an epoch, both counted from 0. It takes constant time, and moves nothing."""
        [batch] = self._prefetch.batches([self._block_at(step, epoch)])
        return batch

    def origins(self, step: int, epoch: int = 0) -> list[list[Origin]]:
        """For each row of `batch_at(step, epoch)`, the `(source, index)` of each document or sample in it."""
        [samples] = self._pipeline.order.samples(self._block_at(step, epoch), HOST).tolist()
        return [[] if sample == FILLER else self._pipeline.origins(sample) for sample in samples]

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out: small, JSON-serialisable and versioned."""
        cursor = self._cursor
        mixing = self._pipeline.mixing
        weights = mixing.phases if mixing else ()
        data = self._pipeline.fingerprint
        return State(self._seed, self._shuffle, cursor.epoch, cursor.position, data, weights).to_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed. Batch size and weights may differ; the data not."""
        State.from_dict(state)  # refuses a damaged state before it is upgraded
        pipeline = self._pipeline
        with tentatively():
            saved = State.from_dict(migrations.feed_state(state, pipeline.fingerprint, pipeline.count, self._traits))
            saved.check_fits(pipeline.fingerprint, self._shuffle)
        pipeline = pipeline if saved.seed == self._seed else pipeline.reseeded(saved.seed)
        integer("the state's position", saved.position, 0, pipeline.count)
        if pipeline.mixing:
            if (
                pipeline.by_length
                and saved.position % pipeline.count
                and pipeline.mixing.changes_weights(saved.weights)
            ):
                raise ValueError("by_length sorts a whole epoch's rows, so change the weights between two epochs")
            pipeline = pipeline.remixed(
                pipeline.mixing.after(saved.weights, saved.epoch * pipeline.count + saved.position)
            )
        if pipeline is not self._pipeline:
            self._use(pipeline)
        cursor = self._cursor
        has_skipped = cursor.skipped_from is not None and not cursor.started
        if has_skipped and (cursor.epoch, cursor.position) != (saved.epoch, saved.position):
            notice("load_state_dict undoes the skip() before it; load the state first, and then skip")
        self._seed = saved.seed
        self._cursor = Cursor(saved.epoch, saved.position)
        self._restored = saved.epoch, saved.position
        self._agreed = None

    def __repr__(self) -> str:
        """Accounts for every token of the next epoch."""
        schedule = self._schedule
        unreached = schedule.dropped(self._epoch(self._next_cursor().epoch))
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
        if self._pipeline.mixing:
            facts.append(self._pipeline.mixing.summary())
        return f"FastFeed({', '.join(facts)})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle has the data and the position. A CUDA stream cannot be copied, so it gets its own."""
        return {name: value for name, value in vars(self).items() if name != "_prefetch"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._use(self._pipeline)

    # What fastfeed's integrations ask of a feed. These are not public API.

    def next_pass(self) -> NextPass:
        schedule = self._schedule
        steps = 0 if self._cursor.idles else schedule.steps(self._next_cursor().position)
        samples = schedule.samples - schedule.left_out()
        return NextPass(steps, samples, schedule.stride, schedule.rank, schedule.world_size)

    def contents(self) -> Contents:
        return Contents(
            causal=isinstance(self._pipeline, TokenPipeline),
            packed=self._options.pack,
            by_length=self._pipeline.by_length,
            mask_probability=self._pipeline.mask_probability,
            pad_id=self._options.pad_id,
            ignore_index=self._options.ignore_index,
            collated=self._pipeline.is_collated,
            left_out=self._left_out,
            traits=self._traits,
        )

    def given(self) -> collating.Given:
        return self._given

    def with_collator(self, collate_fn: collating.Collator) -> Self:
        """Another feed, at its start, whose batches the collator makes from `given().dataset`."""
        other = self._restarted()
        other._use(collating.load(self._given.dataset, collate_fn, self.batch_size, self._options, self._seed))
        other._given = collating.Given(collate_fn=collate_fn)
        return other

    def sampling(self) -> Sampling:
        return Sampling(self.batch_size, self._seed, self._shuffle, self._tail is Tail.DROPPED)

    def with_sampling(self, sampling: Sampling) -> Self:
        """This feed if it already samples so. Otherwise another on the same data, with a cursor of its own."""
        if sampling == self.sampling():
            return self
        other = self._restarted()
        other.batch_size = integer("batch_size", sampling.batch_size, 1)
        other._seed = sampling.seed
        other._shuffle = sampling.shuffle
        other._tail = Tail.DROPPED if sampling.drop_last else self._pipeline.tail
        if sampling.seed != self._seed:
            other._use(self._pipeline.reseeded(sampling.seed))
        return other

    def with_past_weights(self, state: Mapping[str, Any]) -> Self:
        """A feed at its start, whose mixture is the saved one up to `state`, and has this one's weights after that."""
        other = self._restarted()
        other.load_state_dict(state)
        return other._restarted()

    def first_batch(self) -> Any:
        """The data's first rows, the same on every rank. It does not move the feed."""
        other = self._restarted()
        other._shuffle = False
        other._ranks = ranks.Ranks(0, 1)
        return next(iter(other))

    def for_evaluation(self) -> Self:
        """The same data, unshuffled, with a cursor of its own and the tail that accelerate expects."""
        other = self._restarted()
        other._shuffle = False
        other._is_for_evaluation = True  # so a mixture serves the same rows in each pass
        if self._tail is not Tail.DROPPED and self._schedule.world_size > 1:
            other._tail = Tail.PADDED
        return other

    def _restarted(self) -> Self:
        other = copy.copy(self)
        other._cursor = Cursor()
        other._agreed = None
        return other

    def _use(self, pipeline: Pipeline) -> None:
        pipeline.placement.check(SHUFFLE)
        self._pipeline = pipeline
        self._prefetch = prefetcher(pipeline, self.device)

    def _agree(self, schedule: Schedule, start: Cursor) -> None:
        facts = {
            "data": self._pipeline.fingerprint,
            "the weights": self._pipeline.mixing and self._pipeline.mixing.phases,
            "seed": self._seed,
            "shuffle": self._shuffle,
            "batch_size": self.batch_size,
            "drop_last": self._tail is Tail.DROPPED,
            "the epoch and position": [start.epoch, start.position],
            "where the last pass ended": self._cursor.position if self._cursor.started else None,
        }
        ranks.agree(schedule.rank, schedule.world_size, facts)
        self._agreed = start.epoch, start.position

    @property
    def _schedule(self) -> Schedule:
        schedule = Schedule(self._pipeline.count, self.batch_size, *self._ranks.resolve(), self._tail)
        if schedule.steps() == 0:
            raise ValueError(
                f"{schedule.samples} samples make no batch of {self.batch_size} on {schedule.world_size} rank(s); "
                "lower batch_size, unset drop_last or add data"
            )
        return schedule

    def _next_cursor(self) -> Cursor:
        return self._cursor.following(self._schedule)

    def _epoch(self, number: int) -> Epoch:
        key = hash_key(self._seed, number) if self._shuffle else UNSHUFFLED
        return Epoch(0 if self._is_for_evaluation else number, key, hash_key("salt", self._seed, number))

    def _block_at(self, step: int, epoch: int) -> Block:
        schedule = self._schedule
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
