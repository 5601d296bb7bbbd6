"""The output layer (the *head*) and the loss as one registered op.

Forward already computes the gradients, unscaled, while each chunk of logits is at hand. Backward scales them in place,
and makes dW if the plan deferred it. Dividing by the count any earlier would flush most fp16 entries to zero.
"""

from dataclasses import replace
from typing import Any

import torch

from fastfeed.backends.operands import LossOptions, Weights
from fastfeed.loss import chunks, rows
from fastfeed.loss.chunks import Gradients
from fastfeed.loss.matmul import matmul
from fastfeed.loss.plan import ROW_ALIGN, LossInputs, Wanted, plan_for, round_up, rows_for
from fastfeed.loss.targets import (
    OPTIONS_SCHEMA,
    Reduced,
    checked,
    max_unignored_targets,
    reduce,
    reduced_shapes,
    within_bound,
)

# An attribute of the kept gradient's storage, which in a compiled graph has room for every row. The other rows hold 0,
# so losing the attribute costs only time.
ROWS_IN_USE = "_fastfeed_rows_in_use"

SCHEMA = (
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, Tensor? class_weights, Tensor? token_weights, "
    "Tensor? entropy_weights, Tensor[] served, bool[] wanted, ScalarType dtype, SymInt? budget, SymInt? bound, "
    f"bool may_overwrite, *, {OPTIONS_SCHEMA}) -> ({', '.join(['Tensor'] * len(Reduced._fields + Gradients._fields))})"
)


def run(call: LossInputs, served: list[torch.Tensor]) -> tuple[Reduced, Gradients]:
    """Given `served`, the op reads their hints when it runs, and so may find a tighter bound on the targets."""
    tensors = call.hidden, call.weight, call.bias, call.targets, *call.weights
    settings = list(call.wanted), call.dtype, call.budget, call.bound
    may_overwrite = not torch.compiler.is_compiling()  # a compiler reuses memory by itself
    if may_overwrite and not served:
        return _named(_Eager.apply(*tensors, served, *settings, may_overwrite, call.options._asdict()))
    return _named(op(*tensors, served, *settings, may_overwrite, **call.options._asdict()))


def _named(outputs: tuple[torch.Tensor, ...]) -> tuple[Reduced, Gradients]:
    return Reduced(*outputs[: len(Reduced._fields)]), Gradients(*outputs[len(Reduced._fields) :])


