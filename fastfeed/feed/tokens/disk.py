"""Language-model batches from a corpus that stays in its file or memory map."""

from dataclasses import replace

import numpy as np
import torch

from fastfeed.backends.operands import BatchFormat, Corpus, Samples
from fastfeed.constants import FILLER
from fastfeed.feed.order import Selection
from fastfeed.feed.pipeline import Filled
from fastfeed.feed.residency import Placement
from fastfeed.feed.tokens.corpus import as_bits, as_signed
from fastfeed.feed.tokens.gather import GATHER, TokenBatches
from fastfeed.source.flat import Tokens, offsets_of
from fastfeed.source.ids import check_ids
from fastfeed.source.stamps import unchanged


class DiskGather(TokenBatches):
    """Reads just a block's pieces, checks their ids, and gathers from them as from a small corpus."""

    def __init__(
        self, source: Tokens, samples: Samples, batch_format: BatchFormat, placement: Placement, vocab_size: int | None
    ) -> None:
        super().__init__(samples, batch_format, placement)
        self._source = source
        self._vocab_size = vocab_size
        self.tensors = samples.tensors

    def fill(self, selection: Selection) -> Filled:
        chosen = selection.on_host()
        is_real = chosen != FILLER
        # A block of nothing but filler still needs a corpus to look at.
        starts, samples = _subset(self._samples, chosen[is_real] if is_real.any() else np.zeros(1, np.int64))
        assert samples.spans is not None
        spans = zip(starts.tolist(), samples.spans.tolist(), strict=True)
        with unchanged(self._source.maps):
            corpus = self._read([slice(start, start + span) for start, span in spans])
        renumbered = np.where(is_real, is_real.cumsum().reshape(chosen.shape) - 1, FILLER)
        buffer = self._placement.run(GATHER, torch.from_numpy(renumbered), corpus, samples, self._format)
        return self._filled(selection, buffer)

    def _read(self, spans: list[slice]) -> Corpus:
        source = self._source
        pieces = [source.ids[span] for span in spans]
        ids = np.concatenate(pieces)
        try:
            check_ids(ids, 0, source, self._vocab_size)
        except ValueError:  # again piece by piece, to name the place
            for span, piece in zip(spans, pieces, strict=True):
                check_ids(piece, span.start, source, self._vocab_size)
        tokens = as_signed(ids, torch.int32)
        if source.loss_mask is None:
            return Corpus(tokens)
        return Corpus(tokens, as_bits(np.concatenate([source.loss_mask[span] for span in spans])))


def _subset(samples: Samples, chosen: np.ndarray) -> tuple[np.ndarray, Samples]:
    """Where the chosen samples' pieces start, and those samples as they are once their pieces lie end to end."""
    subset = replace(samples, count=len(chosen))
    pieces = chosen
    if samples.firsts is not None and samples.columns is not None:
        first_pieces = samples.firsts.numpy()[chosen]
        counts = samples.firsts.numpy()[chosen + 1] - first_pieces
        firsts = offsets_of(counts)
        pieces = np.arange(firsts[-1]) + np.repeat(first_pieces - firsts[:-1], counts)
        columns = samples.columns.numpy()[pieces]
        subset = replace(subset, firsts=torch.from_numpy(firsts), columns=torch.from_numpy(columns))
    if samples.starts is None or samples.spans is None:
        starts = chosen * samples.seq_len
        spans = np.full(len(chosen), samples.span, np.int32)
    else:
        starts = samples.starts.numpy()[pieces]
        spans = samples.spans.numpy()[pieces]
    return starts, replace(subset, starts=torch.from_numpy(offsets_of(spans)[:-1]), spans=torch.from_numpy(spans))
