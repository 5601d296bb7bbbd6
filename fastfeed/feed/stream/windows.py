"""Build each window on the host, as a FastFeed would."""

import contextlib
from collections.abc import Generator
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
from fastfeed.feed.state import differing
from fastfeed.feed.stream.cuts import Cut, Cutter, changed
from fastfeed.feed.stream.items import Kind
from fastfeed.feed.stream.state import Identity, Place
from fastfeed.feed.tokens.pipeline import TokenPipeline, load_tokens
from fastfeed.migrations import states
from fastfeed.notices import collected
from fastfeed.source.options import Empty, NothingToLearn, Reading, ReadOptions
from fastfeed.source.read import language_only
from fastfeed.source.table import Column
from fastfeed.source.tokens import Tokens

ONCE = "its figures are for that window, and later windows are not reported"
# After this many windows or items in a row with nothing to learn, an endless source is taken to have no more.
MOST_EMPTY_WINDOWS = 100
MOST_EMPTY_ITEMS = 1_000_000


class Window(NamedTuple):
    """A window that has been built on the host."""

    identity: Identity
    pipeline: TokenPipeline | None  # None if it has no row
    order: Epoch
    notices: list[str]
    position: int = 0  # the rows that were served before a state was saved


@dataclass(frozen=True)
class WindowBuilder:
    read_options: ReadOptions
    chats: dict[str, Any] | None  # the arguments of `chats`, if the source was given to it
    options: Options
    seed: int
    epoch: int
    shuffle: bool

    def windows(self, cutter: Cutter, saved: Place | None) -> Generator[Window]:
        """Yield an epoch's windows, from the saved one on."""
        decided = set((saved and saved.window.decided) or ())
        first_empty = None  # where the current run of windows with no row began
        with contextlib.closing(cutter.from_saved(saved.window) if saved else cutter.from_start()) as cuts:
            for cut in cuts:
                start = cut.start
                reading = Reading()
                with cutter.worker.busy():
                    window = self._build(cut, decided, reading)
                del cut  # frees its items before the next ones are read
                decided |= reading.decided if self.chats or start.kind == Kind.RECORD else set()
                first_empty = None if window.pipeline else first_empty or start
                if first_empty:
                    _check_empty_run(start.number - first_empty.number, first_empty.items, start.items)
                yield _resumed(window, saved, reading) if saved else window
                saved = None

    def _build(self, cut: Cut, decided: set[str], reading: Reading) -> Window:
        number = cut.start.number
        seed = hash_key("window", self.seed, number) if number else self.seed  # the first is ordered as in a FastFeed
        key = hash_key(seed, self.epoch) if self.shuffle else UNSHUFFLED
        where = f"in the stream's window that begins at item {cut.start.items:,}"
        pipeline = None
        with collected() as notices:
            try:
                pipeline = self._pipeline(self._read(cut, decided, reading), seed)
            except Empty:
                pass
            except NothingToLearn as error:
                notices.append(f"a window is left out: {error}")
            except (ValueError, TypeError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"{error} (places are counted {where})") from error
        identity = Identity(cut.start, cut.checksum, pipeline.fingerprint if pipeline else {}, sorted(decided))
        told = [f"{text} ({where}; {ONCE})" for text in notices]
        return Window(identity, pipeline, Epoch(self.epoch, key, 0), told)

    def _read(self, cut: Cut, decided: set[str], reading: Reading) -> Tokens:
        data = cut.data
        options = replace(self.read_options, decided=frozenset(decided))
        if cut.is_ragged and _is_of_one_length(data):  # equal by chance, so they have no padding to strip
            options = replace(options, pad_id=None, eos_id=None, tokenizer=None)
        if self.chats or cut.start.kind == Kind.RECORD:
            from fastfeed.chat import builder, records

            awaits_records = cut.is_full and cut.start.kind != Kind.TEXT
            options = replace(options, from_arrow=records.is_arrow(cut.iterable), awaits_records=awaits_records)
            data = builder.chats(data, **self.chats) if self.chats else data
        return language_only(source.read(data, options, reading))

    def _pipeline(self, tokens: Tokens, seed: int) -> TokenPipeline:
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


def _resumed(window: Window, saved: Place, reading: Reading) -> Window:
    """Give the saved window its position. If a release misread its items, that is the same share of its rows."""
    before, now = saved.window.tokens, window.identity.tokens
    if not differing(before, now):
        return window._replace(position=saved.position)
    if saved.window.decided is not None or not (misread := reading.traits & states.LATE_CORRECTIONS.keys()):
        raise changed("the same items now give other tokens, as with another tokenizer or eos_id", saved.window)
    with collected() as notices:
        states.tell_of_correction(misread)
    rows = window.pipeline.count if window.pipeline else 0
    position = states.position_in_corrected_window(saved.position, before, now, rows)
    return window._replace(position=position, notices=notices + window.notices)


def _check_empty_run(windows: int, first: int, stop: int) -> None:
    if windows >= MOST_EMPTY_WINDOWS or stop - first >= MOST_EMPTY_ITEMS:
        raise ValueError(
            f"items {first:,} to {stop:,} of the source are all blank or have nothing to learn; "
            "check the field that holds their text, or filter them out"
        )


def _is_of_one_length(data: object) -> bool:
    if isinstance(data, dict) and isinstance(ids := data["input_ids"], Column):
        data = ids.as_tokens()
    return not isinstance(data, Tokens) or data.common_length() is not None
