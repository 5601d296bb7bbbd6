"""How one call of the fused loss spends memory: its chunks, and whether it copies the head.

With many rows the logits are the cost, so they go in chunks, and dW is summed in fp32. With few rows and a wide head
the head is the cost: it is read where it lies, and dW is written once, in backward.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fastfeed.backends.operands import LossOptions, Weights
from fastfeed.loss import folded

VOCAB_ALIGN = 64  # keeps cuBLAS on its aligned kernels
ROW_ALIGN = 64  # the same, for the rows of a chunk
BOUND_ALIGN = 16  # and for the rows that are left without the ignored ones
WORTH_SKIPPING = 16  # ignored rows are skipped if at least one row in this many goes
LOGITS_BYTES = 288 << 20  # 8192 rows of GPT-2 in three chunks: more chunks move dW more often, fewer take more memory
MIN_ROWS = 2048  # with fewer, moving dW takes a large share of the time
MAX_ROWS = 4096
# Without the row kernel's passes, chunking is most of what a narrow trained head costs beyond its three products.
FOLDED_ROWS = 8192
NARROW_HEAD = 2048  # values
CPU_ROWS = 1024
CARD_SHARE = 32  # on a small card, a chunk takes no more than this fraction of its memory
DEPTH_ALIGN = 16  # the softmax product needs this of the hidden states' width
SMALL_HEAD = 4 << 20  # bytes; a copy of so few costs less than the launches that would avoid it


class Wanted(NamedTuple):
    """Which gradients to compute."""

    hidden: bool
    weight: bool
    bias: bool


@dataclass(frozen=True)
class Sweep:
    hidden: torch.Tensor  # [N, D]
    weight: torch.Tensor  # [V, D]
    bias: torch.Tensor | None
    targets: torch.Tensor  # [N]
    weights: Weights
    wanted: Wanted
    dtype: torch.dtype  # of the products' operands
    budget: int | None
    bound: int | None  # on the targets that are not ignored
    options: LossOptions


class Plan(NamedTuple):
    rows: int  # that are multiplied
    chunk: int  # rows of logits at a time
    width: int  # of the logits, with their padding
    copies_head: bool
    defers: bool  # whether the one chunk's gradient is kept, for backward to make dW from
    folds: bool  # whether the softmax is folded into the head's product


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def rows_for(count: int, bound: int | None, device: torch.device) -> int:
    if bound is None:
        return count
    if device.type == "cpu":
        return min(bound, count)
    rows = round_up(max(bound, 1), BOUND_ALIGN)
    return rows if rows <= count - count // WORTH_SKIPPING else count


def plan_for(sweep: Sweep, may_fold: bool | None = None) -> Plan:
    """It depends on shapes alone, so that a trace can know it. `may_fold` answers for a GPU that is not there."""
    vocab, depth = sweep.weight.shape
    device = sweep.hidden.device
    rows = rows_for(sweep.hidden.shape[0], sweep.bound, device)
    padded = round_up(vocab, VOCAB_ALIGN)
    needs_cast = sweep.weight.dtype != sweep.dtype
    # A head that needs no cast leaves room for chunks as large as itself, which move dW less often.
    fewest = max(MIN_ROWS, depth) if sweep.wanted.weight and not needs_cast else MIN_ROWS
    folds = _can_fold(sweep) and (folded.suits(device) if may_fold is None else may_fold)
    if folds and sweep.wanted.weight and depth <= NARROW_HEAD:
        fewest = FOLDED_ROWS
    most = _most_rows(padded * sweep.dtype.itemsize, fewest, device, sweep.budget)

    # Up to `depth` more rows of logits take less than the sum of dW that they make needless.
    spare = depth if sweep.wanted.weight and sweep.budget is None else 0
    chunk = rows if rows <= most + spare else _even_chunk(rows, most)
    is_small = vocab * depth * sweep.dtype.itemsize <= SMALL_HEAD
    centres_cheaply = sweep.dtype.itemsize == 2 and 2 * depth <= chunk  # see head.py
    copies_head = bool(needs_cast or (not folds and (is_small or centres_cheaply)))
    width = padded if copies_head or device.type != "cpu" else vocab
    # fp16 has too little range to fold the scale into a product.
    defers = bool(sweep.wanted.weight and chunk == rows and sweep.dtype != torch.float16)
    return Plan(rows, chunk, width, copies_head, defers, folds)


def _can_fold(sweep: Sweep) -> bool:
    """Only bf16 has the range for it, and any other option needs the logits themselves."""
    options = sweep.options
    plain = LossOptions(options.ignore_index, reduction=options.reduction, backend=options.backend)
    if options != plain or any(
        each is not None for each in (sweep.bias, sweep.weights.classes, sweep.weights.entropies)
    ):
        return False
    return sweep.dtype == torch.bfloat16 and sweep.weight.shape[1] % DEPTH_ALIGN == 0


def _most_rows(row_bytes: int, fewest: int, device: torch.device, budget: int | None) -> int:
    if budget is not None:
        if budget < row_bytes:
            raise ValueError(f"memory_budget={budget} bytes holds no row of logits; pass {row_bytes} or more")
        return budget // row_bytes
    if device.type == "cpu":
        return CPU_ROWS
    most = max(min(LOGITS_BYTES // row_bytes, MAX_ROWS), fewest)
    if device.type != "cuda":
        return most
    return min(most, max(torch.cuda.get_device_properties(device).total_memory // CARD_SHARE // row_bytes, 1))


def _even_chunk(rows: int, most: int) -> int:
    """As even as alignment allows, so that no product is left with a sliver."""
    align = ROW_ALIGN if most >= ROW_ALIGN else 1
    chunks = -(-rows // (most // align * align))
    return min(rows, round_up(-(-rows // chunks), align))
