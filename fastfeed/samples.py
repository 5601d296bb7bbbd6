"""Say which spans of the flat corpus make each sample: a row, a window, a document or a pack.

A *piece* is a run of one document's tokens. Its `span` counts the tokens that may be read: its inputs, plus one
more if the document goes on, since that token is the last input's target. So a span is at most `seq_len + 1`.
"""

from dataclasses import dataclass

import numpy as np
import torch

from fastfeed.source.flat import Tokens, offsets_of

IGNORE_INDEX = -100
STREAM_SEQ_LEN = 1024  # GPT-2's context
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


def cut(source: Tokens, seq_len: int | None, device: torch.device) -> Samples:
    size = len(source.ids)
    if size == 0:
        raise ValueError("tokens holds no token; there is nothing to serve")
    if source.offsets is not None:
        return _documents(source.offsets, seq_len or int(np.diff(source.offsets).max()), device)
    if source.width is None:
        seq_len = seq_len or STREAM_SEQ_LEN
        if size <= seq_len:
            raise ValueError(
                f"the stream has {size} tokens, and one sample of seq_len={seq_len} needs {seq_len + 1}; lower seq_len"
            )
        return Samples((size - 1) // seq_len, seq_len, span=seq_len + 1)
    if seq_len in (None, source.width):
        return Samples(size // source.width, source.width, span=source.width)
    return _documents(np.arange(0, size + 1, source.width), seq_len or source.width, device)


def _documents(offsets: np.ndarray, seq_len: int, device: torch.device) -> Samples:
    starts, spans = split(offsets, seq_len)
    return Samples(len(starts), seq_len, 0, torch.from_numpy(starts).to(device), torch.from_numpy(spans).to(device))


def split(offsets: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut documents into pieces that hold each target once: (starts, spans). An empty document makes no piece."""
    lengths = np.diff(offsets)
    # A last token on its own makes no piece either: it has no target, and the piece before serves it as one.
    pieces = np.where(lengths == 1, 1, (lengths - 2 + seq_len) // seq_len * (lengths > 0))
    document = np.repeat(np.arange(len(lengths)), pieces)
    starts = offsets[document] + (np.arange(len(document)) - offsets_of(pieces)[document]) * seq_len
    return starts, np.minimum(offsets[document + 1] - starts, seq_len + 1).astype(np.int32)
