"""The hint of a block of language-model batches. See fastfeed/hints.py."""

import functools
from typing import NamedTuple

import numpy as np

from fastfeed.backends.operands import BatchFormat
from fastfeed.constants import FILLER
from fastfeed.feed.order import Selection
from fastfeed.hints import Documents
from fastfeed.source.flat import offsets_of


class Packs(NamedTuple):
    """The host's copy of two of the tables in `Samples`."""

    firsts: np.ndarray
    spans: np.ndarray


class BlockHint:
    def __init__(self, selection: Selection, seq_len: int, batch_format: BatchFormat, packs: Packs | None) -> None:
        self._selection = selection
        self._packs = packs
        self.rows = selection.block.steps * selection.block.rows
        self.seq_len = seq_len
        self.keys = batch_format.keys
        self.ignore_index = batch_format.ignore_index

    @functools.cached_property
    def _samples(self) -> np.ndarray:
        return self._selection.on_host().ravel()

    def documents(self, rows: slice) -> Documents:
        assert self._packs is not None
        samples = self._samples[rows]
        firsts = self._packs.firsts[samples]
        counts = np.where(samples == FILLER, 0, self._packs.firsts[samples + 1] - firsts)
        edges = offsets_of(counts)
        pieces = np.arange(edges[-1]) + np.repeat(firsts - edges[:-1], counts)
        lengths = np.minimum(self._packs.spans[pieces], self.seq_len)
        return Documents(lengths, counts, self.seq_len - np.diff(offsets_of(lengths)[edges]))
