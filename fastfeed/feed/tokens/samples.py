"""Cut the flat corpus into samples: rows, stretches of a stream, documents or packs."""

from typing import NamedTuple

import numpy as np
import torch

from fastfeed.backends.jit import compiled
from fastfeed.backends.operands import Samples
from fastfeed.constants import MAX_SEQ_LEN
from fastfeed.feed.tokens import packing
from fastfeed.progress import progress
from fastfeed.source.refusals import Empty
from fastfeed.source.values.flat import Stretches, Tokens, offsets_of


def row_length(source: Tokens, stated: int | None) -> int:
    if len(source.ids) == 0:
        raise Empty("tokens holds no token; there is nothing to serve")
    seq_len = stated or source.row_length()
    if seq_len > MAX_SEQ_LEN:
        raise ValueError(f"rows would be {seq_len:,} tokens long; pass a seq_len up to {MAX_SEQ_LEN:,}")
    return seq_len


class Layout:
    """How a source is cut. It keeps only the documents' offsets, to pack them again for another seed."""

    def __init__(self, source: Tokens, seq_len: int, pack: bool) -> None:
        self._size = len(source.ids)
        self._pack = pack
        self.seq_len = seq_len
        self._is_stream = source.is_stream
        self._numbering = source.numbering
        if self._is_stream and self._size <= self.seq_len and not source.stretches:
            raise ValueError(
                f"the stream has {self._size} tokens, and one sample of seq_len={self.seq_len} needs one more than "
                "that; lower seq_len"
            )
        evenly_spaced = self._is_stream or (source.width == self.seq_len and not pack)
        self._offsets = None if evenly_spaced else source.boundaries()
        self.leftover = (self._size - 1) % self.seq_len if self._is_stream else 0  # tokens that no sample reaches
        self._stretches = source.stretches
        if source.stretches:
            self.leftover = self._size - _check_stretches(source.stretches, seq_len) * seq_len

    def numbers(self, starts: np.ndarray) -> np.ndarray:
        """The document, row or sample of a stream that each of these pieces is from, as the user counts them."""
        if self._stretches:
            stretch = self._stretches.offsets.searchsorted(starts, "right") - 1
            starts = starts + self._stretches.starts[stretch] - self._stretches.offsets[stretch]
        own = starts // self.seq_len if self._offsets is None else self._offsets.searchsorted(starts, "right") - 1
        return self._numbering.numbers[own] if self._numbering else own

    def cut(self, seed: int) -> Samples:
        """The samples, with their tables on the host."""
        seq_len = self.seq_len
        if self._stretches:
            firsts, counts = _within(self._stretches, seq_len)
            shifts = np.repeat(self._stretches.offsets[:-1] - self._stretches.starts, counts)
            starts = ranges(firsts, counts) * seq_len + shifts
            spans = np.full(len(starts), seq_len + 1, np.int32)
            return Samples(len(starts), seq_len, starts=torch.from_numpy(starts), spans=torch.from_numpy(spans))
        if self._is_stream:
            return Samples((self._size - 1) // seq_len, seq_len, span=seq_len + 1)
        if self._offsets is None:
            return Samples(self._size // seq_len, seq_len, span=seq_len)
        count = _split(self._offsets, seq_len, np.empty(0, np.int64), np.empty(0, np.int32))
        starts = np.empty(count, np.int64)
        spans = np.empty(count, np.int32)
        _split(self._offsets, seq_len, starts, spans)
        if not self._pack:
            return Samples(count, seq_len, starts=torch.from_numpy(starts), spans=torch.from_numpy(spans))
        with progress("planning the packs (the first time, this compiles for several seconds)"):
            return packs(packing.plan(starts, spans, seq_len, seed), seq_len)


def _within(stretches: Stretches, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """The whole stream's samples that lie inside each stretch, targets and all: the first, and their count."""
    firsts = -(-stretches.starts // seq_len)
    ends = (stretches.starts + np.diff(stretches.offsets) - 1) // seq_len
    return firsts, np.maximum(ends - firsts, 0)


def _check_stretches(stretches: Stretches, seq_len: int) -> int:
    count = int(_within(stretches, seq_len)[1].sum())
    if not count:
        raise ValueError(
            f"this side of the split has blocks of up to {np.diff(stretches.offsets).max():,} tokens, and none holds a "
            f"whole sample of seq_len={seq_len}; lower seq_len, or give this side more with held_out"
        )
    return count


def stacked(parts: list[Samples], bases: np.ndarray, pack: bool) -> Samples:
    """The samples of corpora that lie end to end, from `bases` on. Among packs, a stream's sample is a pack of one."""
    seq_len = parts[0].seq_len
    pieces = [pieces_of(part, np.arange(part.count)) for part in parts]
    starts = np.concatenate([each.starts + base for each, base in zip(pieces, bases, strict=False)])
    spans = np.concatenate([each.spans for each in pieces])
    if not pack:
        return Samples(len(starts), seq_len, starts=torch.from_numpy(starts), spans=torch.from_numpy(spans))
    firsts = offsets_of(np.concatenate([each.counts for each in pieces]))
    columns = [np.zeros(part.count, np.int32) if part.columns is None else part.columns.numpy() for part in parts]
    return packs(packing.PackedRows(starts, spans, firsts, np.concatenate(columns)), seq_len)


def packs(plan: packing.PackedRows, seq_len: int) -> Samples:
    most_pieces = int(np.diff(plan.firsts).max())
    return Samples(
        count=len(plan.firsts) - 1,
        seq_len=seq_len,
        starts=torch.from_numpy(plan.starts),
        spans=torch.from_numpy(plan.spans),
        firsts=torch.from_numpy(plan.firsts),
        columns=torch.from_numpy(plan.columns),
        search_bits=(most_pieces - 1).bit_length(),
    )


class Pieces(NamedTuple):
    """Those of some samples, sample after sample."""

    numbers: np.ndarray
    starts: np.ndarray
    spans: np.ndarray
    counts: np.ndarray  # in each sample


def pieces_of(samples: Samples, chosen: np.ndarray) -> Pieces:
    """The tables must be on the host."""
    starts, spans, firsts = samples.arrays
    counts = np.ones_like(chosen) if firsts is None else firsts[chosen + 1] - firsts[chosen]
    numbers = chosen if firsts is None else ranges(firsts[chosen], counts)
    if starts is None or spans is None:
        return Pieces(numbers, chosen * samples.seq_len, np.full(len(chosen), samples.span, np.int32), counts)
    return Pieces(numbers, starts[numbers], spans[numbers], counts)


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`counts[i]` integers from each `starts[i]`, end to end."""
    edges = offsets_of(counts)
    return np.arange(edges[-1]) + np.repeat(starts - edges[:-1], counts)


def inputs_per_row(samples: Samples) -> np.ndarray:
    """The tokens in each sample's row. The tables must be on the host."""
    if samples.spans is None:
        return np.broadcast_to(samples.seq_len, samples.count)
    if samples.firsts is None or samples.columns is None:
        return np.minimum(samples.spans.numpy(), samples.seq_len)
    last = samples.firsts.numpy()[1:] - 1
    return np.minimum(samples.columns.numpy()[last] + samples.spans.numpy()[last], samples.seq_len)


@compiled
def _split(offsets: np.ndarray, seq_len: int, starts: np.ndarray, spans: np.ndarray) -> int:
    """Cut documents into pieces that hold each target once. Returns their number, and fills tables that have room.

    An empty document makes no piece. Nor does a long one's last token alone: the piece before serves it as a target.
    """
    count = 0
    for document in range(len(offsets) - 1):
        start = offsets[document]
        end = offsets[document + 1]
        while start < end - 1 or start == offsets[document] < end:
            if count < len(starts):
                starts[count] = start
                spans[count] = min(end - start, seq_len + 1)
            start += seq_len
            count += 1
    return count
