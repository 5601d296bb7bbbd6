"""The row step of both losses: logits in, losses and the logits' gradient out."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fastfeed.backends import loss_backend

CPU_TILE_BYTES = 4 << 20  # the torch path passes over a tile six times, so on a CPU it should stay in cache
DEVICE_TILE_BYTES = 128 << 20  # bounds the fp32 copy of 16-bit logits


class Settings(NamedTuple):
    """The last arguments of both ops."""

    ignore_index: int = -100
    smoothing: float = 0.0
    z_loss: float = 0.0
    accuracy: bool = False
    reduction: str = "mean"
    backend: str = "auto"


@dataclass(frozen=True)
class Rows:
    """gradient[i] = gain * weights[i] * d losses[i] / d logits[i]. Both are 0 for an ignored row."""

    logits: torch.Tensor  # [N, width], contiguous; columns from `vocab` on are padding
    vocab: int
    targets: torch.Tensor  # int64 [N], contiguous
    losses: torch.Tensor  # out: [N], in the wide dtype
    settings: Settings
    gradient: torch.Tensor | None = None  # out: like `logits`, and may be `logits`
    bias: torch.Tensor | None = None  # [vocab], in the wide dtype
    weights: torch.Tensor | None = None  # [N], in the wide dtype
    gain: float = 1.0
    hits: torch.Tensor | None = None  # out: like `losses`; 1 where the first largest logit is the target's


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """What sums are kept in."""
    return torch.promote_types(dtype, torch.float32)


def backend_for(name: str, device: torch.device, dtype: torch.dtype) -> str:
    backend = loss_backend(name, device)
    return "torch" if dtype == torch.float64 else backend  # the kernel computes in fp32


def run(rows: Rows, backend: str) -> None:
    if len(rows.targets) == 0:
        return
    if backend == "triton":
        from fastfeed.kernels import cross_entropy

        cross_entropy.run(rows)
        return
    budget = CPU_TILE_BYTES if rows.logits.device.type == "cpu" else DEVICE_TILE_BYTES
    size = max(1, budget // (4 * rows.vocab))
    for start in range(0, len(rows.targets), size):
        _run_tile(rows, slice(start, start + size))


def _run_tile(rows: Rows, tile: slice) -> None:
    targets = rows.targets[tile, None]
    ignore_index, smoothing, z_loss, *_ = rows.settings
    ignored, unknown = targets == ignore_index, (targets < 0) | (targets >= rows.vocab)
    targets = targets.masked_fill(unknown, 0)

    x = rows.logits[tile, : rows.vocab].to(rows.losses.dtype)
    if rows.bias is not None:
        x = x + rows.bias
    if rows.hits is not None:
        rows.hits[tile] = ((x.argmax(1, keepdim=True) == targets) & ~ignored & ~unknown)[:, 0]
    x = x - (peak := x.amax(1, keepdim=True))
    gap = -x.gather(1, targets)
    if smoothing:
        gap = (1 - smoothing) * gap - smoothing * x.mean(1, keepdim=True)
    mass = x.exp_().sum(1, keepdim=True)  # `sum` adds pairwise; log_softmax does not, and loses a digit on a CPU
    loss, share = gap + mass.log(), 1 / mass
    if z_loss:
        log_z = peak + mass.log()
        loss, share = loss + z_loss * log_z**2, share * (1 + 2 * z_loss * log_z)
    rows.losses[tile] = loss.masked_fill_(unknown, torch.nan).masked_fill_(ignored, 0)[:, 0]
    if rows.gradient is None:
        return

    scale = torch.full_like(loss, rows.gain) if rows.weights is None else rows.weights[tile, None] * rows.gain
    scale.masked_fill_(unknown, torch.nan).masked_fill_(ignored, 0)
    out = rows.gradient[tile, : rows.vocab]
    gradient = torch.mul(x, scale * share, out=out if out.dtype == x.dtype else x)
    if smoothing:
        gradient -= scale * (smoothing / rows.vocab)
    gradient.scatter_add_(1, targets, scale * (smoothing - 1))
    if gradient is x:
        out.copy_(x)
    if rows.gradient.device.type != "cpu" or ignored.any():
        out.masked_fill_(ignored, 0)  # an ignored row may hold NaN, which no scale removes
