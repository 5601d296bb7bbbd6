"""The functions that a rewritten forward calls.

Each runs a kernel if it knows the layers and tensors that it is given, and otherwise does what the original lines did.
"""

import functools
import math
import sys
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fastfeed.backends.operands import Activation, Norm
from fastfeed.models.layers import linear, recognition, rewriting
from fastfeed.models.layers.binding import bound, count
from fastfeed.models.layers.linear import project
from fastfeed.models.layers.linear import project_together as project_together
from fastfeed.models.layers.patterns import DEFERS, Part
from fastfeed.models.layers.recognition import NormKind
from fastfeed.models.ops import gate, norm, rotary, running
from fastfeed.models.traits import unmodified_forward
from fastfeed.upstream.torch import CHILDREN


class PendingOutput(NamedTuple):
    """A layer's output before its last bias and dropout. Only the residual add that follows ever sees one."""

    values: Any
    bias: torch.Tensor | None = None
    dropout: float = 0.0

    def finished(self) -> Any:
        values = self.values if self.bias is None else self.values + self.bias.to(self.values.dtype)
        return F.dropout(values, self.dropout) if self.dropout else values


class PendingResidual:
    """`stream + output`, held back until it is known whether a norm follows."""

    def __init__(self, stream: Any, output: Any) -> None:
        self.stream = stream
        self.output = output if isinstance(output, PendingOutput) else PendingOutput(output)

    def fits_kernel(self) -> bool:
        values, bias, _ = self.output
        if not running.takes(norm.FORWARD, self.stream, values, bias) or values.shape != self.stream.shape:
            return False
        return values.shape[-1] <= (norm.WIDEST if bias is None else norm.WIDEST_WITH_BIASES)


@functools.cache
def rewritten(forward: Any) -> rewriting.Rewriting | None:
    """Returns the version of a layer's forward that calls these steps, if it can be rewritten."""
    return rewriting.of(forward, sys.modules[__name__])


def rewriting_of(layer: torch.nn.Module) -> rewriting.Rewriting | None:
    return rewritten(unmodified_forward(layer))


def enter(layer: Any, stream: Any, reader: Any = None, keyword: str | None = None) -> tuple[Any, Any]:
    """Starts a residual branch, and returns `(stream, layer(stream))`. `stream` may be a pending sum.

    `reader`, if given, is the only layer that gets the norm's result: as its first argument, or as `keyword`.
    """
    output: tuple[Any, ...] = ()
    if isinstance(stream, PendingResidual):
        if stream.fits_kernel() and stream.stream.dtype in (torch.float32, stream.output.values.dtype):
            stream, output = stream.stream, stream.output
        else:
            stream = apply_pending_residual(stream)
    if form := norm_for(bound(recognition.norm_kind, layer), layer, stream):
        dtype = running.autocast_dtype(stream)
        if dtype and dtype != form.dtype and _only_projects(reader, keyword):  # each projection would cast it
            form = Norm(form.weight, form.bias, form.eps, form.centres, form.offset, dtype)
        return add_norm(stream, form, *output)
    stream = apply_pending_residual(PendingResidual(stream, output)) if output else stream
    return stream, layer(stream)


def _only_projects(layer: Any, keyword: str | None) -> bool:
    """Whether the layer gives this argument to linear layers and to nothing else."""
    found = bound(rewriting_of, layer)
    if found is None or not found.projections or keyword not in (None, found.first_argument):
        return False
    children = layer.__dict__[CHILDREN]
    for name in found.projections:
        child = children.get(name) or getattr(layer, name, None)  # the first is the quicker
        if child is not None and not linear.only_multiplies(child):
            return False
    return True


