"""StreamFeed, which composes the stages of a stream and owns the position."""

import contextlib
import copy
import re
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from fastfeed import arguments
from fastfeed.arguments import integer
from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed import options, ranks, residency, under_lightning
from fastfeed.feed.interface import BaseFeed, Contents, NextPass
from fastfeed.feed.permutation import SHUFFLE
from fastfeed.feed.prefetch import Uploader
from fastfeed.feed.schedule import Schedule, Tail
from fastfeed.feed.stream.cuts import Changed, Cutter
from fastfeed.feed.stream.source import Source
from fastfeed.feed.stream.state import Cursor, from_dict, place_at, to_dict
from fastfeed.feed.stream.steps import Placed, Step, deal, marking_the_last
from fastfeed.feed.stream.windows import Window, WindowBuilder
from fastfeed.feed.stream.worker import Worker
from fastfeed.feed.tokens.gather import GATHER
from fastfeed.migrations import pickles, states
from fastfeed.notices import notice
from fastfeed.source.description import Description
from fastfeed.source.options import ReadOptions
from fastfeed.upstream import lightning

WINDOW = 1 << 20  # tokens: they last for seconds of training, and take about a second to tokenize
BYTES_PER_TOKEN = 8  # the device holds at most two windows of 4-byte ids
DETAILS = re.compile(r"\([^()]*\d[^()]*\)|\d[\d,.]*")  # places and counts, which differ from window to window
OVERFITTING = "overfit_batches cannot turn a feed's shuffling off, so each epoch has other rows; pass shuffle=False"
SELF_SHARDED = (
    ". For a source that shards itself, as Mosaic's and litdata's do, pass rank=0 and world_size=1 on each rank"
)


