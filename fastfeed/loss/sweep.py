"""Chunked matrix products around the in-place row step: the work of `linear_cross_entropy`."""

from dataclasses import dataclass, replace

import torch

from fastfeed.loss import rows
from fastfeed.loss.products import product
from fastfeed.loss.targets import row_buffers

VOCAB_ALIGN = 64  # keeps cuBLAS on its aligned kernels
ROW_ALIGN = 64  # the same, for the rows of a chunk
LOGITS_BYTES = 288 << 20  # 8192 rows of GPT-2 in three chunks: more chunks move dW more often, fewer take more memory
MIN_ROWS, MAX_ROWS = 2048, 4096  # with fewer rows, moving dW takes a large share of the time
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


def gain(dtype: torch.dtype, settings: rows.Settings) -> float:
    return FP16_GAIN / (1 + 2 * settings.z_loss * LARGE_LOGIT) if dtype == torch.float16 else 1.0


def gradient_buffers(
    hidden: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype, wanted: list[bool]
) -> list[torch.Tensor]:
    """For hidden, weight and bias. The last two are padded, and one that is not wanted is empty."""
    width = _round_up(weight.shape[0], VOCAB_ALIGN)
    shapes = (hidden.shape, (width, weight.shape[1]), (width,))
    wide = rows.wide_dtype(dtype)
    return [hidden.new_empty(shape if want else (0,), dtype=wide) for shape, want in zip(shapes, wanted, strict=True)]


@dataclass(frozen=True)
class Sweep:
    hidden: torch.Tensor  # [N, D]
    weight: torch.Tensor  # [V, D]
    bias: torch.Tensor | None
    targets: torch.Tensor  # [N]
    row_weights: torch.Tensor | None
    wanted: list[bool]
    dtype: torch.dtype  # of the products' operands
    budget: int | None
    settings: rows.Settings


Results = tuple[torch.Tensor, torch.Tensor | None, list[torch.Tensor]]  # each row's loss, its hit, and the gradients


def run(sweep: Sweep, backend: str) -> Results:
    """A CPU can see which rows are ignored without waiting, so there they cost nothing."""
    if backend != "torch" or sweep.hidden.device.type != "cpu":
        return _run(sweep, backend)
    counted = (sweep.targets != sweep.settings.ignore_index).nonzero()[:, 0]
    if len(counted) == len(sweep.targets):
        return _run(sweep, backend)

    def spread(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros((len(sweep.targets), *values.shape[1:])).index_copy_(0, counted, values)

    weights = None if sweep.row_weights is None else sweep.row_weights[counted]
    fewer = replace(sweep, hidden=sweep.hidden[counted], targets=sweep.targets[counted], row_weights=weights)
    losses, hits, (d_hidden, *others) = _run(fewer, backend)
    return (
        spread(losses),
        hits if hits is None else spread(hits),
        [spread(d_hidden) if sweep.wanted[0] else d_hidden, *others],
    )


def _head(sweep: Sweep) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A padded copy of the weight less its mean row, and the bias less its largest value.

    That moves all of a row's logits alike, which softmax cannot see, though z-loss can. GPT-2's logits sit near -100,
    where bf16 steps by 0.5; centred, they keep several more bits.
    """
    weight, wide = sweep.weight, rows.wide_dtype(sweep.dtype)
    head = weight.new_empty((_round_up(len(weight), VOCAB_ALIGN), weight.shape[1]), dtype=sweep.dtype)
    head[len(weight) :].zero_()
    bias = None if sweep.bias is None else sweep.bias.to(wide).contiguous()
    if sweep.settings.z_loss:
        head[: len(weight)].copy_(weight)
        return head, bias
    torch.sub(weight, weight.mean(0, dtype=wide), out=head[: len(weight)])
    return head, None if bias is None else bias - bias.max()


def _run(sweep: Sweep, backend: str) -> Results:
    """Every product names its output, which also keeps autocast away from it."""
    losses, hits = row_buffers(sweep.hidden, sweep.dtype, sweep.settings)
    d_hidden, d_weight, d_bias = gradient_buffers(sweep.hidden, sweep.weight, sweep.dtype, sweep.wanted)
    if len(losses) == 0:
        return losses, hits, [d_hidden, d_weight.zero_(), d_bias.zero_()]
    (head, bias), hidden, targets = _head(sweep), sweep.hidden.to(sweep.dtype).contiguous(), sweep.targets.contiguous()
    size = chunk_rows(len(hidden), len(head) * head.itemsize, hidden.device, sweep.budget)
    scratch = head.new_empty((size, len(head)))
    d_bias.zero_()
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        logits = scratch[: len(hidden[chunk])]
        product(logits, hidden[chunk], head.T)
        step = rows.Rows(
            logits,
            len(sweep.weight),
            targets[chunk],
            losses[chunk],
            sweep.settings,
            gradient=logits if any(sweep.wanted) else None,  # the padding's logits are 0, and so is its gradient
            bias=bias,
            weights=None if sweep.row_weights is None else sweep.row_weights[chunk],
            gain=gain(sweep.dtype, sweep.settings),
            hits=None if hits is None else hits[chunk],
        )
        rows.run(step, backend)
        if sweep.wanted[0]:
            product(d_hidden[chunk], logits, head)
        if sweep.wanted[1]:
            product(d_weight, logits.T, hidden[chunk], add=start > 0)
        if sweep.wanted[2]:
            d_bias += logits.sum(0, dtype=d_bias.dtype)
    return losses, hits, [d_hidden, d_weight, d_bias]
