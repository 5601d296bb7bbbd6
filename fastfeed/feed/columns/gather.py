"""The two kernels of the column gather: their references in plain torch, and their first-use trials.

kernels/columns.py holds the versions for the GPU.
"""

import numpy as np
import torch

from fastfeed.backends.fast_paths import FeedKernel, Function
from fastfeed.backends.operands import Field, Masker
from fastfeed.constants import LOW_32, MASK_SHARE, RANDOM_SHARE
from fastfeed.feed.columns import with_numba
from fastfeed.feed.permutation import avalanche


def _cells(out: torch.Tensor, chosen: torch.Tensor, sizes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each cell's sample and column. Cells past a batch's end count as its last row's, and are not served."""
    cell = torch.arange(out.shape[1], device=out.device)
    size = sizes.clamp(min=1)[:, None]
    row = (cell // size).clamp(max=chosen.shape[1] - 1)
    return chosen.gather(1, row), cell % size


def take(out: torch.Tensor, field: Field, chosen: torch.Tensor, widths: torch.Tensor | None) -> None:
    """Copy the `chosen` rows, [steps, rows], into `out`, [steps, slot]. Ragged `widths`, [steps], count items."""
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
    """Mask `ids` in place for a masked language model, and fill `labels`. Both are int64 [steps, slot]."""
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


def _take_trial(take: Function, device: torch.device) -> list[torch.Tensor]:
    """Gather a dense field, a ragged one, and its attention mask. Each batch fills its slot."""
    values = torch.from_numpy((np.arange(64) * 7919).astype(np.int16)).to(device)
    offsets = torch.tensor([0, 8, 11, 19], device=device)
    chosen = torch.tensor([[2, 1], [1, 0]], device=device)
    widths = torch.tensor([8, 8], device=device)
    outputs = [torch.full((2, 16), 7, dtype=torch.int64, device=device) for _ in range(3)]
    take(outputs[0], Field(values, None, item=4, length=8, skip=4, bias=30_000), chosen, None)
    take(outputs[1], Field(values, offsets, item=1, length=8, bias=5, pad=-100), chosen, widths)
    take(outputs[2], Field(None, offsets, item=1, length=8), chosen, widths)
    return outputs


def _mask_trial(mask: Function, device: torch.device) -> list[torch.Tensor]:
    """Choose half of 1,024 tokens, so that every warp masks some, replaces some and keeps some."""
    ids = torch.arange(1024, device=device).view(2, 512) % 50
    labels = torch.zeros_like(ids)
    special = (torch.arange(50, device=device) < 4).to(torch.uint8)
    chosen = torch.tensor([[5, 1 << 33], [0, 9]], device=device)
    widths = torch.tensor([256, 256], device=device)
    mask(ids, labels, Masker(special, threshold=1 << 31, mask_id=3), chosen, widths, (1 << 62) + 12345)
    return [ids, labels]


TAKE = FeedKernel("column gather", "fastfeed.kernels.columns:take", take, _take_trial, with_numba.take)
MASK = FeedKernel("masking", "fastfeed.kernels.columns:mask", mask, _mask_trial, with_numba.mask)
