"""Rotary position embedding of queries and keys, after an optional RMS norm of each head.

Value i of a head's first half rotates with value i of its second. Attention's values may pass through unchanged, so
that the gradients of all three are written as one tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fastfeed.backends.fast_paths import Function, Kernel, sample
from fastfeed.backends.operands import Norm
from fastfeed.models.ops import norm
from fastfeed.models.ops.running import gradient_dtype, run, wide

WIDEST = 1024  # values in a head

Heads = Sequence[torch.Tensor]  # queries, perhaps keys, and then perhaps values, each [B, heads, T, D] in one dtype


def rotate(heads: Heads, cos: torch.Tensor, sin: torch.Tensor, norms: Sequence[Norm], dtype: torch.dtype) -> Heads:
    """cos, sin: [B or 1, T, D], with no gradient. `norms` is empty, or has the queries' and any keys', of one kind."""
    heads = [each if _is_dense(each, bool(norms)) else _by_token(each) for each in heads]
    return _rotate(heads, None, cos, sin, norms, dtype)


def rotate_together(
    heads: torch.Tensor, counts: list[int], cos: torch.Tensor, sin: torch.Tensor, norms: Sequence[Norm], dtype: Any
) -> Heads:
    """The same for `heads.split(counts, 1)`, with each token's heads side by side. Autograd sees only one input."""
    return _rotate([heads], counts, cos, sin, norms, dtype)


def _rotate(heads: Heads, counts: Any, cos: torch.Tensor, sin: torch.Tensor, norms: Sequence[Norm], dtype: Any) -> Any:
    weights = [each.weight for each in norms]
    return _Rotate.apply(cos.contiguous(), sin.contiguous(), (norms, dtype, counts), *weights, *heads)


