"""Cut a pass's items into windows, find a saved window again, and build each one on the host as a FastFeed would.

The cuts depend only on the items and the feed's arguments, never on the batch size or the ranks.
"""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fastfeed import source
from fastfeed.backends import Backend
from fastfeed.backends.devices import CPU
from fastfeed.constants import UNSHUFFLED
from fastfeed.feed.options import Options
from fastfeed.feed.permutation import hash_key
from fastfeed.feed.schedule import Epoch
from fastfeed.feed.stream import items
from fastfeed.feed.stream.items import Kind
from fastfeed.feed.stream.source import FRESH, Reader
from fastfeed.feed.stream.state import Identity, Mark
from fastfeed.feed.stream.worker import Abandoned, Worker
from fastfeed.feed.tokens.pipeline import TokenPipeline, load_tokens
from fastfeed.notices import collected
from fastfeed.source.options import Empty, NothingToLearn, ReadOptions
from fastfeed.source.read import language_only
from fastfeed.source.table import Column
from fastfeed.source.tokens import Tokens

RAGGED = -1
UNFIT_STATE = (LookupError, TypeError, ValueError, AssertionError)  # what a source raises for another one's state
ONCE = "its figures are for that window, and later windows are not reported"
WITHOUT_CHATS = "A stream takes no chats(), so map each of its records to {'messages': [...]} instead"


class Cut(NamedTuple):
    """The items of one window."""

    start: Mark
    data: Any  # the items, in a form that `source.read` takes
    checksum: int  # covers all items up to the window's end
    is_ragged: bool  # whether the stream's items of ids have had two lengths by now


def _changed(what: str, saved: Identity) -> ValueError:
    return ValueError(
        f"the source has changed since the state was saved at item {saved.start.items:,}: {what}; give the same items "
        "in the same order, with a seed for any shuffling, or do not load the state"
    )


@dataclass(frozen=True)
class Cutter:
    open: Callable[[], Reader]
    window: int
    options: ReadOptions
    worker: Worker

    def from_start(self) -> Generator[Cut]:
        reader = self.open()
        with contextlib.closing(reader.items()) as rest:
            for first in rest:
                kind = items.kind_of(first, self.options.tokenizer is not None)
                start = Mark(first_item=_checksum_of(first, kind), kind=kind.value)
                yield from self._cuts(reader, itertools.chain([first], rest), start)
                return
        raise ValueError(f"the source gave no item, so there is nothing to serve; if it is used up, {FRESH}")

    def from_saved(self, saved: Identity) -> Generator[Cut]:
        """Yield the saved window, and those after it."""
        start = saved.start
        # A source's own state is often inexact, so only reading from the start can show that its items have changed.
        for cuts, forgiven in ((self._from_bookmark(start), UNFIT_STATE), (self.from_start(), ())):
            with contextlib.closing(cuts):
                found = None
                with contextlib.suppress(*forgiven):
                    found = _find(cuts, start)
                if found and found.checksum == saved.checksum:
                    yield found
                    del found
                    yield from cuts
                    return
        raise _changed("the items up to the end of that window differ", saved)

    def _from_bookmark(self, start: Mark) -> Generator[Cut]:
        """Yield nothing unless the source has a state of its own, and its first item is the same as before."""
        if not start.bookmark:
            return
        with contextlib.closing(self.open().items()) as rest:
            firsts = [_checksum_of(first, Kind(start.kind)) for first in itertools.islice(rest, 1)]
        if firsts == [start.first_item] and (reader := self.open()).has_state:
            with contextlib.closing(reader.items(start.bookmark, start.items)) as rest:
                yield from self._cuts(reader, rest, start)

    def _cuts(self, reader: Reader, rest: Iterator[Any], start: Mark) -> Iterator[Cut]:
        kind = Kind(start.kind)
        is_full = True
        while is_full:
            lead = [] if start.lead is None else [start.lead]
            taken, is_full = self._take_ids(rest, lead) if kind is Kind.ID else self._take(rest, kind, start)
            if len(taken) == len(lead):
                return
            given = start.items + len(taken) - len(lead)
            bookmark = reader.bookmark(given) if is_full else None
            width = _width(taken, kind, start.width)
            goes_on = kind is Kind.ID and taken[-1] != self.options.eos_id
            next_lead = int(taken[-1]) if goes_on else None
            data = items.gathered(taken, kind)
            del taken  # Python's integers take several times the memory of an array
            checksum = items.checksum(data, start.checksum)
            yield Cut(start, data, checksum, width == RAGGED)
            del data
            start = replace(start, number=start.number + 1, items=given, checksum=checksum)
            start = replace(start, width=width, lead=next_lead, bookmark=bookmark)

    def _take(self, rest: Iterator[Any], kind: Kind, start: Mark) -> tuple[list[Any], bool]:
        """Return a window's items, and whether they fill it. No item is cut, so a long one makes its window longer."""
        size_of = items.SIZES[kind]
        least = 2 if start.number == 0 else 1  # it takes two items to tell documents from padded rows
        taken: list[Any] = []
        room = self.window
        for item in rest:
            if self.worker.is_abandoned:
                raise Abandoned
            try:
                room -= size_of(item) or 1
            except (TypeError, LookupError):
                raise ValueError(
                    f"item {start.items + len(taken):,} of the source is {item!r:.60}; give only items of one kind: "
                    "ids, sequences of ids, dicts with such a sequence as `input_ids`, text, records or paths"
                ) from None
            taken.append(items.kept(item, kind))
            if room <= 0 and len(taken) >= least:
                return taken, True
        return taken, False

    def _take_ids(self, rest: Iterator[Any], lead: list[int]) -> tuple[list[Any], bool]:
        """Take single ids up to the end of a document, or to where a row of a long document would end anyway."""
        options = self.options
        assert options.seq_len is not None
        may_split = options.overflow in (None, "split") or options.eos_id is None
        taken = list(lead)
        document_start = 0
        for token in rest:
            if self.worker.is_abandoned:
                raise Abandoned
            taken.append(token if type(token) is int else items.own_copy(token))
            if token == options.eos_id:
                document_start = len(taken)
            if len(taken) >= self.window:
                length = len(taken) - document_start
                if length == 0 or (may_split and length > 1 and (length - 1) % options.seq_len == 0):
                    return taken, True
        return taken, False


