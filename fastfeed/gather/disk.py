"""Language-model batches from a corpus that stays in its file or memory map."""

import numpy as np

from fastfeed.corpus import check_ids
from fastfeed.gather import Filled, with_numba
from fastfeed.gather.tokens import Planes
from fastfeed.order import FILLER, Block, samples_on_host
from fastfeed.samples import Samples
from fastfeed.source.flat import Tokens, offsets_of


class DiskGather(Planes):
    """Reads just a block's pieces, checks their ids, and has the CPU gather assemble them as a small corpus."""

    def __init__(self, source: Tokens, samples: Samples, pad: int, output: str, vocab_size: int | None) -> None:
        super().__init__(samples, output)
        self._source, self._samples, self._pad, self._vocab_size = source, samples, pad, vocab_size
        self.tensors = samples.tensors

    def fill(self, block: Block) -> Filled:
        source, chosen = self._source, samples_on_host(block)
        real = chosen != FILLER
        starts, spans, firsts = self._samples.pieces_of(chosen[real])
        where = [slice(start, start + span) for start, span in zip(starts.tolist(), spans.tolist(), strict=True)]
        pieces = [source.ids[span] for span in where]
        ids = np.concatenate(pieces or [np.zeros(1, np.uint32)])
        try:
            check_ids(ids, 0, source, self._vocab_size)
        except ValueError:  # again piece by piece, to name the place
            for span, piece in zip(where, pieces, strict=True):
                check_ids(piece, span.start, source, self._vocab_size)
        learnt = None
        if source.learnt is not None and where:
            learnt = np.packbits(np.concatenate([source.learnt[span] for span in where]) != 0, bitorder="little")
        fixed = (ids.astype(np.uint32), learnt, offsets_of(spans), spans, firsts, 0, self._pad)
        rows = np.where(real, real.cumsum() - 1, FILLER)
        return Filled(block, [with_numba.fill(self.planes, self.seq_len, rows, fixed)])
