"""A short causal convolution of each channel, which stops at the start of a document, with an optional SiLU."""

from typing import Any

import torch
import torch.nn.functional as F

from fastfeed.backends.fast_paths import Function, Kernel, sample
from fastfeed.models.ops.running import gradient_dtype, run, wide

MOST_TAPS = 4  # each has its weights and their gradients in registers


def convolve(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, places: torch.Tensor | None, has_silu: bool
) -> torch.Tensor:
    """x: [B, T, D]. weight: [D, taps], whose last tap is for the token itself.

    places: int32 [B, T], how many tokens of its document come before each. None if each row is one document.
    """
    is_evenly_spaced = x.stride(2) == 1 and x.stride(0) == x.stride(1) * x.shape[1]
    return _Convolve.apply(x if is_evenly_spaced else x.contiguous(), weight.contiguous(), bias, places, has_silu)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any, places: Any, has_silu: bool) -> Any:
        ctx.save_for_backward(x, weight, bias, places)
        ctx.has_silu = has_silu
        ctx.sums_dtype = gradient_dtype(weight, bias) if True in ctx.needs_input_grad[1:3] else None
        return run(FORWARD, x.device, x, weight, bias, places, has_silu)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        x, weight, bias, places = ctx.saved_tensors
        d_x, sums = run(BACKWARD, x.device, x, weight, bias, places, ctx.has_silu, d_out.contiguous(), ctx.sums_dtype)
        d_weight = None if sums is None else sums[: weight.numel()].view(weight.shape)
        return d_x, d_weight, None if sums is None or bias is None else sums[weight.numel() :], None, None


def _earlier(x: torch.Tensor, taps: int, places: torch.Tensor | None) -> list[torch.Tensor]:
    """Returns what each tap reads."""
    padded = F.pad(x, (0, 0, taps - 1, 0))
    shifted = [padded[:, tap : tap + x.shape[1]] for tap in range(taps)]
    if places is None:
        return shifted
    return [each.masked_fill(places[..., None] < taps - 1 - tap, 0) for tap, each in enumerate(shifted)]


def forward_with_torch(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, places: torch.Tensor | None, has_silu: bool
) -> torch.Tensor:
    out: Any = 0 if bias is None else bias
    for earlier, tap in zip(_earlier(x, weight.shape[1], places), wide(weight).T, strict=True):
        out = out + earlier * tap
    return (F.silu(out) if has_silu else out).to(x.dtype)


def backward_with_torch(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    places: torch.Tensor | None,
    has_silu: bool,
    d_out: torch.Tensor,
    sums_dtype: torch.dtype | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Given `sums_dtype`, it also returns the gradients of the weight and of a bias, end to end."""
    operands = wide(x), wide(weight), wide(weight.new_zeros(len(weight)) if bias is None else bias)
    _, pull_back = torch.func.vjp(
        lambda x, weight, bias: forward_with_torch(x, weight, bias, places, has_silu), *operands
    )[:2]
    d_x, d_weight, d_bias = pull_back(wide(d_out))
    return d_x.to(x.dtype), torch.cat([d_weight.flatten(), d_bias]).to(sums_dtype) if sums_dtype else None


def _cases(device: torch.device) -> list[tuple[Any, ...]]:
    """Returns a delta net's, on packed rows that lie apart, and one with a bias. Both take several strips."""
    x = sample(device, 0, 2, 9, 320, dtype=torch.bfloat16)[..., 16:]
    places = (torch.arange(9, dtype=torch.int32, device=device) % 5).repeat(2, 1)
    with_bias = sample(device, 1, 2, 9, 304), sample(device, 2, 304, 3), sample(device, 3, 304), None, False
    return [(x, sample(device, 4, 304, 4, dtype=torch.bfloat16), None, places, True), with_bias]


def _forward_trial(forward: Function, device: torch.device) -> list[torch.Tensor]:
    return [forward(*case) for case in _cases(device)]


def _backward_trial(backward: Function, device: torch.device) -> list[torch.Tensor]:
    results = []
    for x, *others in _cases(device):
        results += backward(x, *others, sample(device, 5, *x.shape, dtype=x.dtype), x.dtype)
    return results


FORWARD = Kernel("convolution", "fastfeed.kernels.convolution:forward", forward_with_torch, _forward_trial)
BACKWARD = Kernel(
    "convolution's gradient", "fastfeed.kernels.convolution:backward", backward_with_torch, _backward_trial
)
