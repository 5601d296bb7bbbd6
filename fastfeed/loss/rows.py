"""The row step of both losses: logits in, losses and the logits' gradient out."""

import numpy as np
import torch

from fastfeed.backends import Backend, loss_backend
from fastfeed.backends.fast_paths import Function, Kernel
from fastfeed.backends.operands import LossOptions, Rows
from fastfeed.constants import IGNORE_INDEX

CPU_TILE_BYTES = 4 << 20  # the torch path passes over a tile six times, so on a CPU it should stay in cache
DEVICE_TILE_BYTES = 128 << 20  # bounds the fp32 copy of 16-bit logits


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What sums are kept in."""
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
    smoothing = rows.options.label_smoothing
    z_loss = rows.options.z_loss
    softcap = rows.options.softcap
    logit_scale = rows.options.logit_scale
    targets = rows.targets[tile, None]
    ignored = targets == rows.options.ignore_index
    unknown = (targets < 0) | (targets >= rows.vocab)
    targets = targets.masked_fill(unknown, 0)

    x = rows.logits[tile, : rows.vocab].to(rows.losses.dtype)
    if rows.bias is not None:
        x = x + rows.bias
    if logit_scale != 1:
        x = x * logit_scale
    if softcap:
        squashed = (x / softcap).tanh_()
        x = squashed * softcap
    if rows.hits is not None:
        rows.hits[tile] = ((x.argmax(1, keepdim=True) == targets) & ~ignored & ~unknown)[:, 0]
    peak = x.amax(1, keepdim=True)
    x = x - peak
    gap = -x.gather(1, targets)
    if smoothing:
        gap = (1 - smoothing) * gap - smoothing * x.mean(1, keepdim=True)
    mass = x.exp_().sum(1, keepdim=True)  # `sum` adds pairwise; log_softmax does not, and loses a digit on a CPU
    loss = gap + mass.log()
    share = 1 / mass
    if z_loss:
        log_z = peak + mass.log()
        loss = loss + z_loss * log_z**2
        share = share * (1 + 2 * z_loss * log_z)
    rows.losses[tile] = loss.masked_fill_(unknown, torch.nan).masked_fill_(ignored, 0)[:, 0]
    if rows.gradient is None:
        return

    gain = rows.gain * logit_scale
    scale = torch.full_like(loss, gain) if rows.weights is None else rows.weights[tile, None] * gain
    scale.masked_fill_(unknown, torch.nan).masked_fill_(ignored, 0)
    out = rows.gradient[tile, : rows.vocab]
    gradient = torch.mul(x, scale * share, out=out if out.dtype == x.dtype else x)
    if smoothing:
        gradient -= scale * (smoothing / rows.vocab)
    gradient.scatter_add_(1, targets, scale * (smoothing - 1))
    if softcap:
        gradient *= squashed.square_().neg_().add_(1)
    if gradient is x:
        out.copy_(x)
    if rows.gradient.device.type != "cpu" or ignored.any():
        out.masked_fill_(ignored, 0)  # an ignored row may hold NaN, which no scale removes


def _trial(step: Function, device: torch.device) -> list[torch.Tensor]:
    """Every option on rows that start anywhere, and the in-place step in each 16-bit dtype.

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
    rows = Rows(logits, vocab, targets, normal(4), options, normal(4, vocab), normal(vocab), normal(4), hits=normal(4))
    step(rows)
    results = [rows.losses, rows.gradient, rows.hits]
    for dtype in (torch.float16, torch.bfloat16):
        padded = normal(4, 9024, dtype=dtype)
        rows = Rows(padded, vocab, targets, normal(4), LossOptions(), gradient=padded, gain=1024.0)
        step(rows)
        results += [rows.losses, padded[:, :vocab], padded[:, vocab:]]
    return [result for result in results if result is not None]


CROSS_ENTROPY = Kernel("cross-entropy", "fastfeed.kernels.cross_entropy:run", with_torch, _trial)
