"""StreamFeed: composes the stages of a stream, and owns the position."""

import contextlib
import copy
import functools
import re
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn, Self

import torch

from fastfeed import arguments
from fastfeed.arguments import integer, optional_integer
from fastfeed.backends import Backend
from fastfeed.backends.devices import CPU, choose_device
from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed import frameworks, ranks, residency
from fastfeed.feed.interface import Contents, NextPass, Sampling
from fastfeed.feed.options import Options, checked_options
from fastfeed.feed.permutation import SHUFFLE
from fastfeed.feed.prefetch import Uploader
from fastfeed.feed.schedule import Tail
from fastfeed.feed.stream.cutting import Cutter
from fastfeed.feed.stream.source import Source
from fastfeed.feed.stream.state import Cursor, from_dict, to_dict
from fastfeed.feed.stream.steps import Dealer, Placed, Step, marking_the_last
from fastfeed.feed.stream.window import Builder, Window
from fastfeed.feed.stream.worker import Worker
from fastfeed.feed.tokens.gather import GATHER
from fastfeed.notices import notice
from fastfeed.upstream import lightning

WINDOW = 1 << 20  # tokens: seconds of training, and about a second of tokenizing before the first batch
BYTES_A_TOKEN = 8  # at most, on the device: two windows of 4-byte ids
DETAILS = re.compile(r"\([^()]*\d[^()]*\)|\d[\d,.]*")  # places and counts, which differ from window to window


