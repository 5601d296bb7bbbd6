"""Make a window of rows from its items, on the host, with the stages of a FastFeed."""

import contextlib
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastfeed import source
from fastfeed.backends import Backend
from fastfeed.backends.devices import CPU
from fastfeed.constants import UNSHUFFLED
from fastfeed.feed.options import Options
from fastfeed.feed.permutation import hash_key
from fastfeed.feed.schedule import Epoch
from fastfeed.feed.stream.cutting import Cut, Cutter, changed
from fastfeed.feed.stream.state import Identity
from fastfeed.feed.tokens.pipeline import TokenPipeline, load_tokens
from fastfeed.notices import collected
from fastfeed.source.options import ReadOptions
from fastfeed.source.read import language_only
from fastfeed.source.refusals import Empty, NothingToLearn
from fastfeed.source.tables.columns import Column
from fastfeed.source.values.flat import Tokens

ONCE = "its figures are for that window, and later windows are not reported"
WITHOUT_CHATS = "A stream takes no chats(), so map each of its records to {'messages': [...]} instead"


class Window(NamedTuple):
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
                del cut  # or it would be held while the next is read
                if saved and window.identity.tokens != saved.tokens:
                    raise changed("the same items now give other tokens, as with another tokenizer or eos_id", saved)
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
        if cut.is_ragged and _is_of_one_length(cut.data):  # that is chance, so there is no padding to strip
            read_options = replace(read_options, pad_id=None, eos_id=None, tokenizer=None)
        tokens = language_only(source.read(cut.data, read_options))
        options = self.options
        if tokens.is_stream and not options.pack and options.overflow in (None, "split"):
            tokens = replace(tokens, offsets=np.array([0, len(tokens.ids)]))  # a document's short last row is served
        if options.overflow == "drop" and not tokens.is_stream:
            lengths = np.diff(tokens.boundaries())
            if lengths.any() and not lengths[lengths <= options.seq_len].any():
                raise NothingToLearn(f"overflow='drop' leaves no token to learn in seq_len={options.seq_len}; raise it")
        return load_tokens(tokens, replace(options, device=CPU, backend=Backend.NUMBA, residency="device"), seed)


def _for_streams(message: str) -> str:
    return f"{message}. {WITHOUT_CHATS}" if "chats(" in message or "`fields`" in message else message


def _is_of_one_length(data: object) -> bool:
    if isinstance(data, dict) and isinstance(ids := data["input_ids"], Column):
        data = ids.as_tokens()
    return not isinstance(data, Tokens) or data.common_length() is not None
