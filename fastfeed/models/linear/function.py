"""Compute linear layers that read one input, as one autograd function.

Their outputs are columns of one tensor. The ops that read those write their gradients as columns of one tensor too, so
backward takes one matmul for the input's gradient and one for the weights'. Merged weights take one in forward as well.
Any other weight is multiplied by itself, and a 4-bit one is dequantized for each matmul and never kept.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fastfeed.models.linear import adapters, fp8, merged
from fastfeed.models.linear.adapters import Adapter, Tensors
from fastfeed.models.linear.gradients import Gradients, is_unwatched, nodes_after, weight_gradients
from fastfeed.upstream.torch import has_saved_tensors_hooks


class Layer(NamedTuple):
    """`x @ weight.T + bias`, and its adapter's term."""

    weight: torch.Tensor  # [out, in]
    bias: torch.Tensor | None
    outputs: int
    dtype: torch.dtype | None  # the one that it computes in without autocast. None if that is its input's
    is_transposed: bool = False  # whether the weight is [in, out]. Such a layer is computed alone
    quant_state: Any = None  # bitsandbytes', if the weight holds packed 4-bit values
    in_fp8: fp8.Quantized | None = None  # the weights of all the layers that are computed together
    adapter: Adapter | None = None


def project(x: torch.Tensor, layers: Sequence[Layer], dtype: torch.dtype, splits: bool) -> Tensors:
    """Returns each layer's output in `dtype`, or without `splits` one tensor that has them side by side.

    x: [..., in]. All adapters have one scale and one dropout rate.
    """
    operands = [each.weight for each in layers] + [each.bias for each in layers]
    seed = None
    if adapted := [each.adapter for each in layers if each.adapter]:
        operands += [each.a for each in adapted] + [each.b for each in adapted]
        seed = torch.randint(2**63 - 1, (1,), device=x.device) if adapted[0].dropout else None
    # A checkpoint's second forward stops once its last tensor is saved, which for a function is after its forward.
    # So under one, the matmul waits until then, and a block's last one is not repeated.
    waiting: list[Callable[[], Any]] | None = [] if has_saved_tensors_hooks() else None
    outputs = _Project.apply((layers, splits, waiting), seed, _as(dtype, x).contiguous(), *operands)
    if waiting:
        with torch.no_grad():
            waiting.pop()()
    return outputs


