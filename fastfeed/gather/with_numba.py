"""The token gather on a CPU."""

from typing import Any

import numpy as np
import torch

from fastfeed.backends import compiled
from fastfeed.corpus import Corpus
from fastfeed.order import Block, samples_on_host
from fastfeed.samples import IGNORE_INDEX, Samples


def arrays(corpus: Corpus, samples: Samples, pad: int) -> tuple[Any, ...]:
    """`_assemble`'s fixed arguments, converted once."""
    tensors = (corpus.unsigned, corpus.learnt, samples.starts, samples.spans, samples.firsts)
    return (*(None if tensor is None else tensor.numpy() for tensor in tensors), samples.span, pad)


def fill(shape: tuple[int, int, int], block: Block, fixed: tuple[Any, ...]) -> torch.Tensor:
    """A new block, with its planes one below the other: [planes * rows, seq_len]."""
    out = np.empty((shape[0] * shape[1], shape[2]), np.int64)
    _assemble(out, samples_on_host(block), *fixed)
    return torch.from_numpy(out)


@compiled
def _copy(out: np.ndarray, tokens: np.ndarray, learnt: np.ndarray | None, start: int) -> None:
    """Loops from zero over slices are the form that numba vectorizes."""
    source = tokens[start : start + len(out)]
    for at in range(len(out)):
        out[at] = source[at]
    if learnt is not None:
        for at in range(len(out)):
            if not learnt[(start + at) >> 3] >> ((start + at) & 7) & 1:
                out[at] = IGNORE_INDEX


@compiled
def _count_up(out: np.ndarray) -> None:
    for at in range(len(out)):
        out[at] = at


@compiled
def _assemble(
    out: np.ndarray,
    samples: np.ndarray,
    tokens: np.ndarray,
    learnt: np.ndarray | None,
    starts: np.ndarray | None,
    spans: np.ndarray | None,
    firsts: np.ndarray | None,
    span: int,
    pad: int,
) -> None:
    rows, seq_len = len(samples), out.shape[1]
    planes = len(out) // rows
    for row in range(rows):
        first = samples[row]
        stop = first + (first >= 0)  # filler has no piece
        if firsts is not None:  # noqa: SIM102 (numba prunes a branch on None only when it stands alone)
            if first >= 0:
                first, stop = firsts[first], firsts[first + 1]
        column = 0
        for piece in range(first, stop):
            start = piece * seq_len
            if starts is not None:
                start = starts[piece]
            if spans is not None:
                span = spans[piece]
            end = column + min(span, seq_len)
            _copy(out[row, column:end], tokens, None, start)
            _copy(out[rows + row, column : column + span - 1], tokens, learnt, start + 1)
            if span <= seq_len:
                out[rows + row, end - 1] = IGNORE_INDEX
            if planes > 2:
                _copy(out[2 * rows + row, column:end], tokens, learnt, start)
            if planes > 3:
                out[2 * rows + row, column] = IGNORE_INDEX
                _count_up(out[3 * rows + row, column:end])
            column = end
        if column < seq_len:
            out[row, column:] = pad
            out[rows + row, column:] = IGNORE_INDEX
            if planes > 2:
                out[2 * rows + row, column:] = IGNORE_INDEX
            if planes > 3:
                _count_up(out[3 * rows + row, column:])
