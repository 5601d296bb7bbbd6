"""Compute LoRA layers that read one input, as one autograd function.

Their A matrices share one matmul, and each B's matmul adds to its output in place. Backward keeps the input once, and
N x rank values for each layer. A 4-bit weight is dequantised for each matmul, and never kept. Dropout's masks follow
from a seed, so backward makes them again.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fastfeed.backends import Backend
from fastfeed.backends.fast_paths import Function, Kernel, sample
from fastfeed.backends.operands import Branch
from fastfeed.loss.matmul import matmul
from fastfeed.models.ops.norm import dropped
from fastfeed.models.ops.running import run, wide
from fastfeed.upstream.torch import copy_all

Tensors = Sequence[torch.Tensor]
OPERANDS = 4  # tensors for each layer: weight, bias, A and B


class Adapted(NamedTuple):
    """`x @ weight.T + bias + scale * dropout(x) @ a.T @ b.T`, with a frozen weight."""

    weight: torch.Tensor  # [out, in], or its packed values if there is a `quant_state`
    bias: torch.Tensor | None
    a: torch.Tensor  # [rank, in]
    b: torch.Tensor  # [out, rank]
    scale: float
    dropout: float
    quant_state: Any


class Group(NamedTuple):
    scale: float
    dropout: float
    quant_states: list[Any]


def project(x: torch.Tensor, layers: Sequence[Adapted], dtype: torch.dtype) -> Tensors:
    """Returns each layer's output, in `dtype`. All must have the same scale and dropout rate. x: [..., in]."""
    operands: list[torch.Tensor | None] = []
    for each in layers:
        weight = each.weight if each.quant_state is not None else _as(dtype, each.weight)
        operands += weight, None if each.bias is None else _as(dtype, each.bias), each.a, each.b
    group = Group(layers[0].scale, layers[0].dropout, [each.quant_state for each in layers])
    seed = torch.randint(2**63 - 1, (1,), device=x.device) if group.dropout else None
    return _Project.apply(group, seed, _as(dtype, x).contiguous(), *operands)


def _as(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Group, seed: torch.Tensor | None, x: torch.Tensor, *operands: Any) -> Tensors:
        weights, biases, downs, ups = _by_kind(operands)
        rows = x.view(-1, x.shape[-1])
        ranks = [each.shape[0] for each in downs]
        a, bs = _cast_adapters(downs, ups, ranks, rows)
        xa = rows.new_empty((rows.shape[0], a.shape[0]))  # scale * x @ a.T
        parts = xa.split_with_sizes(ranks, 1)
        if seed is None:
            xa.addmm_(rows, a.T, beta=0, alpha=group.scale)
        else:
            for part, kept, own in zip(parts, _dropouts(rows, group, seed), a.split_with_sizes(ranks), strict=True):
                part.addmm_(kept, own.T, beta=0, alpha=group.scale)

        outputs = []
        for weight, state, bias, part, b in zip(weights, group.quant_states, biases, parts, bs, strict=True):
            output = rows.new_empty((*x.shape[:-1], b.shape[0]))  # the caller could not edit a view in place
            flat = output.view(-1, b.shape[0])
            right = _dense(weight, state, x.dtype).T
            torch.mm(rows, right, out=flat) if bias is None else torch.addmm(bias, rows, right, out=flat)
            flat.addmm_(part, b.T)
            outputs.append(output)
        ctx.save_for_backward(seed, x, xa, a, *bs, *operands)
        ctx.group = group
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: torch.Tensor) -> tuple[Any, ...]:
        group = ctx.group
        seed, x, xa, a, *rest = ctx.saved_tensors
        bs, operands = rest[: len(d_outputs)], rest[len(d_outputs) :]
        if torch.is_grad_enabled():
            return None, None, *_differentiable_gradients(group, seed, [x, *operands], d_outputs)
        _, wants_biases, wants_downs, wants_ups = _by_kind(ctx.needs_input_grad[3:])
        rows = x.view(-1, x.shape[-1])
        ranks = [each.shape[1] for each in bs]
        d_ys = [each.reshape(-1, each.shape[-1]) for each in d_outputs]

        d_xa = torch.empty_like(xa)  # the gradient of x @ a.T, without the scale
        d_parts = d_xa.split_with_sizes(ranks, 1)
        for d_part, d_y, b in zip(d_parts, d_ys, bs, strict=True):
            d_part.addmm_(d_y, b, beta=0, alpha=group.scale)
        d_downs: Sequence[torch.Tensor | None] = [None] * len(bs)
        if any(wants_downs) and seed is None:
            d_downs = _in_fp32(d_xa.T, rows).split_with_sizes(ranks)
        elif any(wants_downs):
            d_downs = list(map(_in_fp32, [each.T for each in d_parts], _dropouts(rows, group, seed)))
        gradients: list[torch.Tensor | None] = []
        for at, (d_y, part) in enumerate(zip(d_ys, xa.split_with_sizes(ranks, 1), strict=True)):
            d_bias = d_y.sum(0) if wants_biases[at] else None
            gradients += None, d_bias, d_downs[at], _in_fp32(d_y.T, part) if wants_ups[at] else None
        if not ctx.needs_input_grad[2]:
            return None, None, None, *gradients

        if seed is None:
            d_rows = torch.mm(d_xa, a, out=torch.empty_like(rows))
        else:
            d_dropped = rows.new_empty((len(bs), *rows.shape))
            for out, d_part, own in zip(d_dropped, d_parts, a.split_with_sizes(ranks), strict=True):
                torch.mm(d_part, own, out=out)
            d_rows = _dropouts(d_dropped, group, seed)
        for d_y, weight, state in zip(d_ys, operands[::OPERANDS], group.quant_states, strict=True):
            d_rows.addmm_(d_y, _dense(weight, state, x.dtype))
        return None, None, d_rows.view(x.shape), *gradients


