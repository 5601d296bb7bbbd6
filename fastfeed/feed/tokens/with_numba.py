"""The token gather on a CPU. See gather.py for the reference and the shapes."""

import numpy as np
import torch

from fastfeed.backends.jit import LINE, compiled, prefetch
from fastfeed.backends.operands import BatchFormat, Corpus, Samples
from fastfeed.constants import FILLER

AHEAD = 4  # rows to prefetch: shuffled reads miss the cache, and a miss lasts about this many rows
PREFETCH_BYTES = 1024  # only a row's start is prefetched, since the CPU's own prefetcher then takes over


def gather(chosen: torch.Tensor, corpus: Corpus, samples: Samples, batch_format: BatchFormat) -> torch.Tensor:
    rows = chosen.numpy()
    memory = np.empty(batch_format.size * rows.size * samples.seq_len + LINE // 8, np.int64)
    skip = _fill(
        memory,
        *batch_format.outputs,
        rows,
        *corpus.arrays,
        *samples.arrays,
        samples.seq_len,
        samples.span,
        batch_format.pad_id,
        batch_format.ignore_index,
    )
    return torch.from_numpy(memory[skip : skip - LINE // 8].reshape(-1, samples.seq_len))


@compiled
def _copy(tokens: np.ndarray, start: int, count: int, out: np.ndarray, cell: int, second_cell: int | None) -> None:
    """Unsigned indices save numba its check for negative ones, which lets the loop vectorize."""
    for at in range(count):
        token = tokens[np.uint64(start + at)]
        out[np.uint64(cell + at)] = token
        if second_cell is not None:
            out[np.uint64(second_cell + at)] = token


@compiled
def _ignore_masked(
    loss_mask: np.ndarray | None, start: int, count: int, out: np.ndarray, cell: int, ignore_index: int
) -> None:
    if loss_mask is not None:
        for at in range(count):
            if not loss_mask[(start + at) >> 3] >> ((start + at) & 7) & 1:
                out[cell + at] = ignore_index


@compiled
def _count_up(out: np.ndarray, cell: int, count: int) -> None:
    for at in range(count):
        out[np.uint64(cell + at)] = at


@compiled
def _fill(
    out: np.ndarray,
    input_ids: int,
    shift_labels: int,
    labels: int | None,
    position_ids: int | None,
    samples: np.ndarray,
    tokens: np.ndarray,
    loss_mask: np.ndarray | None,
    starts: np.ndarray | None,
    spans: np.ndarray | None,
    firsts: np.ndarray | None,
    seq_len: int,
    span: int,
    pad_id: int,
    ignore_index: int,
) -> int:
    """Fill `out` from its first whole cache line on. Returns the cells that it skipped to get there.

    numba prunes a branch on None only where that test stands alone, so some `if`s are nested.
    """
    chosen = samples.ravel()
    skip = int(-np.intp(out.ctypes.data) % LINE // 8)
    size = len(chosen) * seq_len  # the cells in one output
    row_starts = chosen * seq_len
    row_spans = np.full(len(chosen), span)
    if firsts is None:  # look them all up first, so that the cache misses overlap
        for row in range(len(chosen)):
            if starts is not None:
                row_starts[row] = starts[chosen[row]]
            if spans is not None:
                row_spans[row] = spans[chosen[row]]
    for row in range(len(chosen)):
        if firsts is None:
            for coming in range(row + AHEAD if row else 0, min(row + AHEAD + 1, len(chosen))):
                address = np.intp(tokens.ctypes.data) + row_starts[coming] * tokens.itemsize
                for line in range(0, min(row_spans[coming] * tokens.itemsize, PREFETCH_BYTES) + LINE, LINE):
                    prefetch(address + line)
        sample = chosen[row]
        first_piece = sample
        end_piece = sample if sample == FILLER else sample + 1
        if firsts is not None:  # noqa: SIM102
            if sample != FILLER:
                first_piece = firsts[sample]
                end_piece = firsts[sample + 1]

        cell = skip + row * seq_len
        end = cell + seq_len
        for piece in range(first_piece, end_piece):
            start = piece * seq_len
            if starts is not None:
                start = starts[piece]
            if spans is not None:
                span = spans[piece]
            count = min(span, seq_len)
            if labels is None:
                _copy(tokens, start, count, out, input_ids * size + cell, None)
            else:
                _copy(tokens, start, count, out, input_ids * size + cell, labels * size + cell)
                _ignore_masked(loss_mask, start, count, out, labels * size + cell, ignore_index)
                if position_ids is not None:
                    out[labels * size + cell] = ignore_index  # the previous document must not predict this token
                    _count_up(out, position_ids * size + cell, count)
            out[shift_labels * size + cell + count - 1] = ignore_index  # overwritten if the document goes on
            _copy(tokens, start + 1, span - 1, out, shift_labels * size + cell, None)
            _ignore_masked(loss_mask, start + 1, span - 1, out, shift_labels * size + cell, ignore_index)
            cell += count

        if cell < end:
            out[input_ids * size + cell : input_ids * size + end] = pad_id
            out[shift_labels * size + cell : shift_labels * size + end] = ignore_index
            if labels is not None:
                out[labels * size + cell : labels * size + end] = ignore_index
            if position_ids is not None:
                _count_up(out, position_ids * size + cell, end - cell)
    return skip
