"""Cut the flat corpus into samples: rows, stretches of a stream, documents or packs."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from fastfeed.backends.jit import compiled
from fastfeed.backends.operands import Samples
from fastfeed.constants import MAX_SEQ_LEN
from fastfeed.feed.tokens import packing
from fastfeed.progress import progress
from fastfeed.source.options import Empty
from fastfeed.source.slices import offsets_of
from fastfeed.source.tokens import Stretches, Tokens


def row_length(source: Tokens, stated: int | None) -> int:
    if len(source.ids) == 0:
        raise Empty("tokens holds no token; there is nothing to serve")
    seq_len = stated or source.row_length()
    if seq_len > MAX_SEQ_LEN:
        raise ValueError(f"rows would be {seq_len:,} tokens long; pass a seq_len up to {MAX_SEQ_LEN:,}")
    return seq_len


@dataclass(frozen=True)
class Boundaries:
    """Says where one source's rows or documents lie. That is enough to cut it into samples, again for each seed."""

    size: int  # the number of tokens
    seq_len: int
    pack: bool
    is_stream: bool
    offsets: np.ndarray | None  # where the documents begin, or None if the samples are evenly spaced
    numbers: np.ndarray | None  # the user's number for each document or row, if that is not its index
    stretches: Stretches | None

    @staticmethod
    def of(source: Tokens, seq_len: int, pack: bool) -> "Boundaries":
        size = len(source.ids)
        if source.stretches and not _within(source.stretches, seq_len)[1].any():
            raise ValueError(
                f"this side of the split has blocks of up to {np.diff(source.stretches.offsets).max():,} tokens, and "
                f"none holds a whole sample of seq_len={seq_len}; lower seq_len, or give this side more with held_out"
            )
        if source.is_stream and size <= seq_len:
            raise ValueError(
                f"the stream has {size} tokens, and one sample of seq_len={seq_len} needs one more than that; "
                "lower seq_len"
            )
        evenly_spaced = source.is_stream or (source.width == seq_len and not pack)
        offsets = None if evenly_spaced else source.boundaries()
        numbers = source.numbering.numbers if source.numbering else None
        return Boundaries(size, seq_len, pack, source.is_stream, offsets, numbers, source.stretches)

    def joined(self, keeps_tail: bool) -> "Boundaries":
        """Lay the documents end to end, to be cut into full rows. With `keeps_tail`, the rest is a padded row."""
        if (keeps_tail or self.size <= self.seq_len) and not self.stretches:
            return replace(self, pack=False, is_stream=False, offsets=np.array([0, self.size]), numbers=None)
        return replace(self, pack=False, is_stream=True)

    def starts_in_row(self, start: int) -> np.ndarray:
        """Return where the later documents begin in the row from `start`, if documents were joined."""
        if not self.is_stream or self.offsets is None:
            return np.empty(0, np.int64)
        first, stop = self.offsets[:-1].searchsorted([start + 1, start + self.seq_len])
        return np.unique(self.offsets[first:stop])

    @property
    def leftover(self) -> int:
        """The number of tokens that no sample reaches."""
        if self.stretches:
            return self.size - int(_within(self.stretches, self.seq_len)[1].sum()) * self.seq_len
        return (self.size - 1) % self.seq_len if self.is_stream else 0

    def numbers_at(self, starts: np.ndarray) -> np.ndarray:
        """Return the user's number for the document, row or sample that holds each of these tokens."""
        if self.stretches:
            stretch = self.stretches.offsets.searchsorted(starts, "right") - 1
            starts = starts + self.stretches.starts[stretch] - self.stretches.offsets[stretch]
        own = starts // self.seq_len if self.offsets is None else self.offsets.searchsorted(starts, "right") - 1
        return own if self.numbers is None else self.numbers[own]

    def cut(self, seed: int) -> Samples:
        """Return the samples, with their tables on the host. Only packs depend on the seed."""
        seq_len = self.seq_len
        if self.stretches:
            firsts, counts = _within(self.stretches, seq_len)
            shifts = np.repeat(self.stretches.offsets[:-1] - self.stretches.starts, counts)
            starts = ranges(firsts, counts) * seq_len + shifts
            spans = np.full(len(starts), seq_len + 1, np.int32)
            return Samples(len(starts), seq_len, starts=torch.from_numpy(starts), spans=torch.from_numpy(spans))
        if self.is_stream:
            return Samples((self.size - 1) // seq_len, seq_len, span=seq_len + 1)
        if self.offsets is None:
            return Samples(self.size // seq_len, seq_len, span=seq_len)
        count = _split(self.offsets, seq_len, np.empty(0, np.int64), np.empty(0, np.int32))
        starts = np.empty(count, np.int64)
        spans = np.empty(count, np.int32)
        _split(self.offsets, seq_len, starts, spans)
        if not self.pack:
            return Samples(count, seq_len, starts=torch.from_numpy(starts), spans=torch.from_numpy(spans))
        with progress("planning the packs (the first time, this compiles for several seconds)"):
            return _packs(packing.plan(starts, spans, seq_len, seed), seq_len)


def _within(stretches: Stretches, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each stretch, the first of the whole stream's samples that fits inside it, and how many fit."""
    firsts = -(-stretches.starts // seq_len)
    ends = (stretches.starts + np.diff(stretches.offsets) - 1) // seq_len
    return firsts, np.maximum(ends - firsts, 0)


def stacked(parts: list[Samples], bases: np.ndarray, pack: bool) -> Samples:
    """Join the samples of sources that begin at `bases` in one corpus. Among packs, a stream's sample is a pack too."""
    seq_len = parts[0].seq_len
    pieces = [pieces_of(part, np.arange(part.count)) for part in parts]
    starts = np.concatenate([each.starts + base for each, base in zip(pieces, bases, strict=False)])
    spans = np.concatenate([each.spans for each in pieces])
    if not pack:
        return Samples(len(starts), seq_len, starts=torch.from_numpy(starts), spans=torch.from_numpy(spans))
    firsts = offsets_of(np.concatenate([each.counts for each in pieces]))
    columns = [np.zeros(part.count, np.int32) if part.columns is None else part.columns.numpy() for part in parts]
    return _packs(packing.PackedRows(starts, spans, firsts, np.concatenate(columns)), seq_len)


def _packs(plan: packing.PackedRows, seq_len: int) -> Samples:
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
    """The pieces of some samples, listed sample by sample."""

    numbers: np.ndarray  # their indices in the tables
    starts: np.ndarray
    spans: np.ndarray
    counts: np.ndarray  # the number of pieces in each sample


def pieces_of(samples: Samples, chosen: np.ndarray) -> Pieces:
    """Look up the chosen samples' pieces. The tables must be on the host."""
    starts, spans, firsts = samples.arrays
    counts = np.ones_like(chosen) if firsts is None else firsts[chosen + 1] - firsts[chosen]
    numbers = chosen if firsts is None else ranges(firsts[chosen], counts)
    if starts is None or spans is None:
        return Pieces(numbers, chosen * samples.seq_len, np.full(len(chosen), samples.span, np.int32), counts)
    return Pieces(numbers, starts[numbers], spans[numbers], counts)


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return `counts[i]` consecutive integers from each `starts[i]`, end to end."""
    edges = offsets_of(counts)
    return np.arange(edges[-1]) + np.repeat(starts - edges[:-1], counts)


def inputs_per_row(samples: Samples) -> np.ndarray:
    """Count the tokens in each sample's row. The tables must be on the host."""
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
