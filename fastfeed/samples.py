"""Say which spans of the flat corpus make each sample: a row, a window, a document or a pack.

A *piece* is a run of one document's tokens. Its `span` counts the tokens that may be read: its inputs, plus one
more if the document goes on, since that token is the last input's target. So a span is at most `seq_len + 1`.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from fastfeed import packing
from fastfeed.backends import compiled
from fastfeed.source.flat import Tokens, offsets_of

MAX_SEQ_LEN = 1 << 24  # columns are int32, and a launch grid holds 65,535 runs of 1024


@dataclass(frozen=True)
class Samples:
    """Without tables, sample i is the piece at `i * seq_len`. With `starts`, it is piece i; with `firsts`, a pack."""

    count: int
    seq_len: int
    span: int = 0  # of every piece, where there are no tables
    starts: torch.Tensor | None = None  # int64 [pieces]
    spans: torch.Tensor | None = None  # int32 [pieces]
    firsts: torch.Tensor | None = None  # int64 [count + 1]: each pack's first piece
    columns: torch.Tensor | None = None  # int32 [pieces]: where each piece starts in its pack
    search_bits: int = 0  # bisection steps that reach any piece of a pack

    @property
    def tables(self) -> tuple[torch.Tensor | None, ...]:
        return self.starts, self.spans, self.firsts, self.columns

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [table for table in self.tables if table is not None]

    def to(self, device: torch.device) -> "Samples":
        starts, spans, firsts, columns = (None if table is None else table.to(device) for table in self.tables)
        return replace(self, starts=starts, spans=spans, firsts=firsts, columns=columns)

    def pieces_of(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The `starts`, `spans` and `firsts` of just these samples. The tables must be on the host."""
        firsts = np.arange(len(chosen) + 1)
        if self.starts is None or self.spans is None:
            return chosen * self.seq_len, np.full(len(chosen), self.span, np.int32), firsts
        if self.firsts is not None:
            low, high = self.firsts.numpy()[chosen], self.firsts.numpy()[chosen + 1]
            firsts = offsets_of(high - low)
            chosen = np.arange(firsts[-1]) + np.repeat(low - firsts[:-1], high - low)
        return self.starts.numpy()[chosen], self.spans.numpy()[chosen], firsts

    def tokens_a_row(self) -> np.ndarray:
        """The inputs in each sample. The tables must be on the host."""
        if self.spans is None:
            return np.broadcast_to(self.seq_len, self.count)
        if self.firsts is None or self.columns is None:
            return np.minimum(self.spans.numpy(), self.seq_len)
        last = self.firsts.numpy()[1:] - 1
        return np.minimum(self.columns.numpy()[last] + self.spans.numpy()[last], self.seq_len)


class Layout:
    """How a source is cut. It keeps only the documents' offsets, to pack them again for another seed."""

    def __init__(self, source: Tokens, seq_len: int | None, pack: bool) -> None:
        self._size, self._pack = len(source.ids), pack
        if self._size == 0:
            raise ValueError("tokens holds no token; there is nothing to serve")
        self.seq_len = seq_len or source.row_length()
        if self.seq_len > MAX_SEQ_LEN:
            raise ValueError(f"rows would be {self.seq_len:,} tokens long; pass a seq_len up to {MAX_SEQ_LEN:,}")
        self._stream = source.width is None and source.offsets is None
        if self._stream and pack:
            raise ValueError("pack=True needs documents, and this is one stream; pass the eos_id that ends each one")
        if self._stream and self._size <= self.seq_len:
            raise ValueError(
                f"the stream has {self._size} tokens, and one sample of seq_len={self.seq_len} needs one more than "
                "that; lower seq_len"
            )
        even = self._stream or (source.width == self.seq_len and not pack)
        self._offsets = None if even else source.boundaries()
        self.leftover = (self._size - 1) % self.seq_len if self._stream else 0  # tokens that no sample reaches

    def cut(self, seed: int) -> Samples:
        """The samples, with their tables on the host."""
        if self._offsets is None:
            return Samples((self._size - self._stream) // self.seq_len, self.seq_len, self.seq_len + self._stream)
        count = _split(self._offsets, self.seq_len, np.empty(0, np.int64), np.empty(0, np.int32))
        starts, spans = np.empty(count, np.int64), np.empty(count, np.int32)
        _split(self._offsets, self.seq_len, starts, spans)
        if not self._pack:
            return Samples(count, self.seq_len, 0, torch.from_numpy(starts), torch.from_numpy(spans))
        tables = packing.plan(starts, spans, self.seq_len, seed)
        search_bits = int(np.diff(tables[2]).max() - 1).bit_length()
        starts_, spans_, firsts, columns = map(torch.from_numpy, tables)
        return Samples(len(firsts) - 1, self.seq_len, 0, starts_, spans_, firsts, columns, search_bits)


@compiled
def _split(offsets: np.ndarray, seq_len: int, starts: np.ndarray, spans: np.ndarray) -> int:
    """Cut documents into pieces that hold each target once. Returns their number, and fills tables that have room.

    An empty document makes no piece. Nor does a long one's last token alone: the piece before serves it as a target.
    """
    count = 0
    for document in range(len(offsets) - 1):
        start, end = offsets[document], offsets[document + 1]
        while start < end - 1 or start == offsets[document] < end:
            if count < len(starts):
                starts[count], spans[count] = start, min(end - start, seq_len + 1)
            start, count = start + seq_len, count + 1
    return count
