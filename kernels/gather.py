"""Shuffle, gather, widen, shift and mask a block of language-model batches in one launch."""

import torch
import triton
import triton.language as tl

from fastfeed.backends import launch_on
from fastfeed.corpus import Corpus
from fastfeed.kernels.order import BLOCK_ARGUMENTS, FILLER, block_arguments, sample_in_row
from fastfeed.order import Block
from fastfeed.samples import Samples
from fastfeed.source.flat import IGNORE_INDEX

IGNORE = tl.constexpr(IGNORE_INDEX)
MAX_COLUMNS = 1024  # a program's share of a row: 8 tokens, one 128-bit load, for each of 128 threads


@triton.jit
def _label(token: tl.tensor, present: tl.tensor, at: tl.tensor, learnt: tl.tensor) -> tl.tensor:
    if learnt is not None:
        byte = tl.load(learnt + (at >> 3), mask=present, other=0).to(tl.int32)
        present = ((byte >> (at & 7).to(tl.int32)) & 1) != 0
    return tl.where(present, token, IGNORE)


@triton.jit(do_not_specialize=[*BLOCK_ARGUMENTS, "pad"])
def gather_tokens(
    out: tl.tensor,
    tokens: tl.tensor,
    learnt: tl.tensor,
    starts: tl.tensor,
    spans: tl.tensor,
    firsts: tl.tensor,
    columns: tl.tensor,
    pad: tl.int64,
    bits: tl.int64,
    key: tl.int64,
    samples: tl.int64,
    first: tl.int64,
    rows: tl.int64,
    stride: tl.int64,
    end: tl.int64,
    SEQ_LEN: tl.constexpr,
    SPAN: tl.constexpr,
    SEARCH_BITS: tl.constexpr,
    PLANES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program writes up to COLUMNS columns of one row, in every plane of `out`.

    It reads each token twice, 2 or 4 bytes at a time, and writes 8 bytes a plane. Stores are 128 bits wide when
    SEQ_LEN is even. Loads are too, where a row starts on a 16-byte boundary: the inputs of rows and streams with
    SEQ_LEN a multiple of 8. The targets lie one token further, and come from the cache lines just loaded.
    """
    row = tl.program_id(0)
    sample = sample_in_row(row, bits, key, samples, first, rows, stride, end)
    real = sample != FILLER
    sample = tl.where(real, sample, 0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < SEQ_LEN

    offset = column
    if starts is None:
        start = sample * SEQ_LEN
        span = SPAN
        has_input = inside & real
    else:
        piece = sample
        if firsts is not None:  # a packed row: each column bisects for the piece that covers it
            piece = tl.load(firsts + sample) + tl.zeros([COLUMNS], tl.int64)
            stop = tl.load(firsts + sample + 1)
            for bit in tl.static_range(SEARCH_BITS - 1, -1, -1):
                probe = tl.minimum(piece + (1 << bit), stop - 1)
                piece = tl.where(tl.load(columns + probe) <= column, probe, piece)
            offset = column - tl.where(real, tl.load(columns + piece), 0)
        start = tl.load(starts + piece)
        span = tl.where(real, tl.load(spans + piece), 0)
        has_input = inside & (offset < span)
    has_target = has_input & (offset + 1 < span)

    at = start + offset
    token = tl.load(tokens + at, mask=has_input, other=0).to(tl.int64)
    target = tl.load(tokens + at + 1, mask=has_target, other=0).to(tl.int64)

    cell = out + row.to(tl.int64) * SEQ_LEN + column
    plane = tl.num_programs(0).to(tl.int64) * SEQ_LEN
    tl.store(cell, tl.where(has_input, token, pad.to(tl.int64)), mask=inside)
    tl.store(cell + plane, _label(target, has_target, at + 1, learnt), mask=inside)
    if PLANES == 3:
        tl.store(cell + 2 * plane, _label(token, has_input, at, learnt), mask=inside)
    if PLANES == 4:
        tl.store(cell + 2 * plane, _label(token, has_input & (offset > 0), at, learnt), mask=inside)
        tl.store(cell + 3 * plane, tl.where(has_input, offset, offset - span).to(tl.int64), mask=inside)


def fill(out: torch.Tensor, block: Block, corpus: Corpus, samples: Samples, pad: int) -> None:
    """out: int64 [planes, steps * rows, seq_len]."""
    planes, rows, seq_len = out.shape
    columns = min(MAX_COLUMNS, triton.next_power_of_2(seq_len))
    with launch_on(out.device):
        gather_tokens[(rows, triton.cdiv(seq_len, columns))](
            out,
            corpus.unsigned,
            corpus.learnt,
            *samples.tables,
            pad,
            *block_arguments(block),
            SEQ_LEN=seq_len,
            SPAN=samples.span,
            SEARCH_BITS=samples.search_bits,
            PLANES=planes,
            COLUMNS=columns,
            num_warps=max(1, columns // 256),
        )
