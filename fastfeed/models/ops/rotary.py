"""Rotary position embedding, in which value i of a head's first half rotates with value i of its second."""

from typing import Any

import torch

from fastfeed.backends.fast_paths import Function, Kernel, sample
from fastfeed.models.ops.running import run, wide

WIDEST = 1024  # values in a head

Pair = tuple[torch.Tensor, torch.Tensor]


def rotate(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype) -> Pair:
    """query, key: [B, heads, T, D]. cos, sin: [B or 1, T, D], with no gradient."""
    return _Rotate.apply(_dense_heads(query), _dense_heads(key), cos.contiguous(), sin.contiguous(), dtype)


def takes_shapes(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> bool:
    """Whether the tensors are as `rotate` needs them."""
    if query.ndim != 4 or key.ndim != 4 or cos.requires_grad or sin.requires_grad:
        return False
    rows, _, length, width = query.shape
    has_angles = cos.shape == sin.shape and cos.shape in ((rows, length, width), (1, length, width))
    return has_angles and key.shape == (rows, key.shape[1], length, width) and width % 2 == 0 and width <= WIDEST


def _dense_heads(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, dtype: torch.dtype
    ) -> Pair:
        ctx.save_for_backward(cos, sin)
        ctx.dtypes = query.dtype, key.dtype
        return run(ROTARY, query.device, query, key, cos, sin, (dtype, dtype), False)

    @staticmethod
    def backward(ctx: Any, d_query: torch.Tensor, d_key: torch.Tensor) -> tuple[Any, ...]:
        arguments = _dense_heads(d_query), _dense_heads(d_key), *ctx.saved_tensors, ctx.dtypes, True
        return *run(ROTARY, d_query.device, *arguments), None, None, None


def with_torch(
    query: torch.Tensor,
    key: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    dtypes: tuple[torch.dtype, torch.dtype],
    transposed: bool,
) -> Pair:
    low_sin, high_sin = wide(sin)[:, None].chunk(2, -1)
    if transposed:
        low_sin, high_sin = -high_sin, -low_sin

    def turned(heads: torch.Tensor) -> torch.Tensor:
        low, high = heads.chunk(2, -1)
        return wide(heads) * cos[:, None] + torch.cat([-high * low_sin, low * high_sin], -1)

    return turned(query).to(dtypes[0]), turned(key).to(dtypes[1])


def _trial(rotation: Function, device: torch.device) -> list[torch.Tensor]:
    """Runs both directions on heads that take two tiles and several warps, with angles for each row and shared."""
    query = sample(device, 0, 2, 3, 17, 80, dtype=torch.bfloat16).transpose(1, 2)
    key = sample(device, 1, 2, 3, 3, 80)
    cos, sin = sample(device, 2, 2, 2, 3, 80)
    dtypes = torch.bfloat16, torch.float16
    return [*rotation(query, key, cos, sin, dtypes, False), *rotation(query, key, cos[:1], sin[:1], dtypes, True)]


ROTARY = Kernel("rotary embedding", "fastfeed.kernels.rotary:run", with_torch, _trial)
