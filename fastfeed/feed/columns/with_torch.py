"""The column gather in plain torch, for any device. It is the reference for the others."""

import torch

from fastfeed.backends.operands import Field, Masker
from fastfeed.constants import LOW_32, MASK_SHARE, RANDOM_SHARE
from fastfeed.feed.permutation import avalanche


def _cells(out: torch.Tensor, chosen: torch.Tensor, sizes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each cell's sample and column. Cells past a batch's end count as its last row's, and are never served."""
    cell = torch.arange(out.shape[1], device=out.device)
    size = sizes.clamp(min=1)[:, None]
    row = (cell // size).clamp(max=chosen.shape[1] - 1)
    return chosen.gather(1, row), cell % size


def take(out: torch.Tensor, field: Field, chosen: torch.Tensor, widths: torch.Tensor | None) -> None:
    """out: [steps, slot], chosen: [steps, rows], widths: [steps], in items, for a ragged field."""
    if field.offsets is None or widths is None:
        assert field.values is not None
        rows = field.values[field.skip :].unfold(0, field.length, field.item)[chosen]
        out[:, : chosen.shape[1] * field.length] = rows.flatten(1).to(out.dtype) + field.bias
        return
    sample, column = _cells(out, chosen, widths * field.item)
    at = field.offsets[sample] * field.item + column
    present = at < field.offsets[sample + 1] * field.item
    out.copy_(present if field.values is None else field.values[at * present].to(out.dtype) + field.bias)
    out.masked_fill_(~present, field.pad)


def mask(
    ids: torch.Tensor, labels: torch.Tensor, masker: Masker, chosen: torch.Tensor, widths: torch.Tensor, salt: int
) -> None:
    """ids, labels: int64 [steps, slot]. Changes `ids` in place, and fills `labels`."""
    vocab_size = len(masker.special)
    sample, column = _cells(ids, chosen, widths)
    key = avalanche(avalanche((sample ^ salt) & LOW_32) ^ (sample >> 32))
    draw = avalanche(key ^ avalanche((column + (salt >> 32)) & LOW_32))
    is_target = (draw < masker.threshold) & (masker.special[ids.clamp(0, vocab_size - 1)] == 0)
    labels.copy_(ids.masked_fill(~is_target, masker.ignore_index))

    action = avalanche(draw ^ key)
    random_token = avalanche(action) * vocab_size >> 32
    replacement = random_token.masked_fill(action % 10 < MASK_SHARE, masker.mask_id)
    ids.copy_(torch.where(is_target & (action % 10 < MASK_SHARE + RANDOM_SHARE), replacement, ids))
