"""Merge `labels` and `shift_labels` into a causal model's targets. fastfeed/models/head/ has the reference."""

import torch
import triton
import triton.language as tl

from fastfeed.kernels.launching import Launcher

TILE = tl.constexpr(2048)
WARPS = 16


@triton.jit
def _edited(labels: tl.tensor, at: tl.tensor, has_next: tl.tensor, counts: tl.tensor, ignored: tl.tensor) -> tl.tensor:
    return tl.where(has_next & counts, tl.load(labels + at + 1, mask=has_next), ignored)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags) > 0


@triton.jit(do_not_specialize=["count", "length", "ignored", "is_stale"])
def merge_targets(
    labels: tl.tensor,
    shift_labels: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    length: tl.int32,
    ignored: tl.int64,
    is_stale: tl.int32,
) -> None:
    """One program does the whole batch, since any cell can change the result. It moves 48 bytes a token."""
    first_label = tl.load(labels)
    differs = tl.zeros([TILE], tl.int32)  # flags of one bit would spill
    replaces = differs  # `labels` has another token than `shift_labels`
    is_foreign = differs  # a target is not the next id
    is_unlike = differs  # `labels` and `shift_labels` differ in the same cell
    varies = differs  # `labels` holds more than one value
    for start in range(0, count, TILE):
        at = start + tl.arange(0, TILE)
        inside = at < count
        has_next = inside & (at % length < length - 1)
        label = tl.load(labels + at, mask=inside)
        targets = tl.load(shift_labels + at, mask=inside)
        edited = _edited(labels, at, has_next, targets != ignored, ignored)
        differs |= (has_next & (edited != targets)).to(tl.int32)
        replaces |= ((edited != targets) & (edited != ignored)).to(tl.int32)
        strays = has_next & (targets != ignored)
        if ids is not None:
            strays &= targets != tl.load(ids + at + 1, mask=has_next)
        is_foreign |= strays.to(tl.int32)
        is_unlike |= (inside & (label != targets)).to(tl.int32)
        varies |= (inside & (label != first_label)).to(tl.int32)

    conflicts = _any(replaces) & _any(is_foreign)
    holds_edit = _any(differs) & (~conflicts | (is_stale != 0)) & _any(is_unlike) & _any(varies)
    for start in range(0, count, TILE):
        at = start + tl.arange(0, TILE)
        inside = at < count
        targets = tl.load(shift_labels + at, mask=inside)
        has_next = inside & (at % length < length - 1)
        edited = _edited(labels, at, has_next, conflicts | (targets != ignored), ignored)
        tl.store(out + at, tl.where(holds_edit, edited, targets), mask=inside)


_MERGE = Launcher(merge_targets)


def merge(
    labels: torch.Tensor, shift_labels: torch.Tensor, ids: torch.Tensor | None, ignore_index: int, is_stale: bool
) -> torch.Tensor:
    out = shift_labels.new_empty(shift_labels.shape)
    tensors = labels.contiguous(), shift_labels.contiguous(), None if ids is None else ids.contiguous(), out
    _MERGE.launch(out.device, (1, 1, 1), WARPS, tensors, (out.numel(), out.shape[1], ignore_index, int(is_stale)))
    return out
