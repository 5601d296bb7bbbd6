"""The two kernels of the column gather, and the tiny inputs that they are checked on."""

import numpy as np
import torch

from fastfeed.backends.fast_paths import FeedKernel, Function
from fastfeed.backends.operands import Field, Masker
from fastfeed.feed.columns import with_numba, with_torch


def _take_trial(take: Function, device: torch.device) -> list[torch.Tensor]:
    """A dense field, a ragged one, and its attention mask. Each batch fills its slot."""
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
    """Half of 1,024 tokens are chosen, so that every warp meets each thing that can happen to one."""
    ids = torch.arange(1024, device=device).view(2, 512) % 50
    labels = torch.zeros_like(ids)
    special = (torch.arange(50, device=device) < 4).to(torch.uint8)
    chosen = torch.tensor([[5, 1 << 33], [0, 9]], device=device)
    widths = torch.tensor([256, 256], device=device)
    mask(ids, labels, Masker(special, threshold=1 << 31, mask_id=3), chosen, widths, (1 << 62) + 12345)
    return [ids, labels]


TAKE = FeedKernel("column gather", "fastfeed.kernels.columns:take", with_torch.take, _take_trial, with_numba.take)
MASK = FeedKernel("masking", "fastfeed.kernels.columns:mask", with_torch.mask, _mask_trial, with_numba.mask)