def call_deferring(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a layer whose first result goes only to a residual add, so that it may return a `PendingOutput`."""
    found = bound(rewriting_of, layer)
    if found and found.is_branch:
        return found.forward(layer, *args, **kwargs, **{DEFERS: True})
    return layer(*args, **kwargs)


def tail(projection: Any, dropout: Any, x: Any, defers: bool) -> Any:
    """Returns `dropout(projection(x))`, or with `defers` perhaps a `PendingOutput` in its place."""
    if not defers or (rate := linear.dropout_rate(dropout)) is None:
        return dropout(project(projection, x))
    return PendingOutput(*linear.project_without_bias(projection, x), rate)


def apply_pending_residual(stream: Any) -> Any:
    """Computes a pending sum that no norm follows. Any other value is returned as it is."""
    if not isinstance(stream, PendingResidual):
        return stream
    if (stream.output.bias is not None or stream.output.dropout) and stream.fits_kernel():
        return add_norm(stream.stream, None, *stream.output)[0]
    return stream.stream + stream.output.finished()


def added_and_normed(projection: Any, dropout: Any, layer: Any, x: Any, stream: Any) -> Any:
    """Returns `layer(dropout(projection(x)) + stream)`, as a branch of BERT ends."""
    return enter(layer, PendingResidual(stream, tail(projection, dropout, x, True)))[1]


def norm_for(kind: NormKind | None, layer: Any, x: Any) -> Norm | None:
    """Returns the kernel's operands for `layer(x)`, or None if the kernel cannot compute it."""
    form = kind.operands(layer, x) if kind and type(x) in running.PLAIN else None
    if form is None or not running.takes(norm.FORWARD, x, form.weight, form.bias):
        return None
    widest = norm.WIDEST_WITH_BIASES if form.centres else norm.WIDEST
    return form if x.shape[-1] == form.weight.shape[0] <= widest else None


def add_norm(stream: torch.Tensor, form: Norm | None, *output: Any) -> tuple[Any, Any]:
    """Runs the norm kernel, and counts the parts that it took over."""
    if output:
        count(Part.ADD)
    if form:
        count(Part.LAYER_NORM if form.centres else Part.RMS_NORM)
    return norm.add_norm(stream, form, *output)


def gated_norm(layer: Any, x: Any, opening: Any) -> torch.Tensor | None:
    """Returns `layer(x, opening)` if that is `norm(x) * silu(opening)` and the kernels can compute it."""
    form = norm_for(recognition.gated_norm_kind(layer), layer, x)
    if not form or opening is None or not running.takes(gate.FORWARD, x, opening):
        return None
    if (opening.shape, opening.dtype, form.dtype) != (x.shape, x.dtype, x.dtype):
        return None
    count(Part.ACTIVATION)
    return gate.gate(Activation.SILU, opening, None, add_norm(x, form)[1])


def gated(layer: Any, x: Any, up: Any) -> Any:
    """Returns `layer(x) * up`."""
    activation = bound(recognition.activation_kind, layer)
    if activation and running.takes(gate.FORWARD, x, up) and (x.shape, x.dtype) == (up.shape, up.dtype):
        count(Part.ACTIVATION)
        return gate.gate(activation, x, None, up)
    return layer(x) * up


def projected_and_gated(layer: Any, x: Any, *projections: Any) -> Any:
    """Returns `layer(projections[0](x)) * projections[1](x)`, with one tensor between the matmul and the gate."""
    activation = bound(recognition.activation_kind, layer)
    if not (together := linear.read_together(x, projections)):
        return gated(layer, *[project(each, x) for each in projections])
    opening, up = together.layers
    if not (activation and opening.outputs == up.outputs and running.is_trusted(gate.FORWARD, x.device)):
        return gated(layer, *[each.contiguous() for each in together.run(x, splits=True)])
    count(Part.ACTIVATION)
    return gate.gate_halves(activation, together.run(x))


def activated(projection: Any, layer: Any, x: Any) -> Any:
    """Returns `layer(projection(x))`."""
    if not (activation := bound(recognition.activation_kind, layer)):
        return layer(project(projection, x))
    values, bias = linear.project_without_bias(projection, x)
    if bias is not None and running.takes(gate.FORWARD, values, bias):
        count(Part.ACTIVATION)
        return gate.gate(activation, values, bias, None)
    return layer(PendingOutput(values, bias).finished())


def rotated(function: Any, query: Any, key: Any, cos: Any, sin: Any) -> Any:
    """Returns `function(query, key, cos, sin)`. Under autocast it has autocast's dtype, which attention casts to."""
    if dtype := _rotation_dtype(function, (query, key), cos, sin):
        count(Part.ROTATION)
        return rotary.rotate((query, key), cos, sin, (), dtype)
    return function(query, key, cos, sin)


def rotated_alone(function: Any, x: Any, cos: Any, sin: Any, *norms: Any) -> Any:
    """Returns `function(x, cos, sin, unsqueeze_dim=2)`, after any norm in `norms`. x: [B, T, heads, D]."""
    forms = _head_norms(norms, x)
    if norms and not forms:
        return rotated_alone(function, norms[0](x), cos, sin)
    by_head: Any = (x.transpose(1, 2),) if type(x) in running.PLAIN and x.ndim == 4 else (None,)
    if not (dtype := _rotation_dtype(function, by_head, cos, sin, forms[0].dtype if forms else None)):
        return function(norms[0](x) if norms else x, cos, sin, unsqueeze_dim=2)
    _count_rotation(forms)
    return rotary.rotate(by_head, cos, sin, forms, dtype)[0].transpose(1, 2)


def heads(function: Any, query: Any, key: Any, value: Any, cos: Any, sin: Any, *norms: Any, by_token: bool) -> Any:
    """Returns the three, after any `norms` of the first two and then `function(query, key, cos, sin)`.

    With `by_token`, the norms were called before the heads and the tokens were transposed.
    """
    forms = _head_norms(norms, query)
    dtype = _rotation_dtype(function, (query, key), cos, sin, forms[0].dtype) if forms else None
    if norms and not dtype:
        forms = []
        turn = (lambda x: x.transpose(1, 2)) if by_token else (lambda x: x)
        query, key = turn(norms[0](turn(query))), turn(norms[1](turn(key)))
    if not (dtype := dtype or _rotation_dtype(function, (query, key), cos, sin)):
        return *function(query, key, cos, sin), value
    _count_rotation(forms)
    is_beside = type(value) in running.PLAIN and value.untyped_storage() is key.untyped_storage()
    if is_beside and rotary.is_like(query, value):  # so all three are columns of one matmul
        return rotary.rotate((query, key, value), cos, sin, forms, dtype)
    return *rotary.rotate((query, key), cos, sin, forms, dtype), value


def projected_heads(
    function: Any, x: Any, shape: Any, projections: tuple[Any, ...], cos: Any, sin: Any, *norms: Any, by_token: bool
) -> Any:
    """Returns `heads` of each `projection(x).view(shape).transpose(1, 2)`, with one tensor between the two kernels."""
    if not (together := linear.read_together(x, projections)):
        outputs = [project(each, x) for each in projections]
    else:
        whole, widths = together.run(x), [each.outputs for each in together.layers]
        if len(shape) == 4 and shape == (*x.shape[:-1], -1, shape[3]) and math.gcd(*widths) % shape[3] == 0:
            by_head = whole.view(shape).transpose(1, 2)
            forms = _head_norms(norms, by_head)
            dtype = _rotation_dtype(function, (by_head, by_head), cos, sin, forms[0].dtype if forms else None)
            if dtype and len(forms) == len(norms):
                _count_rotation(forms)
                return rotary.rotate_together(by_head, [each // shape[3] for each in widths], cos, sin, forms, dtype)
        outputs = whole.unsafe_split_with_sizes(widths, -1)
    query, key, value = (each.reshape(shape).transpose(1, 2) for each in outputs)
    return heads(function, query, key, value, cos, sin, *norms, by_token=by_token)


def _count_rotation(norms: list[Norm]) -> None:
    count(Part.ROTATION)
    for _ in norms:
        count(Part.RMS_NORM)


def _head_norms(layers: tuple[Any, ...], query: Any) -> list[Norm]:
    """Returns the kernel's operands for these layers, or none unless they are RMS norms of one kind over each head."""
    kinds = [bound(recognition.norm_kind, layer) for layer in layers]
    if not kinds or kinds[0] != kinds[-1] or not kinds[0] or kinds[0].centres:
        return []
    forms = [form for layer in layers if (form := norm_for(kinds[0], layer, query))]
    return forms if len(forms) == len(layers) and forms[0].dtype == forms[-1].dtype else []


def _rotation_dtype(
    function: Any, rotating: tuple[Any, ...], cos: Any, sin: Any, normed: torch.dtype | None = None
) -> torch.dtype | None:
    """Returns the dtype of the rotated heads, or None if the kernel cannot rotate them. A norm may change theirs."""
    query = rotating[0]
    if not running.takes(rotary.FORWARD, *rotating, cos, sin) or not rotary.takes_shapes(query, rotating[-1], cos, sin):
        return None
    if isinstance(function, torch.nn.Module) and not bound(callable, function):  # it has a hook
        return None
    if not recognition.is_rotation(function, query.shape[-1], len(rotating) == 1):
        return None
    return running.autocast_dtype(query) or (cos.dtype if (normed or query.dtype) == cos.dtype == sin.dtype else None)