def _by_kind(operands: Sequence[Any]) -> list[Sequence[Any]]:
    return [operands[kind::OPERANDS] for kind in range(OPERANDS)]


def _cast_adapters(downs: Tensors, ups: Tensors, ranks: list[int], rows: torch.Tensor) -> tuple[torch.Tensor, Tensors]:
    """Returns the A matrices stacked, and each B, cast to the dtype of `rows` in one launch."""
    a = rows.new_empty((sum(ranks), rows.shape[1]))
    bs = [rows.new_empty(each.shape) for each in ups]
    copy_all([*a.split_with_sizes(ranks), *bs], [*downs, *ups])
    return a, bs


def _dense(weight: torch.Tensor, quant_state: Any, dtype: torch.dtype) -> torch.Tensor:
    if quant_state is None:
        return weight
    from bitsandbytes.functional import dequantize_4bit

    if quant_state.dtype != dtype:  # the state has the dtype that the model was loaded in
        quant_state = copy.copy(quant_state)
        quant_state.dtype = dtype
    return dequantize_4bit(weight.view(-1, 1), quant_state)


def _dropouts(source: torch.Tensor, group: Group, seed: torch.Tensor) -> torch.Tensor:
    """Maps [N, D] to [layers, N, D]. Given [layers, N, D], it returns the gradient: the sum of the masked copies."""
    branch = Branch(source.dtype, None, group.dropout, seed)
    return run(DROPOUT, source.device, source, branch, len(group.quant_states))


def _in_fp32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    out = left.new_empty((left.shape[0], right.shape[1]), dtype=torch.float32)
    matmul(out, left, right, Backend.AUTO)
    return out


def _differentiable_gradients(group: Group, seed: Any, given: list[Any], d_outputs: Tensors) -> list[Any]:
    """Differentiates the same function written in plain torch, for `create_graph=True`."""
    x, *operands = given = [each.view_as(each) if each is not None and each.requires_grad else each for each in given]
    inputs = itertools.repeat(x) if seed is None else _dropouts(x.flatten(0, -2), group, seed).view(-1, *x.shape)
    outputs = [
        F.linear(x, _dense(weight, state, x.dtype), bias) + group.scale * kept @ a.to(x.dtype).T @ b.to(x.dtype).T
        for weight, bias, a, b, state, kept in zip(*_by_kind(operands), group.quant_states, inputs, strict=False)
    ]
    is_wanted = [each is not None and each.requires_grad for each in given]
    pairs = [pair for pair in zip(outputs, d_outputs, strict=True) if pair[0].requires_grad]
    wanted = list(itertools.compress(given, is_wanted))
    found = iter(torch.autograd.grad([out for out, _ in pairs], wanted, [d for _, d in pairs], create_graph=True))
    return [next(found) if wants else None for wants in is_wanted]


def _dropouts_with_torch(source: torch.Tensor, branch: Branch, copies: int) -> torch.Tensor:
    each = dropped(wide(source).expand(copies, -1, -1), branch)
    return (each.sum(0) if source.ndim == 3 else each).to(source.dtype)


def _trial(function: Function, device: torch.device) -> list[torch.Tensor]:
    """Runs each direction, on more than one strip and more than one program."""
    branch = Branch(torch.bfloat16, None, 0.25, torch.tensor([0x1234_5678_9ABC_DEF0], device=device))
    sources = sample(device, 0, 9, 304, dtype=torch.bfloat16), sample(device, 1, 3, 9, 304, dtype=torch.float16)
    return [function(source, branch, 3) for source in sources]


DROPOUT = Kernel("adapters' dropout", "fastfeed.kernels.dropout:run", _dropouts_with_torch, _trial)