def _as(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


class _Project(torch.autograd.Function):
    """The operands are the weights, the biases, the adapters' A matrices and their B matrices, in that order."""

    @staticmethod
    def forward(ctx: Any, settings: Any, seed: Any, x: torch.Tensor, *operands: Any) -> Tensors:
        layers, splits, waiting = settings
        count = len(layers)
        rows = x.view(-1, x.shape[-1])
        widths = [each.outputs for each in layers]
        of_adapters: Tensors = adapters.down(_adapters_of(layers), rows, seed) if len(operands) > 2 * count else ()
        casts: Tensors = ()
        if in_fp8 := layers[0].in_fp8:
            out = fp8.multiply(rows, in_fp8.forward, _bias(layers, x), True)
            if of_adapters:
                adapters.up(of_adapters, _adapted_columns(out, layers), adds=True)
        else:
            matrices = _matrices(operands[:count])
            if matrices[0].dtype != x.dtype and layers[0].quant_state is None:
                casts = matrices = [each.to(x.dtype) for each in matrices]
            if waiting is None and len(matrices) == 1 and not of_adapters:
                out = F.linear(rows, _dense(matrices[0], layers[0], x.dtype), _bias(layers, x))
            else:
                out = rows.new_empty((rows.shape[0], sum(widths)))
                multiply = functools.partial(_multiply, out, rows, matrices, layers, of_adapters)
                multiply() if waiting is None else waiting.append(multiply)

        needs_input = of_adapters or True in ctx.needs_input_grad[3 : 3 + count]
        ctx.save_for_backward(seed, x if needs_input else None, *operands, *of_adapters, *casts)
        ctx.set_materialize_grads(False)
        ctx.layers, ctx.operands = layers, operands  # a hook for saved tensors would hand back others
        ctx.ends = len(operands), len(operands) + len(of_adapters)
        out = out.view(*x.shape[:-1], -1)
        # The caller could not edit a view in place.
        return out.unsafe_split_with_sizes(widths, -1) if splits else (out.detach(),)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Any) -> tuple[Any, ...]:
        layers = ctx.layers
        count = len(layers)
        seed, x, *saved = ctx.saved_tensors
        operands, of_adapters, casts = saved[: ctx.ends[0]], saved[ctx.ends[0] : ctx.ends[1]], saved[ctx.ends[1] :]
        _, _, wants_input, *wanted = ctx.needs_input_grad
        rows = None if x is None else x.view(-1, x.shape[-1])
        if torch.is_grad_enabled() or type(None) in map(type, d_outputs):
            return None, None, *_backward_with_torch(layers, seed, rows, operands, d_outputs)
        whole = merged.joined(d_outputs, -1)
        whole = torch.cat(d_outputs, -1) if whole is None else whole
        d_out = whole.reshape(-1, whole.shape[-1])

        summed = [each for each in itertools.compress(ctx.operands, wanted) if each.is_leaf and each.grad is not None]
        adds = bool(summed) and is_unwatched(summed, filter(None, nodes_after(ctx, 0)))
        in_fp8 = layers[0].in_fp8
        d_rows = None
        d_adapters: Gradients = ()
        adapters_lead = bool(of_adapters) and seed is None and not in_fp8
        if wants_input and in_fp8:
            d_rows = fp8.multiply(d_out if d_out.stride(1) == 1 else d_out.contiguous(), in_fp8.backward, None, False)
        elif wants_input and not adapters_lead:
            d_rows = _multiply_back(None, d_out, casts or _matrices(operands[:count]), layers)
        if of_adapters and rows is not None:
            given = _adapters_of(layers), of_adapters, rows, _adapted_columns(d_out, layers), seed
            d_rows, d_adapters = adapters.backward(*given, d_rows, wants_input, wanted[2 * count :], adds)
        if wants_input and adapters_lead:
            d_rows = _multiply_back(d_rows, d_out, casts or _matrices(operands[:count]), layers)

        gradients: Gradients = [None] * count
        if rows is not None:
            left, right = (rows.T, d_out) if layers[0].is_transposed else (d_out.T, rows)
            gradients = weight_gradients([each.weight for each in layers], wanted[:count], left, right, adds)
        d_biases: Gradients = [None] * count
        if True in wanted[count : 2 * count]:
            sums = _columns(d_out.sum(0), layers)
            d_biases = [each if wants else None for each, wants in zip(sums, wanted[count:], strict=False)]
        d_x = None if d_rows is None else d_rows.view(*whole.shape[:-1], -1)
        return None, None, d_x, *gradients, *d_biases, *d_adapters


def _bias(layers: Sequence[Layer], x: torch.Tensor) -> torch.Tensor | None:
    biases = [each.bias for each in layers if each.bias is not None]
    if not biases:
        return None
    if len(layers) == 1:
        return _as(x.dtype, biases[0])
    parts = [biases[0].new_zeros(each.outputs) if each.bias is None else each.bias for each in layers]
    return _as(x.dtype, torch.cat(parts))


def _columns(tensor: torch.Tensor, layers: Sequence[Layer]) -> Tensors:
    """Returns each layer's share of the last dimension."""
    return tensor.split_with_sizes([each.outputs for each in layers], -1) if len(layers) > 1 else [tensor]


def _adapters_of(layers: Sequence[Layer]) -> list[Adapter]:
    return [each.adapter for each in layers if each.adapter]


def _adapted_columns(matrix: torch.Tensor, layers: Sequence[Layer]) -> Tensors:
    return [part for each, part in zip(layers, _columns(matrix, layers), strict=True) if each.adapter]


def _matrices(weights: Tensors) -> Tensors:
    """Returns the weights as one matrix if they are merged, and else as they are."""
    buffer = merged.buffer_of(weights) if len(weights) > 1 else None
    return weights if buffer is None else [buffer]


