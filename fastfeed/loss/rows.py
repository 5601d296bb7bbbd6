"""Turn rows of logits into their losses and their gradient. Both losses use this kernel and its reference."""

from typing import Any

import numpy as np
import torch

from fastfeed.backends import Backend, loss_backend
from fastfeed.backends.fast_paths import Function, Kernel
from fastfeed.backends.operands import LossOptions, Rows, Weights
from fastfeed.constants import IGNORE_INDEX, NEGLIGIBLE

CPU_TILE_BYTES = 4 << 20  # the torch path passes over a tile six times, so on a CPU it should stay in cache
DEVICE_TILE_BYTES = 128 << 20  # bounds the fp32 copy of 16-bit logits


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that sums are kept in."""
    return torch.promote_types(dtype, torch.float32)


def backend_for(options: LossOptions, device: torch.device, dtype: torch.dtype) -> Backend:
    backend = loss_backend(options.backend, device)
    return Backend.TORCH if dtype == torch.float64 else backend  # the kernel computes in fp32


def run(rows: Rows, backend: Backend) -> None:
    if len(rows.targets):
        CROSS_ENTROPY.run(backend, rows.logits.device, rows)


def with_torch(rows: Rows) -> None:
    budget = CPU_TILE_BYTES if rows.logits.device.type == "cpu" else DEVICE_TILE_BYTES
    size = max(1, budget // (4 * rows.vocab))
    for start in range(0, len(rows.targets), size):
        _run_tile(rows, slice(start, start + size))


def _run_tile(rows: Rows, tile: slice) -> None:
    """A row's loss is `-sum(q * log(p))`, where q is `hit` at the target, plus `floor` everywhere."""
    options = rows.options
    weights = rows.weights.of_rows(tile)
    targets = rows.targets[tile, None]
    ignored = targets == options.ignore_index
    unknown = (targets < 0) | (targets >= rows.vocab)
    targets = targets.masked_fill(unknown, 0)

    def blanked(values: torch.Tensor) -> torch.Tensor:
        return values.masked_fill(unknown, torch.nan).masked_fill_(ignored, 0)

    hit: Any = 1 - options.label_smoothing
    floor: Any = options.label_smoothing / rows.vocab
    total: Any = 1  # the sum of q
    if weights.classes is not None:
        hit = hit * weights.classes[targets]
        floor = floor * weights.classes
        total = hit + floor.sum()

    x, slope = _logits(rows, tile)
    if rows.hits is not None:
        rows.hits[tile] = ((x.argmax(1, keepdim=True) == targets) & ~ignored & ~unknown)[:, 0]
    peak = x.amax(1, keepdim=True)
    x = x - peak
    gap = -x.gather(1, targets) * hit
    if options.label_smoothing:
        gap -= (x.sum(1, keepdim=True) * floor) if weights.classes is None else (x * floor).sum(1, keepdim=True)
    below_peak = None if rows.entropies is None else x.clamp(min=NEGLIGIBLE)
    mass = x.exp_().sum(1, keepdim=True)  # `sum` adds pairwise; log_softmax does not, and loses a digit on a CPU
    loss = gap + total * mass.log()
    if options.z_loss:
        log_z = peak + mass.log()
        loss = loss + options.z_loss * log_z**2
        total = total + 2 * options.z_loss * log_z
    rows.losses[tile] = blanked(loss)[:, 0]
    if rows.entropies is not None and below_peak is not None:
        expected = (x * below_peak).sum(1, keepdim=True) / mass
        rows.entropies[tile] = blanked(mass.log() - expected)[:, 0]
    if rows.gradient is None:
        return

    gain = rows.gain * options.logit_scale
    scale = blanked(torch.full_like(loss, gain) if weights.tokens is None else weights.tokens[:, None] * gain)
    share = scale * total
    if weights.entropies is not None and below_peak is not None:
        share = share - blanked(weights.entropies[:, None] * gain) * (below_peak - expected)
    out = rows.gradient[tile, : rows.vocab]
    gradient = torch.mul(x, share / mass, out=out if out.dtype == x.dtype else x)
    if options.label_smoothing:
        gradient -= scale * floor
    gradient.scatter_add_(1, targets, -scale * hit)
    if slope is not None:
        gradient *= slope
    if gradient is x:
        out.copy_(x)
    if rows.gradient.device.type != "cpu" or ignored.any():
        out.masked_fill_(ignored, 0)  # an ignored row may hold NaN, which no scale removes


def _logits(rows: Rows, tile: slice) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the logits after their bias, scale and softcap, and the softcap's derivative."""
    x = rows.logits[tile, : rows.vocab].to(rows.losses.dtype)
    if rows.bias is not None:
        x = x + rows.bias
    if rows.options.logit_scale != 1:
        x = x * rows.options.logit_scale
    if not (softcap := rows.options.softcap):
        return x, None
    squashed = (x / softcap).tanh_()
    return squashed * softcap, 1 - squashed.square()


def _trial(step: Function, device: torch.device) -> list[torch.Tensor]:
    """Runs every option on unaligned rows, and then works in place in each 16-bit dtype.

    The vocabulary is large enough for the kernel to use all its warps, and to go round its loops twice.
    """
    vocab = 9001
    random = np.random.default_rng(0)

    def normal(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.from_numpy(random.standard_normal(shape)).to(dtype).to(device)

    targets = torch.tensor([0, IGNORE_INDEX, vocab - 1, 4500], device=device)
    logits = normal(4, vocab)
    logits[3, 4500:4501].fill_(12)  # one target has the largest logit
    options = LossOptions(label_smoothing=0.1, z_loss=0.01, return_accuracy=True, softcap=9.0, logit_scale=1.5)
    weights = Weights(normal(vocab).abs(), normal(4), normal(4))
    outputs = {"gradient": normal(4, vocab), "hits": normal(4), "entropies": normal(4)}
    rows = Rows(logits, vocab, targets, normal(4), options, bias=normal(vocab), weights=weights, **outputs)  # type: ignore[arg-type]
    step(rows)
    results = [rows.losses, *outputs.values()]
    for dtype in (torch.float16, torch.bfloat16):
        padded = normal(4, 9024, dtype=dtype)
        rows = Rows(padded, vocab, targets, normal(4), LossOptions(), gradient=padded, gain=1024.0)
        step(rows)
        results += [rows.losses, padded[:, :vocab], padded[:, vocab:]]
    return results


CROSS_ENTROPY = Kernel("cross-entropy", "fastfeed.kernels.cross_entropy:run", with_torch, _trial)
