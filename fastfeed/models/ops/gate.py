"""`activation(x + bias) * up`: a gated activation, or a plain one that also adds its projection's bias."""

from typing import Any

import torch
import torch.nn.functional as F

from fastfeed.backends.fast_paths import Function, Kernel, sample
from fastfeed.backends.operands import Activation
from fastfeed.models.ops.running import gradient_dtype, run, wide

APPROXIMATIONS = {Activation.GELU: "tanh", Activation.EXACT_GELU: "none"}


def gate(activation: Activation, x: torch.Tensor, bias: torch.Tensor | None, up: torch.Tensor | None) -> torch.Tensor:
    """x, up: [..., D] of one dtype. bias: [D]."""
    return _Gate.apply(_evenly_spaced(x), bias, None if up is None else _evenly_spaced(up), activation)


def gate_halves(activation: Activation, both: torch.Tensor, scales: torch.Tensor | None = None) -> torch.Tensor:
    """Gates the second half of each row by its first. both: contiguous [..., 2 * D]. scales: [N], for N rows."""
    return _GateHalves.apply(both, scales, activation)


def _evenly_spaced(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a tensor whose rows are a fixed step apart. Some columns of a larger tensor need no copy for that."""
    match tensor.stride():
        case (_, 1):
            return tensor
        case (by_batch, by_row, 1) if by_batch == by_row * tensor.shape[1]:
            return tensor
    return tensor.contiguous()


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, bias: torch.Tensor | None, up: torch.Tensor | None, activation: Activation
    ) -> torch.Tensor:
        ctx.save_for_backward(x, bias, up)
        ctx.activation = activation
        ctx.bias_dtype = gradient_dtype(bias) if ctx.needs_input_grad[1] else None
        return run(FORWARD, x.device, activation, x, bias, up, None)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        x, bias, up = ctx.saved_tensors
        d_x, d_bias, _ = run(BACKWARD, x.device, ctx.activation, x, bias, up, None, d_out.contiguous(), ctx.bias_dtype)
        d_x, d_up = (d_x, None) if up is None else d_x.chunk(2, -1)
        return d_x, d_bias, d_up, None


class _GateHalves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: torch.Tensor, scales: torch.Tensor | None, activation: Activation) -> torch.Tensor:
        ctx.save_for_backward(both, scales)
        ctx.activation = activation
        x, up = both.chunk(2, -1)
        return run(FORWARD, both.device, activation, x, None, up, scales)

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[Any, ...]:
        both, scales = ctx.saved_tensors
        x, up = both.chunk(2, -1)
        d_both, _, d_scales = run(BACKWARD, both.device, ctx.activation, x, None, up, scales, d_out.contiguous(), None)
        return d_both, d_scales, None


def activate(activation: Activation, x: torch.Tensor) -> torch.Tensor:
    return F.silu(x) if activation is Activation.SILU else F.gelu(x, approximate=APPROXIMATIONS[activation])


def forward_with_torch(
    activation: Activation,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    up: torch.Tensor | None,
    scales: torch.Tensor | None,
) -> torch.Tensor:
    out = activate(activation, wide(x) if bias is None else wide(x) + bias)
    out = out if up is None else out * up
    return (out if scales is None else out * scales[:, None]).to(x.dtype)


def backward_with_torch(
    activation: Activation,
    x: torch.Tensor,
    bias: torch.Tensor | None,
    up: torch.Tensor | None,
    scales: torch.Tensor | None,
    d_out: torch.Tensor,
    bias_dtype: torch.dtype | None,
) -> tuple[torch.Tensor | None, ...]:
    """Returns the gradients of `x` and any `up` side by side, then that of `bias`, and then that of `scales`."""
    z = wide(x) if bias is None else wide(x) + bias
    d_scales = None
    if scales is not None and up is not None:
        d_scales = (d_out * activate(activation, z) * up).sum(1)
        d_out = wide(d_out) * scales[:, None]
    upstream = wide(d_out) if up is None else wide(d_out) * up
    if activation is Activation.SILU:
        opening = z.sigmoid()
        d_z = upstream * opening * (1 + z * (1 - opening))
    else:
        d_z = torch.ops.aten.gelu_backward(upstream, z, approximate=APPROXIMATIONS[activation])
    d_x = d_z if up is None else torch.cat([d_z, d_out * activate(activation, z)], -1)
    return d_x.to(x.dtype), d_z.sum_to_size(x.shape[-1]).to(bias_dtype) if bias_dtype else None, d_scales


def _cases(device: torch.device) -> list[tuple[Any, ...]]:
    """Returns Llama's gate on the halves of one tensor, an expert's, GPT-2's and BERT's. All take several strips."""
    x, up = sample(device, 0, 9, 600, dtype=torch.bfloat16).chunk(2, 1)
    plain = 3 * sample(device, 1, 9, 304, dtype=torch.float16)
    gated = [(Activation.SILU, x, None, up, scales) for scales in (None, sample(device, 4, 9))]
    return [*gated, *((each, plain, sample(device, 2, 304), None, None) for each in APPROXIMATIONS)]


def _forward_trial(forward: Function, device: torch.device) -> list[torch.Tensor]:
    return [forward(*case) for case in _cases(device)]


def _backward_trial(backward: Function, device: torch.device) -> list[torch.Tensor]:
    results = []
    for activation, x, bias, up, scales in _cases(device):
        d_out = sample(device, 3, *x.shape, dtype=x.dtype)
        results += backward(activation, x, bias, up, scales, d_out, None if bias is None else bias.dtype)
    return [result for result in results if result is not None]


FORWARD = Kernel("activation", "fastfeed.kernels.gate:forward", forward_with_torch, _forward_trial)
BACKWARD = Kernel("activation's gradient", "fastfeed.kernels.gate:backward", backward_with_torch, _backward_trial)