def _dense(weight: torch.Tensor, layer: Layer, dtype: torch.dtype) -> torch.Tensor:
    """Returns the weight as [out, in], in `dtype`."""
    state = layer.quant_state
    if state is None:
        return _as(dtype, weight.T if layer.is_transposed else weight)
    from bitsandbytes.functional import dequantize_4bit

    if state.dtype != dtype:  # the state has the dtype that the model was loaded in
        state = copy.copy(state)
        state.dtype = dtype
    return dequantize_4bit(weight.view(-1, 1), state)


def _multiply(
    out: torch.Tensor, rows: torch.Tensor, matrices: Tensors, layers: Sequence[Layer], of_adapters: Tensors
) -> None:
    """Writes the layers' outputs. Where it can, the large matmul adds to the adapters' terms: see adapters.py."""
    bias = _bias(layers, rows)
    adapted = _adapted_columns(out, layers) if of_adapters else ()
    adapters_lead = bias is None and len(adapted) == len(layers)
    if adapters_lead:
        adapters.up(of_adapters, adapted, adds=False)
    parts = [out] if len(matrices) == 1 else _columns(out, layers)
    biases = [bias] * len(parts) if bias is None or len(parts) == 1 else _columns(bias, layers)
    for part, matrix, layer, its_bias in zip(parts, matrices, layers, biases, strict=False):
        right = _dense(matrix, layer, out.dtype).T
        start = part if adapters_lead else its_bias
        torch.mm(rows, right, out=part) if start is None else torch.addmm(start, rows, right, out=part)
        del right  # before the next is dequantized
    if adapted and not adapters_lead:
        adapters.up(of_adapters, adapted, adds=True)


def _multiply_back(d_rows: Any, d_out: torch.Tensor, matrices: Tensors, layers: Sequence[Layer]) -> torch.Tensor:
    """Returns the input's gradient, added to `d_rows` unless that is None."""
    parts = [d_out] if len(matrices) == 1 else _columns(d_out, layers)
    for part, matrix, layer in zip(parts, matrices, layers, strict=False):
        right = _dense(matrix, layer, d_out.dtype)
        d_rows = torch.mm(part, right) if d_rows is None else d_rows.addmm_(part, right)
        del right
    return d_rows


def _backward_with_torch(
    layers: Sequence[Layer], seed: Any, rows: Any, operands: Sequence[Any], d_outputs: Sequence[Any]
) -> Gradients:
    """The same gradients in ops that have gradients themselves, for `create_graph=True`. An output may have none."""
    count = len(layers)
    if len(d_outputs) < count:
        d_outputs = [None] * count if d_outputs[0] is None else _columns(d_outputs[0], layers)
    adapted = [at for at, each in enumerate(layers) if each.adapter]
    d_x: Any = None
    gradients: list[Any] = [None] * len(operands)
    for at, (layer, d_output) in enumerate(zip(layers, d_outputs, strict=True)):
        if d_output is None:
            continue
        d_out = d_output.reshape(-1, layer.outputs)
        d_rows = d_out @ _dense(operands[at], layer, d_out.dtype)
        if layer.weight.requires_grad:
            gradients[at] = rows.T @ d_out if layer.is_transposed else d_out.T @ rows
        gradients[count + at] = None if layer.bias is None else d_out.sum(0)
        if layer.adapter:
            _, _, scale, rate = layer.adapter
            place = adapted.index(at)
            of_a, of_b = 2 * count + place, 2 * count + len(adapted) + place
            a, b = operands[of_a].to(d_out.dtype), operands[of_b].to(d_out.dtype)
            mask = 1 if seed is None else adapters.dropouts(torch.ones_like(rows), rate, seed, len(adapted))[place]
            d_xa = scale * d_out @ b
            gradients[of_a] = d_xa.T @ (rows * mask)
            gradients[of_b] = scale * d_out.T @ (rows * mask @ a.T)
            d_rows = d_rows + d_xa @ a * mask
        d_rows = d_rows.view(*d_output.shape[:-1], -1)
        d_x = d_rows if d_x is None else d_x + d_rows
    return d_x, *gradients
