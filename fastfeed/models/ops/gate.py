"""`activation(x + bias) * up`: a gated activation, or a plain one that also adds its projection's bias."""

from typing import Any

import torch
import torch.nn.functional as F

from fastfeed.backends.fast_paths import Function, Kernel, sample
from fastfeed.backends.operands import Activation
from fastfeed.models.ops.running import run, wide


def gate(activation: Activation, x: torch.Tensor, bias: torch.Tensor | None, up: torch.Tensor | None) -> torch.Tensor:
    """x, up: [..., D] of one dtype. bias: [D]."""
    if x.is_contiguous() and (up is None or up.is_contiguous()):
        return _Gate.apply(x, bias, up, activation)
    return _Gate.apply(_as_rows(x), bias, None if up is None else _as_rows(up), activation).view(x.shape)


def _as_rows(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, up: torch.Tensor | None, activation: Activation
    ) -> torch.Tensor:
        ctx.save_for_backward(x, bias, up)
        ctx.activation = activation
        return run(FORWARD, x.device, activation, x, bias, up)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        arguments = ctx.activation, *ctx.saved_tensors, d_out.contiguous(), ctx.needs_input_grad[1]
        return *run(BACKWARD, d_out.device, *arguments), None


def activate(activation: Activation, x: torch.Tensor) -> torch.Tensor:
    return F.silu(x) if activation is Activation.SILU else F.gelu(x, approximate="tanh")


def forward_with_torch(
    activation: Activation, x: torch.Tensor, bias: torch.Tensor | None, up: torch.Tensor | None
) -> torch.Tensor:
    out = activate(activation, wide(x) if bias is None else wide(x) + bias)
    return (out if up is None else out * up).to(x.dtype)


def backward_with_torch(
    activation: Activation,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    up: torch.Tensor | None,
    d_out: torch.Tensor,
    wants_bias: bool,
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    z = wide(x) if bias is None else wide(x) + bias
    upstream = wide(d_out) if up is None else wide(d_out) * up
    if activation is Activation.SILU:
        opening = z.sigmoid()
        d_z = upstream * opening * (1 + z * (1 - opening))
    else:
        d_z = torch.ops.aten.gelu_backward(upstream, z, approximate="tanh")
    d_up = None if up is None else (d_out * activate(activation, z)).to(up.dtype)
    return d_z.to(x.dtype), d_z.sum_to_size(x.shape[-1]) if wants_bias else None, d_up


def _cases(device: torch.device) -> list[tuple[Activation, torch.Tensor, torch.Tensor | None, torch.Tensor | None]]:
    """Returns Llama's gate, on the halves of one tensor, and GPT-2's. Both take several strips and programs."""
    x, up = sample(device, 0, 9, 600, dtype=torch.bfloat16).chunk(2, 1)
    plain = 3 * sample(device, 1, 9, 304, dtype=torch.float16)
    return [(Activation.SILU, x, None, up), (Activation.GELU, plain, sample(device, 2, 304), None)]


def _forward_trial(forward: Function, device: torch.device) -> list[torch.Tensor]:
    return [forward(*case) for case in _cases(device)]


def _backward_trial(backward: Function, device: torch.device) -> list[torch.Tensor]:
    results = []
    for activation, x, bias, up in _cases(device):
        results += backward(activation, x, bias, up, sample(device, 3, *x.shape, dtype=x.dtype), bias is not None)
    return [result for result in results if result is not None]


FORWARD = Kernel("activation", "fastfeed.kernels.gate:forward", forward_with_torch, _forward_trial)
BACKWARD = Kernel("activation's gradient", "fastfeed.kernels.gate:backward", backward_with_torch, _backward_trial)
