"""The column gather: order, take and mask. See fastfeed/gather/columns_numba.py for the shapes."""

import torch
import triton
import triton.language as tl

from fastfeed.backends import launch_on
from fastfeed.gather import fields
from fastfeed.gather.fields import Field, Masker
from fastfeed.kernels.gather import IGNORE
from fastfeed.kernels.order import BLOCK_ARGUMENTS, block_arguments, mix, sample_in_row
from fastfeed.order import Block

SLOT_ALIGN = tl.constexpr(fields.SLOT_ALIGN)
MASK_SHARE = tl.constexpr(fields.MASK_SHARE)
CHANGED_SHARE = tl.constexpr(fields.MASK_SHARE + fields.RANDOM_SHARE)
PROGRAM_BYTES = 4096  # written: two 128-bit stores for each of 128 threads


@triton.jit(do_not_specialize=BLOCK_ARGUMENTS)
def order_rows(
    out: tl.tensor,
    bits: tl.int64,
    key: tl.int64,
    samples: tl.int64,
    first: tl.int64,
    rows: tl.int64,
    stride: tl.int64,
    end: tl.int64,
) -> None:
    """One program writes one row's sample: 8 bytes. Every column then reads it, and need not walk again."""
    row = tl.program_id(0)
    tl.store(out + row, sample_in_row(row, bits, key, samples, first, rows, stride, end))


@triton.jit
def _locate(
    index: tl.tensor, rows: tl.tensor, slots: tl.tensor, size: tl.tensor, CELLS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's cells of its step's slot: their offsets, which are in the slot, in the batch, and where in it."""
    step, slot = tl.program_id(1).to(tl.int64), slots.to(tl.int32) * SLOT_ALIGN
    cell = tl.program_id(0) * CELLS + tl.arange(0, CELLS)
    row = cell // size
    sample = tl.load(index + step * rows + row, mask=row < rows, other=0)
    return step * slot + cell, cell < slot, row < rows, sample, cell % size


@triton.jit(do_not_specialize=["rows", "slots", "bias", "pad"])
def take_rows(
    out: tl.tensor,
    values: tl.tensor,
    offsets: tl.tensor,
    index: tl.tensor,
    lengths: tl.tensor,
    rows: tl.int32,
    slots: tl.int32,
    bias: tl.int64,
    pad: tl.int64,
    ITEM: tl.constexpr,
    LENGTH: tl.constexpr,
    SKIP: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """One program writes CELLS consecutive cells of one batch, reading each value once.

    It goes by cells, not rows, so that stores are 128 bits wide whatever the rows' length. Loads are too, where dense
    rows are whole multiples of 16 bytes.
    """
    if offsets is None:
        cell, in_slot, present, sample, column = _locate(index, rows, slots, LENGTH, CELLS)
        at = sample * ITEM + SKIP + column
    else:
        size = tl.maximum(tl.load(lengths + tl.program_id(1)).to(tl.int32) * ITEM, 1)
        cell, in_slot, present, sample, column = _locate(index, rows, slots, size, CELLS)
        at = tl.load(offsets + sample) * ITEM + column
        present &= at < tl.load(offsets + sample + 1) * ITEM
    kind = out.dtype.element_ty
    if values is None:
        value = present.to(kind)
    else:
        value = tl.where(present, tl.load(values + at, mask=present, other=0).to(kind) + bias.to(kind), pad.to(kind))
    tl.store(out + cell, value, mask=in_slot)


@triton.jit(do_not_specialize=["rows", "slots", "vocab", "threshold", "mask_id", "salt"])
def mask_tokens(
    ids: tl.tensor,
    labels: tl.tensor,
    spared: tl.tensor,
    index: tl.tensor,
    lengths: tl.tensor,
    rows: tl.int32,
    slots: tl.int32,
    vocab: tl.int64,
    threshold: tl.int64,
    mask_id: tl.int64,
    salt: tl.int64,
    CELLS: tl.constexpr,
) -> None:
    """One program reads CELLS ids and writes them back with their labels: 24 bytes a token, 128 bits at a time."""
    size = tl.maximum(tl.load(lengths + tl.program_id(1)).to(tl.int32), 1)
    cell, in_slot, present, sample, column = _locate(index, rows, slots, size, CELLS)
    salt = salt.to(tl.int64)
    key = mix(mix((sample ^ salt).to(tl.uint32)) ^ (sample >> 32).to(tl.uint32))
    draw = mix(key ^ mix(column.to(tl.uint32) + (salt >> 32).to(tl.uint32)))
    token = tl.load(ids + cell, mask=in_slot, other=0)
    chosen = (draw.to(tl.int64) < threshold) & (tl.load(spared + token, mask=present, other=1) == 0)
    action = mix(draw ^ key)
    replaced = tl.where(action % 10 < MASK_SHARE, mask_id.to(tl.int64), (mix(action).to(tl.int64) * vocab) >> 32)
    tl.store(labels + cell, tl.where(chosen, token, IGNORE), mask=in_slot)
    tl.debug_barrier()  # Triton may have loaded `ids` again in another layout, from other warps than store them
    tl.store(ids + cell, tl.where(chosen & (action % 10 < CHANGED_SHARE), replaced, token), mask=in_slot)


def order(block: Block, device: torch.device) -> torch.Tensor:
    out = torch.empty(block.steps * block.rows, dtype=torch.int64, device=device)
    with launch_on(device):
        order_rows[(len(out),)](out, *block_arguments(block), num_warps=1)
    return out


def _shape(out: torch.Tensor, index: torch.Tensor) -> tuple[tuple[int, int], int, int, int]:
    """The grid, the rows of a batch, a slot's size in units of its alignment, and the cells of a program."""
    cells = PROGRAM_BYTES // out.itemsize
    return (triton.cdiv(out.shape[1], cells), len(out)), index.shape[1], out.shape[1] // fields.SLOT_ALIGN, cells


def take(out: torch.Tensor, field: Field, index: torch.Tensor, lengths: torch.Tensor | None) -> None:
    grid, rows, slots, cells = _shape(out, index)
    sizes = {"ITEM": field.item, "LENGTH": field.length * (lengths is None), "SKIP": field.skip, "CELLS": cells}
    with launch_on(out.device):
        take_rows[grid](out, field.values, field.offsets, index, lengths, rows, slots, field.bias, field.pad, **sizes)


def mask(
    ids: torch.Tensor, labels: torch.Tensor, masker: Masker, index: torch.Tensor, lengths: torch.Tensor, salt: int
) -> None:
    grid, rows, slots, cells = _shape(ids, index)
    settings = len(masker.spared), masker.threshold, masker.mask_id, salt
    with launch_on(ids.device):
        mask_tokens[grid](ids, labels, masker.spared, index, lengths, rows, slots, *settings, CELLS=cells)
