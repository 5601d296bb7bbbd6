"""Cut a pass's items into windows, and find a saved window again.

The cuts depend only on the items and the feed's arguments, never on the batch size or the ranks.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fastfeed.feed.stream import items
from fastfeed.feed.stream.items import Kind
from fastfeed.feed.stream.source import FRESH, Reader, Source
from fastfeed.feed.stream.state import Identity, Mark
from fastfeed.feed.stream.worker import Abandoned, Worker
from fastfeed.source.options import ReadOptions
from fastfeed.source.text.json_records import too_deep

RAGGED = -1
UNFIT_STATE = (LookupError, TypeError, ValueError, AssertionError)  # what a source raises for another one's state


class Cut(NamedTuple):
    """The items of one window."""

    start: Mark
    data: Any  # the items, in a form that `source.read` takes
    checksum: int  # covers all items up to the window's end
    is_ragged: bool  # whether the stream's items of ids have had two lengths by now
    iterable: Any  # what they came from
    is_full: bool  # whether more items may follow


class Changed(ValueError):
    """The source does not give the saved window again."""


def changed(what: str, saved: Identity) -> Changed:
    return Changed(
        f"the source has changed since the state was saved at item {saved.start.items:,}: {what}; give the same items "
        "in the same order, as in StreamFeed(lambda epoch: dataset.shuffle(seed=epoch), ...), or do not load the state"
    )


@dataclass(frozen=True)
class Cutter:
    source: Source
    epoch: int
    shuffle: bool
    world_size: int
    window: int
    options: ReadOptions
    fields: Mapping[str, str]  # those given to `chats`
    worker: Worker

    def from_start(self) -> Generator[Cut]:
        return self._from_start(functools.partial(self.source.open, self.epoch, self.world_size), None)

    def from_saved(self, saved: Identity) -> Generator[Cut]:
        """Yield the saved window, and those after it."""
        start = saved.start
        seen = set()  # the checksums of other windows that stood in its place
        for way in self.source.ways_back(start.past, self.epoch, self.shuffle, self.world_size, self._drain):
            # A source's own state is often inexact, so only reading from the start shows that its items have changed.
            for cuts, forgiven in ((self._from_bookmark(way, start), UNFIT_STATE), (self._from_start(way, start), ())):
                with contextlib.closing(cuts):
                    found = None
                    with contextlib.suppress(*forgiven):
                        found = next((cut for cut in cuts if cut.start.number == start.number), None)
                    if found and found.checksum == saved.checksum:
                        yield found
                        del found
                        yield from cuts
                        return
            if found and found.checksum in seen:  # so the source is the same in each pass
                break
            seen.add(found and found.checksum)
        raise changed("the items up to the end of that window differ", saved)

    def _from_start(self, way: Callable[[], Reader], saved: Mark | None) -> Generator[Cut]:
        """With `saved`, yield nothing unless the first item is the same as before."""
        reader = way()
        with contextlib.closing(reader.items()) as rest:
            for first in rest:
                kind = items.kind_of(first, self.options.tokenizer is not None)
                start = Mark(kind=kind, past=None if saved and not saved.past else reader.past)
                start = replace(start, first_item=self._checksum_of(first, start))
                if not saved or saved.first_item == start.first_item:
                    yield from self._cuts(reader, itertools.chain([first], rest), start)
                return
        raise ValueError(f"the source gave no item, so there is nothing to serve; if it is used up, {FRESH}")

    def _from_bookmark(self, way: Callable[[], Reader], start: Mark) -> Generator[Cut]:
        """Yield nothing unless the source has a state of its own, and its first item is the same as before."""
        if not start.bookmark:
            return
        with contextlib.closing(way().items()) as rest:
            firsts = [self._checksum_of(first, start) for first in itertools.islice(rest, 1)]
        if firsts == [start.first_item] and (reader := way()).has_state:
            with contextlib.closing(reader.items(start.bookmark, start.items)) as rest:
                yield from self._cuts(reader, rest, start)

    def _drain(self, reader: Reader) -> None:
        with contextlib.closing(reader.items()) as rest:
            for _ in rest:
                if self.worker.is_abandoned:
                    raise Abandoned

    def _checksum_of(self, first: Any, start: Mark) -> int:
        taken = [first] if start.kind is Kind.ID else self._take(iter([first]), replace(start, items=0))[0]
        return items.checksum(items.gathered(taken, start.kind))

    def _cuts(self, reader: Reader, rest: Iterator[Any], start: Mark) -> Iterator[Cut]:
        kind = start.kind
        is_full = True
        while is_full:
            lead = [] if start.lead is None else [start.lead]
            taken, is_full = self._take_ids(rest, lead) if kind is Kind.ID else self._take(rest, start)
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
            yield Cut(start, data, checksum, width == RAGGED, reader.iterable, is_full)
            del data
            start = replace(start, number=start.number + 1, items=given, checksum=checksum)
            start = replace(start, width=width, lead=next_lead, bookmark=bookmark)

    def _take(self, rest: Iterator[Any], start: Mark) -> tuple[list[Any], bool]:
        """Return a window's items, and whether they fill it. No item is cut, so a long one makes its window longer."""
        kind = start.kind
        size_of = items.SIZES[kind]
        least = 2 if start.number == 0 else 1  # it takes two items to tell documents from padded rows
        trim = items.trimmer(kind, self.fields) if start.past and kind in (Kind.ROW, Kind.RECORD) else None
        taken: list[Any] = []
        room = self.window
        for item in rest:
            if self.worker.is_abandoned:
                raise Abandoned
            try:
                item = trim(item) if trim else item
                room -= size_of(item) or 1
                taken.append(items.kept(item, kind))
            except RecursionError:
                raise too_deep(f"item {start.items + len(taken):,} of the source") from None
            except (TypeError, LookupError):
                raise ValueError(
                    f"item {start.items + len(taken):,} of the source is {item!r:.60}; give only items of one kind: "
                    "ids, sequences of ids, dicts with such a sequence as `input_ids`, text, records or paths"
                ) from None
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


def _width(taken: list[Any], kind: Kind, before: int | None) -> int | None:
    if kind not in (Kind.DOCUMENT, Kind.ROW) or before == RAGGED:
        return before
    widths = set(map(items.SIZES[kind], taken)) | ({before} if before is not None else set())
    return widths.pop() if len(widths) == 1 else RAGGED