class StreamFeed(BaseFeed):
    """A FastFeed for language-model data that is never loaded whole.

    `source` is a streaming dataset, a function that returns a fresh iterable, or `chats` of either. It may be endless.
    Its items are what a list given to FastFeed may hold, and are read in its own order. A thread tokenizes and packs
    about `window` tokens while the window before them trains, and rows are shuffled within their window.

    An epoch serves each target once, and only its last batch can be short. Every rank reads the whole source and
    takes its share of each step. The other arguments are FastFeed's, and docs/streams.md is the guide.
    """

    __slots__ = ("_chats", "_noticed", "_read_options", "_source", "_tokenizer", "_uploader", "_window")

    batch_sampler = None  # Lightning reads it from any loader that has a `sampler`
    _cursor: Cursor

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        seq_len: int,
        window: int = WINDOW,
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
        **dataloader_arguments: Any,
    ) -> None:
        if dataloader_arguments.pop("collate_fn", None) is not None:
            raise TypeError("StreamFeed takes no `collate_fn`: it pads by itself, and packs with pack=True")
        arguments.check_dataloader_arguments(dataloader_arguments, "StreamFeed")
        super().__init__(batch_size, shuffle, seed, drop_last, device, rank, world_size)
        seq_len = integer("seq_len", seq_len)
        read_options = options.for_reading(
            seq_len, pad_id, eos_id, pack, tokenizer, token_dtype, overflow, ignore_index
        )
        self._options = options.for_serving(read_options, self.device, output, vocab_size, residency, backend)
        self._cursor = Cursor()
        self._set_up(*_without_chats(source), integer("window", window, 1), read_options)

    def _set_up(self, source: Any, chats: dict[str, Any] | None, window: int, read_options: ReadOptions) -> None:
        self._source = Source(source)
        self._window = window
        self._noticed: set[str] = set()
        self._tokenizer = chats["tokenizer"] if chats else read_options.tokenizer
        # The worker has a copy, or a call with truncation in the user's loop would truncate its texts too.
        tokenizer, self._chats = copy.deepcopy((read_options.tokenizer, chats))
        self._read_options = replace(read_options, tokenizer=tokenizer)
        staged = residency.stays_on_host(lambda: BYTES_PER_TOKEN * window, False, self._options)
        placement = residency.place(self._options, staged)
        placement.check(SHUFFLE)
        placement.check(GATHER)
        self._uploader = Uploader(placement, self.device)

    @property
    def sampler(self) -> "StreamFeed":
        """The feed itself, for Lightning and other code that calls `loader.sampler.set_epoch`."""
        return self

    def __iter__(self) -> Iterator[Any]:
        """Yield one epoch, or the rest of one that was left or restored. Nothing changes until a batch is drawn."""
        with contextlib.closing(self._steps(marks_the_last=False)) as steps:
            for step, _ in steps:
                yield step.batch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`: from its start, or from the position that was just restored in it."""
        epoch = integer("epoch", epoch, 0)
        cursor = self._cursor
        if epoch != under_lightning.begin_epoch():
            self._cursor = self._cursor.for_epoch(epoch)
            return
        if self._shuffle and epoch == 0 and under_lightning.needs_order():
            notice(OVERFITTING)
        # Lightning's first pass begins before this call. That may be too early for its checkpoint's state or epoch.
        has_drawn_ahead = cursor.started and cursor.place is None
        if self._cursor is not cursor or (has_drawn_ahead and cursor.epoch != epoch):
            lightning.restart_pass()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed out. It is JSON-serializable, and the same on every rank."""
        return to_dict(self._cursor, self._seed, self._settings)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed. That pass raises if the source has changed."""
        self._cursor, self._seed = from_dict(state, self._settings)

    def __repr__(self) -> str:
        rows = f"{'packed rows' if self._options.pack else 'rows'} of {self._options.seq_len} tokens"
        return f"StreamFeed(on {self.device}, batches of {self.batch_size}, {rows}, windows of {self._window:,} tokens)"

    def __getstate__(self) -> dict[str, Any]:
        read = self._read_options
        cursor = self._cursor
        flags = cursor.ended, cursor.started, cursor.requested
        state = self.state_dict()
        return super().__getstate__() | {
            "source": (self._source.given, self._window),
            "chats": self._chats,
            "reading": (read.pad_id, read.eos_id, read.tokenizer, read.token_dtype),
            "cursor": (cursor.epoch, state["window"], state["position"], *flags),
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        record = pickles.stream_record(self, saved)
        self._restore(record)
        own = self._options
        source, window = record["source"]
        pad_id, eos_id, tokenizer, token_dtype = record["reading"]
        read_options = options.for_reading(
            own.seq_len, pad_id, eos_id, own.pack, tokenizer, token_dtype, own.overflow, own.ignore_index
        )
        self._set_up(source, record.get("chats"), window, read_options)
        epoch, identity, position, *flags = states.stream_cursor(record["cursor"])
        self._cursor = Cursor(epoch, place_at(identity, position), *flags)

    # What fastfeed's integrations ask of a feed. These are not public API.

    def with_last(self) -> Generator[tuple[Any, bool, int]]:
        """Yield each batch, whether it is the last, and the samples of its step."""
        with contextlib.closing(self._steps(marks_the_last=True)) as steps:
            yield from ((step.batch, is_last, step.rows) for step, is_last in steps)

    def next_pass(self) -> NextPass:
        rank, world_size = self._ranks.resolve()
        return NextPass(0, 0, self.batch_size * world_size, rank, world_size)

    def contents(self) -> Contents:
        return Contents(self._options.pack, self._options.pad_id, self._options.ignore_index)

    @property
    def _settings(self) -> dict[str, Any]:
        """The settings that a state must match."""
        own = self._options
        return {"seq_len": own.seq_len, "pack": own.pack, "window": self._window, "shuffle": self._shuffle}

    def _steps(self, marks_the_last: bool) -> Generator[tuple[Step, bool]]:
        """Yield a pass's steps. With `marks_the_last`, each step comes with whether it ends the epoch."""
        is_drawn_ahead = lightning.caller_draws_ahead()
        cursor = self._cursor = self._next_cursor(is_drawn_ahead)
        cursor.started = True
        reached = None  # the place after the last step that was handed out
        try:
            with contextlib.closing(self._steps_from(cursor)) as steps:
                for step, is_last in marking_the_last(steps) if marks_the_last else ((step, False) for step in steps):
                    # Lightning draws one batch ahead, and has not trained on that one.
                    cursor.place = (reached or cursor.place) if is_drawn_ahead else step.place
                    cursor.ended = is_last
                    reached = step.place
                    yield step, is_last
        except (Exception, KeyboardInterrupt):
            # The next pass tries again from here, and stays in this epoch even if only its end is left.
            cursor.started = cursor.was_left = False
            cursor.requested |= reached is not None
            raise
        cursor.place = reached or cursor.place
        cursor.ended = True

    def _next_cursor(self, is_drawn_ahead: bool) -> Cursor:
        cursor = self._cursor
        if self._is_for_evaluation and cursor.started:
            return Cursor(cursor.epoch + 1)
        epoch = under_lightning.training_epoch()
        # When it resumes, Lightning draws ahead before it has counted the epoch that the checkpoint ended.
        is_restored = is_drawn_ahead and cursor.place is not None and not cursor.started
        if epoch is None or is_restored or (cursor.requested and not cursor.started):
            return cursor.following()
        return cursor.for_epoch(epoch)

    def _steps_from(self, cursor: Cursor) -> Generator[Step]:
        if cursor.ended:
            return
        place = cursor.place
        rank, world_size = self._ranks.resolve()
        schedule = Schedule(0, self.batch_size, rank, world_size, self._tail(Tail.FILLED, world_size))
        is_empty = True
        # A source that is live or unseeded cannot go on where a loop left it, and a new epoch gives other items anyway.
        forgiven = [Changed] * cursor.was_left
        with contextlib.suppress(*forgiven), contextlib.closing(self._windows(cursor, schedule)) as windows:
            for step in deal(windows, schedule):
                is_empty = False
                yield step
        if is_empty and place is None:
            raise ValueError(
                f"the stream makes no batch of {self.batch_size} on {schedule.world_size} rank(s); "
                "give it items that have tokens to learn, lower batch_size or unset drop_last"
            )
        if is_empty and not cursor.requested:  # the state was saved after the epoch's last batch
            cursor.epoch += 1
            cursor.place = None
            yield from self._steps_from(cursor)

    def _windows(self, cursor: Cursor, schedule: Schedule) -> Generator[Placed]:
        epoch = 0 if self._is_for_evaluation else cursor.epoch
        worker = Worker()
        fields = self._chats["fields"] if self._chats else {}
        read = self._read_options
        cutter = Cutter(self._source, epoch, self._shuffle, schedule.world_size, self._window, read, fields, worker)
        builder = WindowBuilder(read, self._chats, self._options, self._seed, epoch, self._shuffle)
        built = builder.windows(cutter, cursor.place)
        with contextlib.closing(worker.one_ahead(built)) as windows:
            for at, window in enumerate(windows):
                if at == 0:
                    self._check_start(window, cursor, schedule)
                self._tell(window.notices)
                self._share_template()
                if window.pipeline:
                    yield Placed(window.identity, window.order, self._uploader.upload(window.pipeline), window.position)

    def _check_start(self, first: Window, cursor: Cursor, schedule: Schedule) -> None:
        position = first.position
        integer("the state's position", position, 0, first.pipeline.count if first.pipeline else 0)
        if schedule.world_size > 1:
            facts = {
                **self._settings,
                **self.sampling()._asdict(),
                "the epoch, window and position": [cursor.epoch, first.identity.start.number, position],
                "data": [first.identity.checksum, first.identity.tokens],
            }
            ranks.agree(schedule.rank, schedule.world_size, facts, SELF_SHARDED)

    def _share_template(self) -> None:
        """Copy a default chat template from the worker's tokenizer to the user's, which is the one that gets saved."""
        own = self._chats["tokenizer"] if self._chats else self._read_options.tokenizer
        template = getattr(own, "chat_template", None)
        if template and not self._tokenizer.chat_template:
            self._tokenizer.chat_template = template

    def _tell(self, notices: list[str]) -> None:
        """Give each kind of warning once, for the first window that has it."""
        for message in notices:
            if (subject := DETAILS.sub("", message)) not in self._noticed:
                self._noticed.add(subject)
                notice(message)


def _without_chats(source: Any) -> tuple[Any, dict[str, Any] | None]:
    """If the source was given to `chats`, return it and the other arguments."""
    if isinstance(source, Description):
        from fastfeed.chat.builder import Chats

        if isinstance(source, Chats):
            return source.data, {name: value for name, value in vars(source).items() if name != "data"}
    return source, None