def _unpacked(inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[LossInputs, list[torch.Tensor]]:
    hidden, weight, bias, targets, *weights, served, wanted, dtype, budget, bound, _ = inputs
    given = Weights(*weights), Wanted(*wanted), dtype, budget, bound, LossOptions(**options)
    return LossInputs(hidden, weight, bias, targets, *given), served


@torch.library.custom_op("fastfeed::linear_cross_entropy", mutates_args=(), schema=SCHEMA)
def op(*inputs: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    call, served = _unpacked(inputs, options)
    device = call.hidden.device
    backend = rows.backend_for(call.options, device, call.dtype)
    plan = plan_for(call)
    bound = max_unignored_targets(call.bound, call.targets, served, call.options) if served else call.bound
    targets = checked(call.targets, call.weights, len(call.weight), call.options, backend)
    call = replace(call, targets=within_bound(targets, bound, call.options, backend), bound=bound)
    size = rows_for(len(call.targets), bound, device)
    results, gradients = chunks.run(call, plan, size, backend)
    if plan.defers:
        setattr(gradients.logits.untyped_storage(), ROWS_IN_USE, size)
    return *reduce(results, call.targets, call.weights, call.options), *gradients


@op.register_fake
def _shapes(*inputs: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    call, _ = _unpacked(inputs, options)
    reduced = reduced_shapes(call.targets, call.weights, call.dtype, call.options)
    return *reduced, *chunks.gradient_buffers(call, plan_for(call))


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: tuple[torch.Tensor, ...]) -> None:
    call, served = _unpacked(inputs, keyword_only_inputs)
    reduced, gradients = _named(output)
    constants = [] if call.options.return_entropy else [reduced.entropies]
    ctx.mark_non_differentiable(reduced.divisor, reduced.accuracy, *constants, *gradients)
    ctx.set_materialize_grads(False)
    ctx.settings = call.dtype, call.budget, call.bound, call.options._replace(return_accuracy=False)
    ctx.save_for_backward(
        reduced.divisor, call.hidden, call.weight, call.bias, call.targets, *call.weights[:2], *served
    )
    # Backward takes these over, so they are not among the saved tensors. A second backward computes them again.
    ctx.may_overwrite = inputs[-1] and type(reduced.loss) is torch.Tensor
    ctx.gradients = [gradients] if any(call.wanted) else []


def _backward(ctx: Any, *upstreams: torch.Tensor | None) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative; call backward without create_graph=True")
    upstream, _, _, of_entropies = upstreams[: len(Reduced._fields)]
    divisor, hidden, weight, bias, targets, class_weights, token_weights, *served = ctx.saved_tensors
    others = *(None,) * 4, [None] * len(served), *(None,) * 5  # for the inputs after the first three
    if upstream is None and of_entropies is None:
        return None, None, None, *others
    needed = Wanted(*ctx.needs_input_grad[:3])
    call = LossInputs(hidden, weight, bias, targets, Weights(class_weights, token_weights), needed, *ctx.settings)
    if call.options.reduction != "none":
        gradients = (ctx.gradients.pop() if ctx.gradients else run(call, served)[1])._asdict()
        return *_scaled(gradients, upstream / divisor, call, ctx.may_overwrite), *others

    # Each row has an upstream gradient of its own, which forward could not know.
    one = hidden.new_ones((), dtype=rows.wide_dtype(call.dtype))
    of_losses = one.new_zeros(targets.shape) if upstream is None else upstream.contiguous()
    of_losses = of_losses if token_weights is None else of_losses * token_weights
    weights = Weights(class_weights, of_losses, None if of_entropies is None else of_entropies.contiguous())
    call = replace(call, weights=weights, options=call.options._replace(return_entropy=of_entropies is not None))
    return *_scaled(run(call, served)[1]._asdict(), one, call, ctx.may_overwrite), *others


def _scaled(
    gradients: dict[str, torch.Tensor], scale: torch.Tensor, call: LossInputs, in_place: bool
) -> list[torch.Tensor | None]:
    """Returns the gradients of `hidden`, `weight` and `bias`. Each buffer is popped as it is used, to free it."""
    if call.dtype == torch.float16:
        scale = scale / chunks.gain(call.dtype, call.options)
        scale = scale * gradients["unit"] if gradients["unit"].ndim == 0 else scale

    of_rows = gradients["shares"][:, None] * scale if gradients["shares"].shape[0] else scale

    def scaled(name: str, like: torch.Tensor | None) -> torch.Tensor | None:
        if like is None or not getattr(call.wanted, name):
            return None
        gradient = gradients.pop(name)
        if name == "weight" and gradients["logits"].ndim == 2:
            kept = gradients.pop("logits"), call.hidden, gradients["rows"]
            return weight_gradient(*kept, of_rows, like.dtype, call.options.backend)[: like.shape[0]]
        gradient = gradient[: like.shape[0]]
        factor = of_rows if name == "hidden" else scale
        if not in_place:
            return (gradient * factor).to(like.dtype)
        if gradient.dtype == like.dtype:
            return gradient.mul_(factor)
        return torch.mul(gradient, factor, out=gradient.new_empty(like.shape, dtype=like.dtype))

    return [scaled("hidden", call.hidden), scaled("weight", call.weight), scaled("bias", call.bias)]


op.register_autograd(_backward, setup_context=_save)


class _Eager(torch.autograd.Function):
    """The same op and gradient, without the host time that torch spends searching an op's lists for tensors."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        *inputs, options = arguments
        output = op(*inputs, **options)
        _save(ctx, tuple(inputs), options, output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstreams: torch.Tensor | None) -> tuple[Any, ...]:
        return *_backward(ctx, *upstreams)[:3], *(None,) * 11


@torch.library.custom_op("fastfeed::linear_weight_gradient", mutates_args=())
def weight_gradient(
    logits: torch.Tensor,
    hidden: torch.Tensor,
    chosen: torch.Tensor,
    scale: torch.Tensor,
    dtype: torch.dtype,
    backend: str,
) -> torch.Tensor:
    """Computes dW in backward, as `logits.T @ (scale * hidden)[chosen]`. `scale` is one number, or [N, 1].

    `logits` is the gradient of the only chunk, which forward kept. So dW is written once, in the weight's own dtype.
    """
    used = getattr(logits.untyped_storage(), ROWS_IN_USE, len(logits))
    in_order = used == len(hidden) and hasattr(logits.untyped_storage(), ROWS_IN_USE)
    depth = hidden.shape[1]
    out_dtype = dtype if dtype == logits.dtype else rows.wide_dtype(logits.dtype)
    out = logits.new_empty((logits.shape[1], depth), dtype=out_dtype)
    resolved = rows.backend_for(LossOptions(backend=backend), out.device, logits.dtype)

    def multiply(columns: slice) -> None:
        part = hidden[:, columns]
        scaled = torch.mul(part, scale.reshape(-1, 1), out=part.new_empty(part.shape, dtype=logits.dtype))
        matmul(out[:, columns], logits[:used].T, scaled if in_order else scaled[chosen[:used]], resolved)

    # With few rows and a 16-bit dW, a whole scaled copy of `hidden` would raise the peak above plain torch's.
    step = round_up(depth // 2, ROW_ALIGN) if out.itemsize == 2 and 0 < 2 * used < depth else depth
    for start in range(0, depth, step):
        multiply(slice(start, start + step))
    return out.to(dtype)


@weight_gradient.register_fake
def _(
    logits: torch.Tensor, hidden: torch.Tensor, chosen: Any, scale: Any, dtype: torch.dtype, backend: str
) -> torch.Tensor:
    return logits.new_empty((logits.shape[1], hidden.shape[1]), dtype=dtype)