def takes_shapes(query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> bool:
    """Whether the tensors are as `rotate` needs them."""
    if query.ndim != 4 or cos.requires_grad or sin.requires_grad or not (key is query or is_like(query, key)):
        return False
    rows, _, length, width = query.shape
    has_angles = cos.shape == sin.shape and cos.shape in ((rows, length, width), (1, length, width))
    return has_angles and width % 2 == 0 and width <= WIDEST


def is_like(query: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the two differ in nothing but their number of heads."""
    ours, theirs = query.shape, other.shape
    return other.dtype == query.dtype and len(theirs) == 4 and theirs == (ours[0], theirs[1], ours[2], ours[3])


def _is_dense(heads: torch.Tensor, is_normed: bool = False) -> bool:
    """Backward reads a norm's input by its token alone, so that must have each token's heads side by side."""
    rows, _, length, width = heads.shape
    by_row, by_head, by_token, by_value = heads.stride()
    return by_value == 1 and (not is_normed or (by_head == width and (rows == 1 or by_row == length * by_token)))


def _by_token(heads: torch.Tensor) -> torch.Tensor:
    return heads.transpose(1, 2).clone(memory_format=torch.contiguous_format).transpose(1, 2)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cos: torch.Tensor, sin: torch.Tensor, settings: Any, *tensors: Any) -> Heads:
        norms, dtype, counts = ctx.settings = settings
        weights, heads = tensors[: len(norms)], tensors[len(norms) :]
        ctx.save_for_backward(cos, sin, *weights, *heads[: len(norms)])
        ctx.sums_dtype = gradient_dtype(*weights) if True in ctx.needs_input_grad[3 : 3 + len(norms)] else None
        ctx.dtype = heads[0].dtype
        heads = heads[0].unsafe_split_with_sizes(counts, 1) if counts else heads
        # The values share their memory with the other two. A copy frees all of it, unless backward keeps those anyway.
        copied = heads[:2] if norms and ctx.dtype == dtype else heads
        out = run(FORWARD, cos.device, copied, cos, sin, norms, dtype)
        parts = out.unsafe_split_with_sizes([each.shape[1] for each in copied], 1)  # views could not be edited in place
        return *parts, *[each.detach() for each in heads[len(copied) :]]

    @staticmethod
    def backward(ctx: Any, *d_heads: torch.Tensor) -> tuple[Any, ...]:
        cos, sin, *saved = ctx.saved_tensors
        norms, _, counts = ctx.settings
        count = len(norms)
        norms = [each._replace(weight=weight) for each, weight in zip(norms, saved, strict=False)]
        unnormed = [each if _is_dense(each, True) else _by_token(each) for each in saved[count:]]  # a hook may copy it
        unnormed = [*unnormed[0].split_with_sizes(counts, 1)[:2]] if counts and norms else unnormed
        dense = [each if _is_dense(each) else _by_token(each) for each in d_heads]
        d_all, d_weights = run(BACKWARD, cos.device, dense, cos, sin, norms, ctx.dtype, unnormed, ctx.sums_dtype)
        d_inputs = [d_all] if counts else d_all.split_with_sizes([each.shape[1] for each in d_heads], 1)
        return None, None, None, *([None] * count if d_weights is None else d_weights.chunk(count)), *d_inputs


def turned(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, is_backward: bool = False) -> torch.Tensor:
    """Returns the rotated heads in fp32, or with `is_backward` the gradient of that."""
    low_sin, high_sin = wide(sin)[:, None].chunk(2, -1)
    if is_backward:
        low_sin, high_sin = -high_sin, -low_sin
    low, high = heads.chunk(2, -1)
    return wide(heads) * cos[:, None] + torch.cat([-high * low_sin, low * high_sin], -1)


def _side_by_side(heads: Heads, dtype: torch.dtype) -> torch.Tensor:
    return torch.cat([each.transpose(1, 2).to(dtype) for each in heads], 2).transpose(1, 2)


def forward_with_torch(
    heads: Heads, cos: torch.Tensor, sin: torch.Tensor, norms: Sequence[Norm], dtype: torch.dtype
) -> torch.Tensor:
    rotating: list[Any] = list(heads[:2])
    for at, form in enumerate(norms):
        rotating[at] = norm.forward_with_torch(heads[at], None, None, form._replace(dtype=torch.float32))[1]
    return _side_by_side([*(turned(each, cos, sin) for each in rotating), *heads[2:]], dtype)


def backward_with_torch(
    d_heads: Heads,
    cos: torch.Tensor,
    sin: torch.Tensor,
    norms: Sequence[Norm],
    dtype: torch.dtype,
    unnormed: Heads,
    sums_dtype: torch.dtype | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Given `sums_dtype`, it also returns the gradients of the norms' weights, end to end."""
    d_inputs = [turned(each, cos, sin, True) for each in d_heads[:2]]
    d_weights: list[Any] = []
    for at, form in enumerate(norms):
        wanted = True, False, False
        gradients = norm.backward_with_torch(unnormed[at], None, d_inputs[at], None, form, wanted, torch.float32)
        d_inputs[at] = gradients.stream
        d_weights.append(gradients.weight)
    return _side_by_side([*d_inputs, *d_heads[2:]], dtype), torch.cat(d_weights).to(sums_dtype) if sums_dtype else None


def _cases(device: torch.device) -> list[tuple[Any, ...]]:
    """Returns heads that take two tiles and several warps: with norms and each row's angles, and with neither."""
    heads = sample(device, 0, 2, 3, 23, 80, dtype=torch.bfloat16).transpose(1, 2).split([17, 3, 3], 1)
    cos, sin = sample(device, 1, 2, 2, 3, 80)
    norms = [Norm(weight, None, 0.1, False, 1.0, torch.float32) for weight in sample(device, 2, 2, 80)]
    return [(heads, cos, sin, norms, torch.bfloat16), (heads[:2], cos[:1], sin[:1], [], torch.float16)]


def _forward_trial(forward: Function, device: torch.device) -> list[torch.Tensor]:
    return [forward(*case) for case in _cases(device)]


def _backward_trial(backward: Function, device: torch.device) -> list[torch.Tensor]:
    results = []
    for heads, cos, sin, norms, dtype in _cases(device):
        d_heads = [sample(device, 3, *each.shape, dtype=dtype) for each in heads]
        results += backward(d_heads, cos, sin, norms, dtype, heads[: len(norms)], dtype if norms else None)
    return [result for result in results if result is not None]


FORWARD = Kernel("rotary embedding", "fastfeed.kernels.rotary:forward", forward_with_torch, _forward_trial)
BACKWARD = Kernel("rotary's gradient", "fastfeed.kernels.rotary:backward", backward_with_torch, _backward_trial)
