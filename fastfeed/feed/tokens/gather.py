"""The token gather: its reference in plain torch, and its first-use trial.

A block has one int64 buffer, with the same bits on every backend. kernels/gather.py is the version for the GPU.
"""

from typing import Any

import numpy as np
import torch

from fastfeed.backends.fast_paths import FeedKernel, Function
from fastfeed.backends.operands import BatchFormat, Corpus, Outputs, Samples
from fastfeed.constants import FILLER
from fastfeed.feed.tokens import with_numba

PAIR = Outputs(input_ids=0, shift_labels=1)
UNPACKED = PAIR._replace(labels=2)
PACKED = UNPACKED._replace(position_ids=3)


def with_torch(chosen: torch.Tensor, corpus: Corpus, samples: Samples, batch_format: BatchFormat) -> torch.Tensor:
    """Gather the `chosen` samples, int64 [steps, rows], into int64 [outputs * steps * rows, seq_len], with no sync."""
    start, span, offset = _pieces(chosen.reshape(-1, 1), samples)
    has_input = offset < span
    has_target = offset + 1 < span
    at = (start + offset) * has_input
    ahead = (start + offset + 1) * has_target
    token = _ids(corpus, at)

    def labels(token: torch.Tensor, at: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
        if corpus.loss_mask is not None:
            present = present & ((corpus.loss_mask[at >> 3].long() >> (at & 7)) & 1).bool()
        return token.masked_fill(~present, batch_format.ignore_index)

    outputs = batch_format.outputs
    out = chosen.new_empty((batch_format.size, chosen.numel(), samples.seq_len))
    out[outputs.input_ids] = token.masked_fill(~has_input, batch_format.pad_id)
    out[outputs.shift_labels] = labels(_ids(corpus, ahead), ahead, has_target)
    if outputs.position_ids is not None:
        out[outputs.labels] = labels(token, at, has_input & (offset > 0))
        out[outputs.position_ids] = torch.where(has_input, offset, offset - span)
    elif outputs.labels is not None:
        out[outputs.labels] = labels(token, at, has_input)
    return out.flatten(0, 1)


def _pieces(sample: torch.Tensor, samples: Samples) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return, for each cell, the start and span of the piece that covers it, and the cell's offset in that piece."""
    is_real = sample != FILLER
    piece = sample.clamp(min=0)
    offset = torch.arange(samples.seq_len, device=sample.device)
    if samples.starts is None or samples.spans is None:
        return piece * samples.seq_len, is_real * samples.span, offset
    if samples.firsts is not None and samples.columns is not None:
        last = samples.firsts[piece + 1] - 1
        piece = samples.firsts[piece]
        for bit in reversed(range(samples.search_bits)):
            probe = torch.minimum(piece + (1 << bit), last)
            piece = torch.where(samples.columns[probe] <= offset, probe, piece)
        offset = offset - samples.columns[piece] * is_real
    return samples.starts[piece], samples.spans[piece] * is_real, offset


def _ids(corpus: Corpus, at: torch.Tensor) -> torch.Tensor:
    return corpus.tokens[at].long() & ((1 << 8 * corpus.tokens.itemsize) - 1)


def _trial(gather: Function, device: torch.device) -> list[torch.Tensor]:
    """Gather from a stream of 2-byte ids, and from packs of 4-byte ids with a loss mask. Both have a filler row."""

    def tensor(values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.from_numpy(np.array(values)).to(dtype).to(device)

    ids = np.arange(1100) * 7919
    chosen = tensor([[1, FILLER, 0]])
    stream = Samples(count=2, seq_len=512, span=513)
    packs = Samples(
        count=2,
        seq_len=8,
        starts=tensor([40, 3, 20, 70]),
        spans=tensor([2, 1, 3, 9], torch.int32),
        firsts=tensor([0, 3, 4]),
        columns=tensor([0, 2, 3, 0], torch.int32),
        search_bits=2,
    )
    masked = Corpus(tensor(ids, torch.int32), tensor(ids, torch.uint8))
    return [
        gather(chosen, Corpus(tensor(ids, torch.int16)), stream, BatchFormat(UNPACKED, pad_id=5)),
        gather(chosen, masked, packs, BatchFormat(PACKED, pad_id=5, ignore_index=-1)),
    ]


GATHER = FeedKernel("token gather", "fastfeed.kernels.gather:gather", with_torch, _trial, with_numba.gather)
