"""The token gather in plain torch, for any device: MPS, CUDA without Triton, meta. It never reads the device."""

import torch

from fastfeed.corpus import Corpus
from fastfeed.order import FILLER, Block, samples_with_torch
from fastfeed.samples import Samples
from fastfeed.source.flat import IGNORE_INDEX


def fill(out: torch.Tensor, block: Block, corpus: Corpus, samples: Samples, pad: int) -> None:
    """out: int64 [planes, steps * rows, seq_len]."""
    sample = samples_with_torch(block, out.device)[:, None]
    start, span, offset = _pieces(sample, samples)
    has_input, has_target = offset < span, offset + 1 < span
    at, ahead = (start + offset) * has_input, (start + offset + 1) * has_target
    token = _ids(corpus, at)
    out[0] = token.masked_fill(~has_input, pad)
    out[1] = _labels(corpus, _ids(corpus, ahead), ahead, has_target)
    if len(out) == 3:
        out[2] = _labels(corpus, token, at, has_input)
    if len(out) == 4:
        out[2] = _labels(corpus, token, at, has_input & (offset > 0))
        out[3] = torch.where(has_input, offset, offset - span)


def _pieces(sample: torch.Tensor, samples: Samples) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """For each cell, the start and span of the piece that covers it, and the cell's offset in that piece."""
    real = sample != FILLER
    piece = sample.clamp(min=0)
    offset = torch.arange(samples.seq_len, device=sample.device)
    if samples.starts is None or samples.spans is None:
        return piece * samples.seq_len, real * samples.span, offset
    if samples.firsts is not None and samples.columns is not None:
        piece, last = samples.firsts[piece], samples.firsts[piece + 1] - 1
        for bit in reversed(range(samples.search_bits)):
            probe = torch.minimum(piece + (1 << bit), last)
            piece = torch.where(samples.columns[probe] <= offset, probe, piece)
        offset = offset - samples.columns[piece] * real
    return samples.starts[piece], samples.spans[piece] * real, offset


def _ids(corpus: Corpus, at: torch.Tensor) -> torch.Tensor:
    return corpus.tokens[at].long() & ((1 << 8 * corpus.tokens.itemsize) - 1)


def _labels(corpus: Corpus, token: torch.Tensor, at: torch.Tensor, present: torch.Tensor) -> torch.Tensor:
    if corpus.learnt is not None:
        present = present & ((corpus.learnt[at >> 3].long() >> (at & 7)) & 1).bool()
    return token.masked_fill(~present, IGNORE_INDEX)
