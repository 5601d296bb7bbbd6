"""Make a causal model's targets from `labels` and `shift_labels` in one launch. fastfeed/labels.py is the reference."""

import torch
import triton
import triton.language as tl

from fastfeed.kernels.launching import Launcher

TILE = tl.constexpr(2048)
WARPS = 16


@triton.jit
def _has_next(positions: tl.tensor, at: tl.tensor, count: tl.tensor, length: tl.tensor) -> tl.tensor:
    has_next = (at < count) & (at % length < length - 1)
    if positions is not None:
        has_next &= tl.load(positions + at + 1, mask=has_next) == tl.load(positions + at, mask=has_next) + 1
    return has_next


@triton.jit(do_not_specialize=["count", "length", "ignored"])
def merge_targets(
    labels: tl.tensor,
    shift_labels: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    length: tl.int32,
    ignored: tl.int64,
) -> None:
    """One program does the whole batch, since any cell can change the result. It moves up to 56 bytes a token."""
    differs = tl.zeros([TILE], tl.int32)  # flags of one bit would spill
    is_unlike = differs  # `labels` and `shift_labels` differ in the same cell
    for start in range(0, count, TILE):
        at = start + tl.arange(0, TILE)
        inside = at < count
        has_next = _has_next(positions, at, count, length)
        targets = tl.load(shift_labels + at, mask=inside)
        differs |= (has_next & (tl.load(labels + at + 1, mask=has_next) != targets)).to(tl.int32)
        is_unlike |= (inside & (tl.load(labels + at, mask=inside) != targets)).to(tl.int32)

    is_edited = (tl.max(differs) > 0) & (tl.max(is_unlike) > 0)
    for start in range(0, count, TILE):
        at = start + tl.arange(0, TILE)
        inside = at < count
        has_next = _has_next(positions, at, count, length)
        following = tl.where(has_next, tl.load(labels + at + 1, mask=has_next), ignored)
        tl.store(out + at, tl.where(is_edited, following, tl.load(shift_labels + at, mask=inside)), mask=inside)


_MERGE = Launcher(merge_targets)


def merge(
    labels: torch.Tensor, shift_labels: torch.Tensor, positions: torch.Tensor | None, ignore_index: int
) -> torch.Tensor:
    out = shift_labels.new_empty(shift_labels.shape)
    positions = None if positions is None else positions.contiguous()
    tensors = labels.contiguous(), shift_labels.contiguous(), positions, out
    _MERGE.launch(out.device, (1, 1, 1), WARPS, tensors, (out.numel(), out.shape[1], ignore_index))
    return out
