"""Attention masks for a fused model, built without asking the device anything.

transformers reads the device to learn whether a mask has padding, or whether positions restart. It skips all that
when handed a 4-D mask. So a fused model always hands it one: a real mask where it needs one, else an empty marker
that a hook takes away again just before attention, which leaves sdpa on its causal fast path.
"""

from typing import Any

import torch

IMPLEMENTATIONS = ("sdpa", "eager")  # the others take no 4-D mask, and are left to transformers


def mask_for(
    inputs: torch.Tensor,
    padding: torch.Tensor | None,
    positions: torch.Tensor | None,
    implementation: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The mask that the stock model would build. inputs: [B, T, ...]; a restart in `positions` starts a document."""
    batch, length = inputs.shape[:2]
    if implementation == "sdpa" and padding is None and positions is None:
        return inputs.new_empty((0, 0, 0, 0), dtype=torch.bool)
    index = torch.arange(length, device=inputs.device)
    visible = (index[:, None] >= index)[None]
    if padding is not None:
        visible = visible & padding.to(inputs.device, torch.bool)[:, None, :]
    elif positions is not None:
        positions = positions.reshape(-1, length)
        document = (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(1)
        visible = visible & (document[:, :, None] == document[:, None, :])
    visible = visible[:, None]
    if implementation == "eager":  # it adds the mask to the scores
        visible = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
    return visible.expand(batch, 1, length, length)


def drop_marker(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A forward pre-hook for attention layers."""
    mask = kwargs.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.numel() == 0:
        return args, {**kwargs, "attention_mask": None}
    return None
