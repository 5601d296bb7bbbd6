"""The one rule by which `shift_labels` follows `labels`, for a feed's batch and for a fused model alike."""

import torch
import torch.nn.functional as F


def reconciled(
    labels: torch.Tensor, shift_labels: torch.Tensor, positions: torch.Tensor | None, ignore_index: int
) -> torch.Tensor:
    """Returns a causal model's targets. All three tensors are [B, T], and nothing synchronizes.

    `shift_labels` only adds the targets that lie in the next row, and these hold as long as the two agree on the rest.
    After an edit, the targets come from `labels` alone, and none lies across a jump in `positions`.
    `labels` that equal `shift_labels` are a placeholder, since transformers computes no loss without some.
    """
    following = labels[:, 1:]
    differs = following != shift_labels[:, :-1]
    if positions is not None:
        jumps = positions.diff() != 1
        differs = differs & ~jumps
        following = following.masked_fill(jumps, ignore_index)
    is_edited = differs.any() & (labels != shift_labels).any()
    return torch.where(is_edited, F.pad(following, (0, 1), value=ignore_index), shift_labels).contiguous()
