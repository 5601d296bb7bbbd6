"""The pipeline for language-model data: corpus -> samples -> order -> gather."""

import copy
from typing import Self

import numpy as np

from fastfeed.backends.operands import BatchFormat, Corpus
from fastfeed.feed import residency
from fastfeed.feed.options import Options
from fastfeed.feed.order import Shuffled
from fastfeed.feed.pipeline import Pipeline
from fastfeed.feed.schedule import Tail
from fastfeed.feed.state import fingerprint_tokens
from fastfeed.feed.tokens import corpus
from fastfeed.feed.tokens.disk import DiskGather
from fastfeed.feed.tokens.gather import PACKED, PAIR, UNPACKED, TokenGather
from fastfeed.feed.tokens.samples import Layout, inputs_a_row, row_length
from fastfeed.source import overflow
from fastfeed.source.flat import Tokens


class TokenPipeline(Pipeline):
    tail = Tail.FILLED

    def __init__(self, source: Tokens, options: Options, seed: int) -> None:
        self._options = options
        seq_len = row_length(source, options.seq_len)
        given_tokens = len(source.ids)
        source = overflow.apply(source, seq_len, options.overflow)
        self._overflowed = given_tokens - len(source.ids)
        self._layout = Layout(source, seq_len, options.pack)
        self.placement = residency.place(corpus.estimate_bytes(source, options.vocab_size), source.on_disk, options)
        self._data: Tokens | Corpus = source
        if not (self.placement.staged and source.on_disk):
            self._data = corpus.load(source, self.placement.device, options.vocab_size)
        self.fingerprint = fingerprint_tokens(source, self._layout.seq_len, options.pack)
        self.order = Shuffled()
        self._cut(seed)

    def reseeded(self, seed: int) -> Self:
        if not self._options.pack:  # nothing else here depends on the seed
            return self
        other = copy.copy(self)
        other._cut(seed)
        return other

    def _cut(self, seed: int) -> None:
        options = self._options
        samples = self._layout.cut(seed)
        self.count = samples.count
        self._inputs_a_row = inputs_a_row(samples)
        outputs = PAIR if options.output == "pair" else PACKED if options.pack else UNPACKED
        batch_format = BatchFormat(outputs, options.pad_id, options.ignore_index)
        if isinstance(self._data, Tokens):
            self.gather = DiskGather(self._data, samples, batch_format, self.placement, options.vocab_size)
        else:
            self.gather = TokenGather(self._data, samples, batch_format, self.placement)

    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        layout = self._layout
        lost = int(self._inputs_a_row[dropped].sum())
        served = int(self._inputs_a_row.sum()) - lost
        cells = (self.count - len(dropped) + filler) * layout.seq_len
        rows = "packed rows" if self._options.pack else "rows"
        return [
            f"{rows} of {layout.seq_len} tokens",
            f"fill {served / cells:.1%}",
            f"{served:,} tokens served",
            f"{cells - served:,} padded",
            f"{layout.leftover + self._overflowed + lost:,} left out",
        ]
