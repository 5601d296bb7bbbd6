"""Chunked matrix products around the in-place row step: the work of `linear_cross_entropy`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from fastfeed.backends import Backend
from fastfeed.backends.operands import LossOptions, Rows
from fastfeed.loss import rows
from fastfeed.loss.products import product
from fastfeed.loss.targets import row_buffers

VOCAB_ALIGN = 64  # keeps cuBLAS on its aligned kernels
ROW_ALIGN = 64  # the same, for the rows of a chunk
LOGITS_BYTES = 288 << 20  # 8192 rows of GPT-2 in three chunks: more chunks move dW more often, fewer take more memory
MIN_ROWS = 2048  # with fewer, moving dW takes a large share of the time
MAX_ROWS = 4096
CPU_ROWS = 1024
CARD_SHARE = 32  # on a small card, a chunk takes no more than this fraction of its memory
FP16_GAIN = 1024.0  # a probability of 1 / 50257 is subnormal in fp16; scaled, it keeps all its bits
LARGE_LOGIT = 1000  # z-loss multiplies a row's gradient by up to 1 + 2 * z_loss * this


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def chunk_rows(count: int, row_bytes: int, device: torch.device, budget: int | None) -> int:
    """Rows a chunk: as even as alignment allows, so that no product is left with a sliver."""
    if budget is not None:
        most = budget // row_bytes
        if most == 0:
            raise ValueError(f"memory_budget={budget} bytes holds no row of logits; pass {row_bytes} or more")
    else:
        most = CPU_ROWS if device.type == "cpu" else min(max(LOGITS_BYTES // row_bytes, MIN_ROWS), MAX_ROWS)
        if device.type == "cuda":
            most = min(most, max(torch.cuda.get_device_properties(device).total_memory // CARD_SHARE // row_bytes, 1))
    align = ROW_ALIGN if most >= ROW_ALIGN else 1
    chunks = -(-count // (most // align * align))
    return min(count, _round_up(-(-count // chunks), align))


def gain(dtype: torch.dtype, options: LossOptions) -> float:
    if dtype != torch.float16:
        return 1.0
    return FP16_GAIN / (1 + 2 * options.z_loss * LARGE_LOGIT) / (abs(options.logit_scale) or 1)


class Wanted(NamedTuple):
    """Which gradients to compute."""

    hidden: bool
    weight: bool
    bias: bool


class Gradients(NamedTuple):
    """Those of `weight` and `bias` are padded. One that is not wanted is empty."""

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor


@dataclass(frozen=True)
class Sweep:
    hidden: torch.Tensor  # [N, D]
    weight: torch.Tensor  # [V, D]
    bias: torch.Tensor | None
    targets: torch.Tensor  # [N]
    row_weights: torch.Tensor | None
    wanted: Wanted
    dtype: torch.dtype  # of the products' operands
    budget: int | None
    options: LossOptions


class Results(NamedTuple):
    losses: torch.Tensor  # [N]
    hits: torch.Tensor | None
    gradients: Gradients


def gradient_buffers(sweep: Sweep) -> Gradients:
    def buffer(is_wanted: bool, *shape: int) -> torch.Tensor:
        return sweep.hidden.new_empty(shape if is_wanted else (0,), dtype=rows.wide_dtype(sweep.dtype))

    vocab, depth = sweep.weight.shape
    padded = _round_up(vocab, VOCAB_ALIGN)
    return Gradients(
        hidden=buffer(sweep.wanted.hidden, *sweep.hidden.shape),
        weight=buffer(sweep.wanted.weight, padded, depth),
        bias=buffer(sweep.wanted.bias, padded),
    )


def run(sweep: Sweep, backend: Backend) -> Results:
    """A CPU can see which rows are ignored without waiting, so there they cost nothing."""
    if backend is Backend.TRITON or sweep.hidden.device.type != "cpu":
        return _run(sweep, backend)
    counted = (sweep.targets != sweep.options.ignore_index).nonzero()[:, 0]
    if len(counted) == len(sweep.targets):
        return _run(sweep, backend)

    def spread(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros((len(sweep.targets), *values.shape[1:])).index_copy_(0, counted, values)

    weights = None if sweep.row_weights is None else sweep.row_weights[counted]
    fewer = replace(sweep, hidden=sweep.hidden[counted], targets=sweep.targets[counted], row_weights=weights)
    losses, hits, gradients = _run(fewer, backend)
    if sweep.wanted.hidden:
        gradients = gradients._replace(hidden=spread(gradients.hidden))
    return Results(spread(losses), None if hits is None else spread(hits), gradients)


def _head(sweep: Sweep) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A padded copy of the weight less its mean row, and the bias less its largest value.

    That moves all of a row's logits alike, which softmax cannot see, though z-loss and softcap can. GPT-2's logits sit
    near -100, where bf16 steps by 0.5; centred, they keep several more bits.
    """
    weight = sweep.weight
    wide = rows.wide_dtype(sweep.dtype)
    head = weight.new_empty((_round_up(len(weight), VOCAB_ALIGN), weight.shape[1]), dtype=sweep.dtype)
    head[len(weight) :].zero_()
    bias = None if sweep.bias is None else sweep.bias.to(wide).contiguous()
    if sweep.options.z_loss or sweep.options.softcap:
        head[: len(weight)].copy_(weight)
        return head, bias
    torch.sub(weight, weight.mean(0, dtype=wide), out=head[: len(weight)])
    return head, None if bias is None else bias - bias.max()


def _run(sweep: Sweep, backend: Backend) -> Results:
    """Every product names its output, which also keeps autocast away from it."""
    losses, hits = row_buffers(sweep.hidden, sweep.dtype, sweep.options)
    gradients = gradient_buffers(sweep)
    gradients.bias.zero_()
    if len(losses) == 0:
        gradients.weight.zero_()
        return Results(losses, hits, gradients)
    head, bias = _head(sweep)
    hidden = sweep.hidden.to(sweep.dtype).contiguous()
    targets = sweep.targets.contiguous()
    size = chunk_rows(len(hidden), len(head) * head.itemsize, hidden.device, sweep.budget)
    scratch = head.new_empty((size, len(head)))
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits = scratch[: len(hidden[chunk])]
        product(logits, hidden[chunk], head.T, backend)
        step = Rows(
            logits,
            len(sweep.weight),
            targets[chunk],
            losses[chunk],
            sweep.options,
            gradient=logits if any(sweep.wanted) else None,  # the padding's logits are 0, and so is its gradient
            bias=bias,
            weights=None if sweep.row_weights is None else sweep.row_weights[chunk],
            gain=gain(sweep.dtype, sweep.options),
            hits=None if hits is None else hits[chunk],
        )
        rows.run(step, backend)
        if sweep.wanted.hidden:
            product(gradients.hidden[chunk], logits, head, backend)
        if sweep.wanted.weight:
            product(gradients.weight, logits.T, hidden[chunk], backend, add=start > 0)
        if sweep.wanted.bias:
            gradients.bias.add_(logits.sum(0, dtype=gradients.bias.dtype))
    return Results(losses, hits, gradients)