def _find(cuts: Iterator[Cut], start: Mark) -> Cut | None:
    """Read on to the window with this start's number. Another first item ends the search at once."""
    alike = itertools.takewhile(lambda cut: cut.start.first_item == start.first_item, cuts)
    return next((cut for cut in alike if cut.start.number == start.number), None)


def _checksum_of(item: Any, kind: Kind) -> int:
    return items.checksum(items.gathered([item], kind))


def _width(taken: list[Any], kind: Kind, before: int | None) -> int | None:
    if kind not in (Kind.DOCUMENT, Kind.ROW) or before == RAGGED:
        return before
    widths = set(map(items.SIZES[kind], taken)) | ({before} if before is not None else set())
    return widths.pop() if len(widths) == 1 else RAGGED


class Window(NamedTuple):
    """A window that has been built on the host."""

    identity: Identity
    pipeline: TokenPipeline | None  # None if it has no row
    order: Epoch
    notices: list[str]


@dataclass(frozen=True)
class WindowBuilder:
    read_options: ReadOptions
    options: Options
    seed: int
    epoch: int
    shuffle: bool

    def windows(self, cutter: Cutter, saved: Identity | None) -> Generator[Window]:
        """Yield an epoch's windows, from the saved one on."""
        with contextlib.closing(cutter.from_saved(saved) if saved else cutter.from_start()) as cuts:
            for cut in cuts:
                with cutter.worker.busy():
                    window = self._build(cut)
                del cut  # frees its items before the next ones are read
                if saved and window.identity.tokens != saved.tokens:
                    raise _changed("the same items now give other tokens, as with another tokenizer or eos_id", saved)
                saved = None
                yield window

    def _build(self, cut: Cut) -> Window:
        number = cut.start.number
        seed = hash_key("window", self.seed, number) if number else self.seed  # the first is ordered as in a FastFeed
        key = hash_key(seed, self.epoch) if self.shuffle else UNSHUFFLED
        where = f"in the stream's window that begins at item {cut.start.items:,}"
        pipeline = None
        with collected() as notices:
            try:
                pipeline = self._pipeline(cut, seed)
            except Empty:
                pass
            except NothingToLearn as error:
                notices.append(f"a window is left out: {error}")
            except (ValueError, TypeError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{_for_streams(str(error))} (places are counted {where})") from error
        identity = Identity(cut.start, cut.checksum, pipeline.fingerprint if pipeline else {})
        told = [f"{_for_streams(text)} ({where}; {ONCE})" for text in notices]
        return Window(identity, pipeline, Epoch(self.epoch, key, 0), told)

    def _pipeline(self, cut: Cut, seed: int) -> TokenPipeline:
        read_options = self.read_options
        if cut.is_ragged and _is_of_one_length(cut.data):  # equal by chance, so they have no padding to strip
            read_options = replace(read_options, pad_id=None, eos_id=None, tokenizer=None)
        tokens = language_only(source.read(cut.data, read_options))
        options = self.options
        if tokens.is_stream and not options.pack and options.overflow in (None, "split"):
            tokens = replace(tokens, offsets=np.array([0, len(tokens.ids)]))  # as a document, it keeps its tail
        if options.overflow == "drop" and not tokens.is_stream:
            lengths = np.diff(tokens.boundaries())
            if lengths.any() and not lengths[lengths <= options.seq_len].any():
                raise NothingToLearn(f"overflow='drop' leaves no token to learn in seq_len={options.seq_len}; raise it")
        return load_tokens(
            tokens, replace(options, device=CPU, backend=Backend.NUMBA, residency="device"), seed, keeps_tail=True
        )


def _for_streams(message: str) -> str:
    return f"{message}. {WITHOUT_CHATS}" if "chats(" in message or "`fields`" in message else message


def _is_of_one_length(data: object) -> bool:
    if isinstance(data, dict) and isinstance(ids := data["input_ids"], Column):
        data = ids.as_tokens()
    return not isinstance(data, Tokens) or data.common_length() is not None
