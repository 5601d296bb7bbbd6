"""The pipeline for language-model data: corpus -> samples -> order -> gather."""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch

from fastfeed.backends.devices import CPU
from fastfeed.backends.operands import BatchFormat, Corpus
from fastfeed.feed import residency
from fastfeed.feed.mixing import Mixing
from fastfeed.feed.options import Options
from fastfeed.feed.pipeline import Pipeline
from fastfeed.feed.schedule import Tail
from fastfeed.feed.state import fingerprint_mixture, fingerprint_tokens
from fastfeed.feed.tokens import corpus
from fastfeed.feed.tokens.disk import DiskGather
from fastfeed.feed.tokens.gather import PACKED, PAIR, UNPACKED, TokenGather
from fastfeed.feed.tokens.samples import Layout, inputs_per_row, pieces_of, row_length, stacked
from fastfeed.source.compose import stacking
from fastfeed.source.compose.mix import Mixture, Name, naming
from fastfeed.source.documents import overflow
from fastfeed.source.values.flat import Tokens, offsets_of


class TokenPipeline(Pipeline):
    """A mixture's sources lie end to end in one corpus, so that one launch gathers from them all."""

    tail = Tail.FILLED

    def __init__(self, data: Tokens | Mixture[Tokens], options: Options, seed: int) -> None:
        self._options = options
        is_mixed = isinstance(data, Mixture)
        given: dict[Name, Tokens] = data.sources if isinstance(data, Mixture) else {0: data}
        has_documents = not all(source.is_stream for source in given.values())
        if options.pack and not has_documents:
            raise ValueError("pack=True needs documents, and this is one stream; pass the eos_id that ends each one")
        stated = options.seq_len or (stacking.row_length(given) if is_mixed else None)
        sources: dict[Name, Tokens] = {}
        self._layouts = []
        for name, source in given.items():
            with naming(name) if is_mixed else contextlib.nullcontext():
                seq_len = row_length(source, stated)
                rule = None if source.is_stream and has_documents else options.overflow
                sources[name] = overflow.apply(source, seq_len, rule)
                self._layouts.append(Layout(sources[name], seq_len, options.pack))
        self._bases = offsets_of([len(source.ids) for source in sources.values()])
        self._overflowed = sum(len(source.ids) for source in given.values()) - int(self._bases[-1])
        self._place(sources, is_mixed)

        prints = {name: fingerprint_tokens(source, seq_len, options.pack) for name, source in sources.items()}
        self.fingerprint: dict[str, Any] = fingerprint_mixture(prints) if is_mixed else prints[0]
        if isinstance(data, Mixture):
            self.mixing = Mixing(tuple(sources), (), data.weights, seed)
        self._cut(seed)

    def _place(self, sources: dict[Name, Tokens], is_mixed: bool) -> None:
        vocab_size = self._options.vocab_size
        whole = stacking.tokens(sources) if is_mixed else sources[0]
        self.placement = residency.place(corpus.estimate_bytes(whole, vocab_size), whole.on_disk, self._options)
        self._data: Tokens | Corpus = whole
        if not (self.placement.staged and whole.on_disk):
            self._data = corpus.load(whole, self.placement.device, vocab_size)
        elif is_mixed:
            self._data = stacking.tokens({name: _own(name, each, vocab_size) for name, each in sources.items()})

    def reseeded(self, seed: int) -> Self:
        if not self._options.pack:  # only the packs depend on the seed
            return super().reseeded(seed)
        other = copy.copy(self)
        other._cut(seed)
        return other

    def moved(self, placement: residency.Placement, move: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """A stream's window, which was built in the host's memory, with its tensors sent to their place by `move`."""
        assert isinstance(self.gather, TokenGather)
        other = copy.copy(self)
        other.placement = placement
        other.gather = self.gather.moved(placement, move)
        return other

    def _cut(self, seed: int) -> None:
        options = self._options
        parts = [layout.cut(seed) for layout in self._layouts]
        samples = parts[0]
        if self.mixing:
            samples = stacked(parts, self._bases, options.pack)
            self.mixing = replace(self.mixing, sizes=tuple(part.count for part in parts), seed=seed)
        self.order = self._new_order()
        self.count = samples.count
        self._samples = samples
        self._inputs_a_row = inputs_per_row(samples)
        outputs = PAIR if options.output == "pair" else PACKED if options.pack else UNPACKED
        batch_format = BatchFormat(outputs, options.pad_id, options.ignore_index)
        if isinstance(self._data, Tokens):
            self.gather = DiskGather(self._data, samples, batch_format, self.placement, options.vocab_size)
        else:
            self.gather = TokenGather(self._data, samples, batch_format, self.placement)

    def _numbers(self, source: int, sample: int, in_source: int) -> list[int]:
        starts = pieces_of(self._samples, np.array([sample])).starts
        return self._layouts[source].numbers(starts - self._bases[source]).tolist()

    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        seq_len = self._samples.seq_len
        rows = f"{'packed rows' if self._options.pack else 'rows'} of {seq_len} tokens"
        in_no_row = sum(layout.leftover for layout in self._layouts) + self._overflowed
        if self.mixing:
            tokens = np.add.reduceat(self._inputs_a_row, offsets_of(self.mixing.sizes)[:-1], dtype=np.int64)
            fill = np.average(tokens / self.mixing.sizes, weights=self.mixing.weights) / seq_len
            return [
                rows,
                f"fill about {fill:.1%}",
                f"{in_no_row:,} tokens in no row",
                f"{len(dropped):,} rows left out",
            ]
        lost = int(self._inputs_a_row[dropped].sum())
        served = int(self._inputs_a_row.sum()) - lost
        cells = (self.count - len(dropped) + filler) * seq_len
        return [
            rows,
            f"fill {served / cells:.1%}",
            f"{served:,} tokens served",
            f"{cells - served:,} padded",
            f"{in_no_row + lost:,} left out",
        ]


def _own(name: Name, source: Tokens, vocab_size: int | None) -> Tokens:
    """Beside sources that stay on disk, one from memory is copied, so that later edits to it reach no batch."""
    if source.on_disk:
        return source
    with naming(name):
        ids, _ = corpus.load(replace(source, loss_mask=None), CPU, vocab_size).arrays
    return replace(source, ids=ids, loss_mask=None if source.loss_mask is None else source.loss_mask[:] != 0)
