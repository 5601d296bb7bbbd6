"""Gather the rows of a column, and mask tokens. fastfeed/feed/columns/ has the reference and the shapes."""

import math

import torch
import triton
import triton.language as tl

from fastfeed import constants
from fastfeed.backends.devices import launch_on
from fastfeed.backends.operands import Field, Masker
from fastfeed.kernels.order import avalanche

SLOT_ALIGN = tl.constexpr(constants.SLOT_ALIGN)
MASK_SHARE = tl.constexpr(constants.MASK_SHARE)
CHANGED_SHARE = tl.constexpr(constants.MASK_SHARE + constants.RANDOM_SHARE)
PROGRAM_BYTES = 4096  # that a program writes: two 128-bit stores for each of 128 threads
WIDEST_GROUP = 16  # words: 128 bits of the narrowest


@triton.jit
def _locate(
    chosen: tl.tensor, rows: tl.tensor, slots: tl.tensor, size: tl.tensor, CELLS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns each cell's offset, whether it is in the slot and in the batch, its sample and its column."""
    step = tl.program_id(1).to(tl.int64)
    slot = slots.to(tl.int32) * SLOT_ALIGN
    cell = tl.program_id(0) * CELLS + tl.arange(0, CELLS)
    row = cell // size
    sample = tl.load(chosen + step * rows + row, mask=row < rows, other=0)
    return step * slot + cell, cell < slot, row < rows, sample, cell % size


@triton.jit(do_not_specialize=["rows", "slots", "bias", "pad", "items", "lengths", "skips"])
def take_rows(
    out: tl.tensor,
    values: tl.tensor,
    offsets: tl.tensor,
    chosen: tl.tensor,
    widths: tl.tensor,
    rows: tl.int32,
    slots: tl.int32,
    bias: tl.int64,
    pad: tl.int64,
    items: tl.int64,
    lengths: tl.int32,
    skips: tl.int64,
    GROUP: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """One program writes CELLS consecutive cells of one batch, reading each value once.

    It goes by cells, not rows, so that stores are 128 bits wide whatever the rows' length. Loads are too, where dense
    rows are whole multiples of 16 bytes. A field's sizes come in GROUPs of words, so that a new one does not compile.
    """
    item = items.to(tl.int64) * GROUP
    if offsets is None:
        cell, in_slot, present, sample, column = _locate(chosen, rows, slots, lengths.to(tl.int32) * GROUP, CELLS)
        at = sample * item + skips.to(tl.int64) * GROUP + column
    else:
        size = tl.maximum(tl.load(widths + tl.program_id(1)).to(tl.int32) * item.to(tl.int32), 1)
        cell, in_slot, present, sample, column = _locate(chosen, rows, slots, size, CELLS)
        at = tl.load(offsets + sample) * item + column
        present &= at < tl.load(offsets + sample + 1) * item
    kind = out.dtype.element_ty
    if values is None:
        value = present.to(kind)
    else:
        value = tl.where(present, tl.load(values + at, mask=present, other=0).to(kind) + bias.to(kind), pad.to(kind))
    tl.store(out + cell, value, mask=in_slot)


@triton.jit(do_not_specialize=["rows", "slots", "vocab", "threshold", "mask_id", "ignore_index", "salt"])
def mask_tokens(
    ids: tl.tensor,
    labels: tl.tensor,
    special: tl.tensor,
    chosen: tl.tensor,
    widths: tl.tensor,
    rows: tl.int32,
    slots: tl.int32,
    vocab: tl.int64,
    threshold: tl.int64,
    mask_id: tl.int64,
    ignore_index: tl.int64,
    salt: tl.int64,
    CELLS: tl.constexpr,
) -> None:
    """One program reads CELLS ids and writes them back with their labels: 24 bytes a token, 128 bits at a time."""
    size = tl.maximum(tl.load(widths + tl.program_id(1)).to(tl.int32), 1)
    cell, in_slot, present, sample, column = _locate(chosen, rows, slots, size, CELLS)
    salt = salt.to(tl.int64)
    key = avalanche(avalanche((sample ^ salt).to(tl.uint32)) ^ (sample >> 32).to(tl.uint32))
    draw = avalanche(key ^ avalanche(column.to(tl.uint32) + (salt >> 32).to(tl.uint32)))
    token = tl.load(ids + cell, mask=in_slot, other=0)
    is_target = (draw.to(tl.int64) < threshold) & (tl.load(special + token, mask=present, other=1) == 0)
    action = avalanche(draw ^ key)
    replaced = tl.where(action % 10 < MASK_SHARE, mask_id.to(tl.int64), (avalanche(action).to(tl.int64) * vocab) >> 32)
    tl.store(labels + cell, tl.where(is_target, token, ignore_index.to(tl.int64)), mask=in_slot)
    tl.debug_barrier()  # Triton may have loaded `ids` again in another layout, from other warps than store them
    tl.store(ids + cell, tl.where(is_target & (action % 10 < CHANGED_SHARE), replaced, token), mask=in_slot)


def _tiling(out: torch.Tensor, chosen: torch.Tensor) -> tuple[tuple[int, int], dict[str, int]]:
    """Returns the grid, and the arguments that `_locate` needs."""
    steps, slot = out.shape
    cells = PROGRAM_BYTES // out.itemsize
    grid = triton.cdiv(slot, cells), steps
    return grid, {"rows": chosen.shape[1], "slots": slot // constants.SLOT_ALIGN, "CELLS": cells}


def take(out: torch.Tensor, field: Field, chosen: torch.Tensor, widths: torch.Tensor | None) -> None:
    grid, tiling = _tiling(out, chosen)
    length = field.length if widths is None else 0
    group = math.gcd(field.item, length, field.skip, WIDEST_GROUP)
    with launch_on(out.device):
        take_rows[grid](
            out,
            field.values,
            field.offsets,
            chosen,
            widths,
            bias=field.bias,
            pad=field.pad,
            items=field.item // group,
            lengths=length // group,
            skips=field.skip // group,
            GROUP=group,
            **tiling,
        )


def mask(
    ids: torch.Tensor, labels: torch.Tensor, masker: Masker, chosen: torch.Tensor, widths: torch.Tensor, salt: int
) -> None:
    grid, tiling = _tiling(ids, chosen)
    with launch_on(ids.device):
        mask_tokens[grid](
            ids,
            labels,
            masker.special,
            chosen,
            widths,
            vocab=len(masker.special),
            threshold=masker.threshold,
            mask_id=masker.mask_id,
            ignore_index=masker.ignore_index,
            salt=salt,
            **tiling,
        )