class StreamFeed:
    """A FastFeed for language-model data that is never loaded whole.

    `source` is a `datasets.IterableDataset`, or a function that returns a fresh iterable, which may be endless. Its
    items are what a list given to FastFeed may hold. A thread tokenizes and packs about `window` tokens while the
    window before them trains, and rows are shuffled within their window.

    An epoch serves each target once, and only its last batch can be short. Every rank reads the whole source and
    takes its share of each step. The other arguments are FastFeed's, and docs/streams.md is the guide.
    """

    batch_sampler = None  # Lightning reads it from any loader that has a `sampler`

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
        self.batch_size = integer("batch_size", batch_size, 1)
        self.device = choose_device(device)
        self._source = Source(source)
        self._window = integer("window", window, 1)
        self._seed = integer("seed", seed)
        self._shuffle = bool(shuffle)
        self._tail = Tail.DROPPED if drop_last else Tail.FILLED
        self._ranks = ranks.Ranks(optional_integer("rank", rank, 0), optional_integer("world_size", world_size, 1))
        self._ranks.resolve()
        self._cursor = Cursor()
        self._is_for_evaluation = False
        self._noticed: set[str] = set()
        self._tokenizer = arguments.tokenizer(tokenizer)
        seq_len = integer("seq_len", seq_len)
        # A call with truncation in the user's loop would truncate the worker's texts too.
        own_tokenizer = copy.deepcopy(self._tokenizer)
        self._read_options, options = checked_options(
            self.device,
            seq_len=seq_len,
            output=output,
            vocab_size=vocab_size,
            pad_id=pad_id,
            eos_id=eos_id,
            pack=pack,
            tokenizer=own_tokenizer,
            token_dtype=token_dtype,
            residency=residency,
            backend=backend,
            overflow=overflow,
            ignore_index=ignore_index,
        )
        self._options = replace(options, device=CPU, backend=Backend.NUMBA, residency="device")
        self._place(options)

    @property
    def sampler(self) -> "StreamFeed":
        """The feed itself, for Lightning and other code that calls `loader.sampler.set_epoch`."""
        return self

    def __iter__(self) -> Iterator[Any]:
        """One epoch, or what is left of a restored one. Nothing is read or changed until a batch is drawn."""
        with contextlib.closing(self.steps()) as steps:
            for step, _ in steps:
                yield step.batch

    def repeat(self) -> Iterator[Any]:
        """Epoch after epoch, without end. The feed's state follows it."""
        while True:
            yield from self

    def __getitem__(self, index: Any) -> NoReturn:
        """Reached when a feed is taken for a dataset."""
        raise TypeError(
            "a StreamFeed serves whole batches, and has no rows to index; loop over it in place of the DataLoader, "
            "and under transformers import Trainer from fastfeed.integrations.trainer"
        )

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass serve `epoch`: from its start, or from the position that was just restored in it."""
        epoch = integer("epoch", epoch, 0)
        cursor = self._cursor
        frameworks.before_lightning_epoch(epoch, self._shuffle)
        if epoch != frameworks.lightning_epoch():
            self._cursor = self._cursor.for_epoch(epoch)
            return
        # Lightning's first pass begins before this call. That may be too early for its checkpoint's state or epoch.
        has_drawn_ahead = cursor.started and cursor.place is None
        if self._cursor is not cursor or (has_drawn_ahead and cursor.epoch != epoch):
            lightning.restart_pass()

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed out: small, JSON-serialisable, versioned and the same on every rank."""
        return to_dict(self._cursor, self._seed, self._settings)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, with its seed. That pass raises if the source has changed."""
        self._cursor, self._seed = from_dict(state, self._settings)

    def __repr__(self) -> str:
        rows = f"{'packed rows' if self._options.pack else 'rows'} of {self._options.seq_len} tokens"
        return f"StreamFeed(on {self.device}, batches of {self.batch_size}, {rows}, windows of {self._window:,} tokens)"

    # What fastfeed's integrations ask of a feed. These are not public API.

    def steps(self, marks_the_last: bool = False) -> Generator[tuple[Step, bool]]:
        """A pass. With `marks_the_last`, each step comes with whether it ends the epoch."""
        is_drawn_ahead = lightning.caller_draws_ahead()
        cursor = self._cursor = self._next_cursor(is_drawn_ahead)
        cursor.started = True
        reached = None  # after the last step that was handed out
        try:
            with contextlib.closing(self._steps_from(cursor)) as steps:
                for step, is_last in marking_the_last(steps) if marks_the_last else ((step, False) for step in steps):
                    # A batch that waits in Lightning has not been trained on.
                    cursor.place = (reached or cursor.place) if is_drawn_ahead else step.place
                    cursor.ended = is_last
                    reached = step.place
                    yield step, is_last
        except (Exception, KeyboardInterrupt):
            cursor.started = False  # the next pass tries again from here
            raise
        cursor.place = reached or cursor.place
        cursor.ended = True

    def next_pass(self) -> NextPass:
        rank, world_size = self._ranks.resolve()
        return NextPass(0, 0, self.batch_size * world_size, rank, world_size)

    def contents(self) -> Contents:
        return Contents(
            causal=True,
            packed=self._options.pack,
            by_length=False,
            mask_probability=None,
            pad_id=self._options.pad_id,
            ignore_index=self._options.ignore_index,
        )

    def sampling(self) -> Sampling:
        return Sampling(self.batch_size, self._seed, self._shuffle, self._tail is Tail.DROPPED)

    def with_sampling(self, sampling: Sampling) -> Self:
        """This feed if it already samples so. Otherwise another on the same source, with a cursor of its own."""
        if sampling == self.sampling():
            return self
        other = self._restarted()
        other.batch_size = integer("batch_size", sampling.batch_size, 1)
        other._seed = sampling.seed
        other._shuffle = sampling.shuffle
        other._tail = Tail.DROPPED if sampling.drop_last else Tail.FILLED
        return other

    def first_batch(self) -> Any:
        """The stream's first rows, the same on every rank. It does not move the feed."""
        other = self.for_evaluation()
        other._ranks = ranks.Ranks(0, 1)
        return next(iter(other))

    def for_evaluation(self) -> Self:
        """The same rows in each pass, unshuffled, with a cursor of its own and the tail that accelerate expects."""
        other = self._restarted()
        other._shuffle = False
        other._is_for_evaluation = True
        if self._tail is not Tail.DROPPED and self._ranks.resolve()[1] > 1:
            other._tail = Tail.PADDED
        return other

    def _restarted(self) -> Self:
        other = copy.copy(self)
        other._cursor = Cursor()
        return other

    def _place(self, options: Options) -> None:
        placement = residency.place(BYTES_A_TOKEN * self._window, False, options)
        placement.check(SHUFFLE)
        placement.check(GATHER)
        self._uploader = Uploader(placement, self.device)

    @property
    def _settings(self) -> dict[str, Any]:
        """What a state must match."""
        options = self._options
        return {"seq_len": options.seq_len, "pack": options.pack, "window": self._window, "shuffle": self._shuffle}

    def _next_cursor(self, is_drawn_ahead: bool) -> Cursor:
        cursor = self._cursor
        epoch = frameworks.lightning_epoch()
        # When it resumes, Lightning draws ahead before it has counted the epoch that the checkpoint ended.
        is_restored = is_drawn_ahead and cursor.place is not None and not cursor.started
        if epoch is None or is_restored or (cursor.requested and not cursor.started):
            return cursor.following()
        return cursor.for_epoch(epoch)

    def _steps_from(self, cursor: Cursor) -> Generator[Step]:
        if cursor.ended:
            return
        place = cursor.place
        dealer = Dealer(self.batch_size, *self._ranks.resolve(), self._tail)
        is_empty = True
        with contextlib.closing(self._windows(cursor, dealer)) as windows:
            for step in dealer.steps(windows, place.position if place else 0):
                is_empty = False
                yield step
        if is_empty and place is None:
            raise ValueError(
                f"the stream makes no batch of {self.batch_size} on {dealer.world_size} rank(s); "
                "give it items that have tokens to learn, lower batch_size or unset drop_last"
            )
        if is_empty and not cursor.requested:  # the state was saved after the epoch's last batch
            cursor.epoch += 1
            cursor.place = None
            yield from self._steps_from(cursor)

    def _windows(self, cursor: Cursor, dealer: Dealer) -> Generator[Placed]:
        epoch = 0 if self._is_for_evaluation else cursor.epoch
        worker = Worker()
        opener = functools.partial(self._source.open, epoch, self._shuffle, dealer.world_size)
        cutter = Cutter(opener, self._window, self._read_options, worker)
        builder = Builder(self._read_options, self._options, self._seed, epoch, self._shuffle)
        built = builder.windows(cutter, cursor.place.window if cursor.place else None)
        with contextlib.closing(worker.one_ahead(built)) as windows:
            for at, window in enumerate(windows):
                if at == 0:
                    self._check_start(window, cursor, dealer)
                self._tell(window.notices)
                self._share_template()
                if window.pipeline:
                    yield Placed(window.identity, window.order, *self._uploader.upload(window.pipeline))

    def _check_start(self, first: Window, cursor: Cursor, dealer: Dealer) -> None:
        position = cursor.place.position if cursor.place else 0
        integer("the state's position", position, 0, first.pipeline.count if first.pipeline else 0)
        if dealer.world_size > 1:
            facts = {
                **self._settings,
                **self.sampling()._asdict(),
                "the epoch, window and position": [cursor.epoch, first.identity.start.number, position],
                "data": [first.identity.checksum, first.identity.tokens],
            }
            ranks.agree(dealer.rank, dealer.world_size, facts)

    def _share_template(self) -> None:
        """Chats give a tokenizer that has no template a plain one, and the user's is the one that will be saved."""
        template = getattr(self._read_options.tokenizer, "chat_template", None)
        if template and not self._tokenizer.chat_template:
            self._tokenizer.chat_template = template

    def _tell(self, notices: list[str]) -> None:
        """Each thing once, for the first window that has it."""
        for message in notices:
            if (subject := DETAILS.sub("", message)) not in self._noticed:
                self._noticed.add(subject)
                notice(message)
