"""Plan how one call of the fused loss spends memory: its chunks, and whether it copies the head.

With many rows the logits are the cost, so they go in chunks, and dW is summed in fp32. With few rows and a wide head
the head is the cost: it is read where it lies, and dW is written once, in backward.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fastfeed.backends.operands import LossOptions, Weights
from fastfeed.loss import folded

VOCAB_ALIGN = 64  # keeps cuBLAS on its aligned kernels
ROW_ALIGN = 64  # does the same for the rows of a chunk
BOUND_ALIGN = 16  # does the same for the rows that remain once the ignored ones are left out
WORTH_SKIPPING = 16  # ignored rows are skipped if at least one row in this many goes
LOGITS_BYTES = 288 << 20  # 8192 rows of GPT-2 in three chunks: more chunks move dW more often, fewer take more memory
MIN_ROWS = 2048  # with fewer, moving dW takes a large share of the time
MAX_ROWS = 4096
# With the softmax folded in, chunking is most of what a narrow trained head costs beyond its three matmuls.
FOLDED_ROWS = 8192
NARROW_HEAD = 2048  # the widest hidden state that gets FOLDED_ROWS
CPU_ROWS = 1024
GPU_SHARE = 32  # a chunk takes at most one part in this many of a GPU's memory
DEPTH_ALIGN = 16  # the softmax matmul needs the hidden states' width to be a multiple of this
SMALL_HEAD = 4 << 20  # bytes; a copy of so few costs less than the launches that would avoid it


class Wanted(NamedTuple):
    """Which gradients to compute."""

    hidden: bool
    weight: bool
    bias: bool


@dataclass(frozen=True)
class LossInputs:
    """The arguments of one call of the fused loss."""

    hidden: torch.Tensor  # [N, D]
    weight: torch.Tensor  # [V, D]
    bias: torch.Tensor | None
    targets: torch.Tensor  # [N]
    weights: Weights
    wanted: Wanted
    dtype: torch.dtype  # of the matmuls' operands
    budget: int | None  # `memory_budget`
    bound: int | None  # the most targets that are not ignored
    options: LossOptions


class Plan(NamedTuple):
    rows: int  # how many are multiplied
    chunk: int  # rows of logits at a time
    width: int  # columns of the logits, with their padding
    copies_head: bool
    defers: bool  # whether the one chunk's gradient is kept, for backward to make dW from
    folds: bool  # whether the softmax is folded into the head's matmul


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def rows_for(count: int, bound: int | None, device: torch.device) -> int:
    """Returns how many of `count` rows to multiply, if at most `bound` are not ignored."""
    if bound is None:
        return count
    if device.type == "cpu":
        return min(bound, count)
    rows = round_up(max(bound, 1), BOUND_ALIGN)
    return rows if rows <= count - count // WORTH_SKIPPING else count


def plan_for(inputs: LossInputs) -> Plan:
    """The plan depends on shapes alone, so that a trace can know it."""
    vocab, depth = inputs.weight.shape
    device = inputs.hidden.device
    rows = rows_for(inputs.hidden.shape[0], inputs.bound, device)
    padded = round_up(vocab, VOCAB_ALIGN)
    needs_cast = inputs.weight.dtype != inputs.dtype
    # A head that needs no cast leaves room for chunks as large as itself, which move dW less often.
    fewest = max(MIN_ROWS, depth) if inputs.wanted.weight and not needs_cast else MIN_ROWS
    folds = _can_fold(inputs) and folded.suits(device)
    if folds and inputs.wanted.weight and depth <= NARROW_HEAD:
        fewest = FOLDED_ROWS
    most = _most_rows(padded * inputs.dtype.itemsize, fewest, device, inputs.budget)

    # A single chunk needs no fp32 sum of dW, which saves more memory than up to `depth` extra rows of logits take.
    spare = depth if inputs.wanted.weight and inputs.budget is None else 0
    chunk = rows if rows <= most + spare else _even_chunk(rows, most)
    is_small = vocab * depth * inputs.dtype.itemsize <= SMALL_HEAD
    centres_cheaply = inputs.dtype.itemsize == 2 and 2 * depth <= chunk  # see chunks.Head
    copies_head = bool(needs_cast or (not folds and (is_small or centres_cheaply)))
    width = padded if copies_head or device.type != "cpu" else vocab
    # fp16 has too little range to fold the scale into a matmul.
    defers = bool(inputs.wanted.weight and chunk == rows and inputs.dtype != torch.float16)
    return Plan(rows, chunk, width, copies_head, defers, folds)


def _can_fold(inputs: LossInputs) -> bool:
    """Only bf16 has the range for it, and any other option needs the logits themselves."""
    options = inputs.options
    plain = LossOptions(options.ignore_index, reduction=options.reduction, backend=options.backend)
    if options != plain or any(
        each is not None for each in (inputs.bias, inputs.weights.classes, inputs.weights.entropies)
    ):
        return False
    return inputs.dtype == torch.bfloat16 and inputs.weight.shape[1] % DEPTH_ALIGN == 0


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
    return min(most, max(torch.cuda.get_device_properties(device).total_memory // GPU_SHARE // row_bytes, 1))


def _even_chunk(rows: int, most: int) -> int:
    """Returns a size that splits the rows as evenly as alignment allows, so that no matmul gets a sliver."""
    align = ROW_ALIGN if most >= ROW_ALIGN else 1
    chunks = -(-rows // (most // align * align))
    return min(rows, round_up(-(-rows // chunks), align))
