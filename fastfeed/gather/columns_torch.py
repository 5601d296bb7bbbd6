"""The column gather in plain torch, for any device. See columns_numba.py for the shapes."""

import torch

from fastfeed.gather.fields import MASK_SHARE, RANDOM_SHARE, Field, Masker
from fastfeed.order import LOW_32, mix, samples_with_torch
from fastfeed.source.flat import IGNORE_INDEX

order = samples_with_torch


def _cells(out: torch.Tensor, index: torch.Tensor, size: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each cell's sample and column. Cells past a batch's end count as its last row's, and are never served."""
    cell, size = torch.arange(out.shape[1], device=out.device), size.clamp(min=1)[:, None]
    return index.gather(1, (cell // size).clamp(max=index.shape[1] - 1)), cell % size


def take(out: torch.Tensor, field: Field, index: torch.Tensor, lengths: torch.Tensor | None) -> None:
    if field.offsets is None or lengths is None:
        assert field.values is not None
        rows = field.values[field.skip :].unfold(0, field.length, field.item)[index]
        out[:, : index.shape[1] * field.length] = rows.flatten(1).to(out.dtype) + field.bias
        return
    sample, column = _cells(out, index, lengths * field.item)
    at = field.offsets[sample] * field.item + column
    present = at < field.offsets[sample + 1] * field.item
    out.copy_(present if field.values is None else field.values[at * present].to(out.dtype) + field.bias)
    out.masked_fill_(~present, field.pad)


def mask(
    ids: torch.Tensor, labels: torch.Tensor, masker: Masker, index: torch.Tensor, lengths: torch.Tensor, salt: int
) -> None:
    sample, column = _cells(ids, index, lengths)
    key = mix(mix((sample ^ salt) & LOW_32) ^ (sample >> 32))
    draw = mix(key ^ mix((column + (salt >> 32)) & LOW_32))
    chosen = (draw < masker.threshold) & (masker.spared[ids.clamp(0, len(masker.spared) - 1)] == 0)
    labels.copy_(ids.masked_fill(~chosen, IGNORE_INDEX))
    action = mix(draw ^ key)
    replaced = (mix(action) * len(masker.spared) >> 32).masked_fill(action % 10 < MASK_SHARE, masker.mask_id)
    ids.copy_(torch.where(chosen & (action % 10 < MASK_SHARE + RANDOM_SHARE), replaced, ids))
