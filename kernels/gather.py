"""Gather, widen, shift and mask a block of language-model batches in one launch.

fastfeed/feed/tokens/ has the reference and the shapes.
"""

import torch
import triton
import triton.language as tl

from fastfeed import constants
from fastfeed.backends.devices import launch_on
from fastfeed.backends.operands import BatchFormat, Corpus, Samples

FILLER = tl.constexpr(constants.FILLER)
MAX_COLUMNS = 1024  # a program's share of a row: 8 tokens, one 128-bit load, for each of 128 threads
MIN_COLUMNS = 256  # the same for the 32 threads of one warp
ROW_ALIGN = 8  # tokens in such a load


@triton.jit
def _label(
    token: tl.tensor, present: tl.tensor, at: tl.tensor, loss_mask: tl.tensor, ignore_index: tl.tensor
) -> tl.tensor:
    if loss_mask is not None:
        byte = tl.load(loss_mask + (at >> 3), mask=present, other=0).to(tl.int32)
        present = ((byte >> (at & 7).to(tl.int32)) & 1) != 0
    return tl.where(present, token, ignore_index.to(tl.int64))


@triton.jit(do_not_specialize=["pad_id", "ignore_index", "groups", "row_span", "search_bits"])
def gather_tokens(
    out: tl.tensor,
    chosen: tl.tensor,
    tokens: tl.tensor,
    loss_mask: tl.tensor,
    starts: tl.tensor,
    spans: tl.tensor,
    firsts: tl.tensor,
    columns: tl.tensor,
    pad_id: tl.int64,
    ignore_index: tl.int64,
    groups: tl.int32,
    row_span: tl.int32,
    search_bits: tl.int32,
    INPUT_IDS: tl.constexpr,
    SHIFT_LABELS: tl.constexpr,
    LABELS: tl.constexpr,
    POSITION_IDS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program writes up to COLUMNS columns of one row, in each output whose place in `out` is not None.

    It reads each token twice, 2 or 4 bytes at a time, and writes 8 bytes an output. A row is `groups` x GROUP tokens,
    so that a new length does not compile again. Where GROUP is 8, stores are 128 bits wide, and so are the loads of
    rows' and streams' inputs. The targets lie one token further, and come from the cache lines just loaded.
    """
    seq_len = groups.to(tl.int32) * GROUP
    row = tl.program_id(0).to(tl.int64)
    sample = tl.load(chosen + row)
    is_real = sample != FILLER
    sample = tl.where(is_real, sample, 0)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < seq_len

    offset = column
    if starts is None:
        start = sample * seq_len
        span = row_span
        has_input = inside & is_real
    else:
        piece = sample
        if firsts is not None:  # a packed row: each column bisects for the piece that covers it
            piece = tl.load(firsts + sample) + tl.zeros([COLUMNS], tl.int64)
            stop = tl.load(firsts + sample + 1)
            for done in range(search_bits):
                probe = tl.minimum(piece + (1 << (search_bits - 1 - done)), stop - 1)
                piece = tl.where(tl.load(columns + probe) <= column, probe, piece)
            offset = column - tl.where(is_real, tl.load(columns + piece), 0)
        start = tl.load(starts + piece)
        span = tl.where(is_real, tl.load(spans + piece), 0)
        has_input = inside & (offset < span)
    has_target = has_input & (offset + 1 < span)

    at = start + offset
    token = tl.load(tokens + at, mask=has_input, other=0).to(tl.int64)
    target = tl.load(tokens + at + 1, mask=has_target, other=0).to(tl.int64)

    cell = out + row * seq_len + column
    size = tl.num_programs(0).to(tl.int64) * seq_len  # the size of one output
    tl.store(cell + INPUT_IDS * size, tl.where(has_input, token, pad_id.to(tl.int64)), mask=inside)
    tl.store(cell + SHIFT_LABELS * size, _label(target, has_target, at + 1, loss_mask, ignore_index), mask=inside)
    if POSITION_IDS is not None:
        tl.store(
            cell + LABELS * size, _label(token, has_input & (offset > 0), at, loss_mask, ignore_index), mask=inside
        )
        tl.store(cell + POSITION_IDS * size, tl.where(has_input, offset, offset - span).to(tl.int64), mask=inside)
    elif LABELS is not None:
        tl.store(cell + LABELS * size, _label(token, has_input, at, loss_mask, ignore_index), mask=inside)


def gather(chosen: torch.Tensor, corpus: Corpus, samples: Samples, batch_format: BatchFormat) -> torch.Tensor:
    rows = chosen.numel()
    out = chosen.new_empty((batch_format.size * rows, samples.seq_len))
    columns = min(MAX_COLUMNS, max(MIN_COLUMNS, triton.next_power_of_2(samples.seq_len)))
    group = 1 if samples.seq_len % ROW_ALIGN else ROW_ALIGN
    with launch_on(chosen.device):
        gather_tokens[(rows, triton.cdiv(samples.seq_len, columns))](
            out,
            chosen,
            corpus.unsigned,
            corpus.loss_mask,
            *samples.tables,
            batch_format.pad_id,
            batch_format.ignore_index,
            samples.seq_len // group,
            samples.span,
            samples.search_bits,
            **{name.upper(): place for name, place in batch_format.outputs._asdict().items()},
            GROUP=group,
            COLUMNS=columns,
            num_warps=columns // MIN_COLUMNS,
        )
    return out
