"""The head and the loss as one registered op.

Forward already computes the gradients, unscaled, while each chunk of logits is at hand. Backward scales them in place,
and makes dW if the plan deferred it. Dividing by the count any earlier would flush most fp16 entries to zero.
"""

from dataclasses import replace
from typing import Any

import torch

from fastfeed.backends.operands import LossOptions, Weights
from fastfeed.loss import compaction, deferred, rows, sweep
from fastfeed.loss.plan import Sweep, Wanted, plan_for, rows_for
from fastfeed.loss.sweep import Gradients
from fastfeed.loss.targets import OPTIONS_SCHEMA, Reduced, can_look, checked, reduce, reduced_shapes

SCHEMA = (
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, Tensor? class_weights, Tensor? token_weights, "
    "Tensor? entropy_weights, Tensor[] served, bool[] wanted, ScalarType dtype, SymInt? budget, SymInt? bound, "
    f"bool may_overwrite, *, {OPTIONS_SCHEMA}) -> ({', '.join(['Tensor'] * len(Reduced._fields + Gradients._fields))})"
)


def run(work: Sweep, served: list[torch.Tensor]) -> tuple[Reduced, Gradients]:
    """With `served`, the op itself looks for a lower bound on the targets."""
    tensors = work.hidden, work.weight, work.bias, work.targets, *work.weights
    settings = list(work.wanted), work.dtype, work.budget, work.bound
    may_overwrite = not torch.compiler.is_compiling()  # a compiler reuses memory by itself
    if may_overwrite and not served:
        return _named(_Eager.apply(*tensors, served, *settings, may_overwrite, work.options._asdict()))
    return _named(op(*tensors, served, *settings, may_overwrite, **work.options._asdict()))


def _named(outputs: tuple[torch.Tensor, ...]) -> tuple[Reduced, Gradients]:
    return Reduced(*outputs[: len(Reduced._fields)]), Gradients(*outputs[len(Reduced._fields) :])


def _as_sweep(inputs: tuple[Any, ...], options: dict[str, Any]) -> tuple[Sweep, list[torch.Tensor]]:
    hidden, weight, bias, targets, *weights, served, wanted, dtype, budget, bound, _ = inputs
    given = Weights(*weights), Wanted(*wanted), dtype, budget, bound, LossOptions(**options)
    return Sweep(hidden, weight, bias, targets, *given), served


@torch.library.custom_op("fastfeed::linear_cross_entropy", mutates_args=(), schema=SCHEMA)
def op(*inputs: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    work, served = _as_sweep(inputs, options)
    device = work.hidden.device
    backend = rows.backend_for(work.options, device, work.dtype)
    plan = plan_for(work)
    bound = compaction.max_unignored_targets(work.bound, work.targets, served, work.options) if served else work.bound
    targets = checked(work.targets, work.weights, len(work.weight), work.options, backend)
    work = replace(work, targets=targets, bound=bound)
    if not can_look(work.targets, backend):
        work = compaction.within_bound(work)
    size = rows_for(len(work.targets), bound, device)
    results, gradients = sweep.run(work, plan, size, backend)
    if plan.defers:
        deferred.mark_rows_in_use(gradients.logits, size)
    return *reduce(results, work.targets, work.weights, work.options), *gradients


@op.register_fake
def _shapes(*inputs: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    work, _ = _as_sweep(inputs, options)
    reduced = reduced_shapes(work.targets, work.weights, work.dtype, work.options)
    return *reduced, *sweep.gradient_buffers(work, plan_for(work))


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: tuple[torch.Tensor, ...]) -> None:
    work, served = _as_sweep(inputs, keyword_only_inputs)
    reduced, gradients = _named(output)
    constants = [] if work.options.return_entropy else [reduced.entropies]
    ctx.mark_non_differentiable(reduced.divisor, reduced.accuracy, *constants, *gradients)
    ctx.set_materialize_grads(False)
    ctx.settings = work.dtype, work.budget, work.bound, work.options._replace(return_accuracy=False)
    ctx.save_for_backward(
        reduced.divisor, work.hidden, work.weight, work.bias, work.targets, *work.weights[:2], *served
    )
    # Backward takes these over, so they are not among the saved tensors. A second backward computes them again.
    ctx.may_overwrite = inputs[-1] and type(reduced.loss) is torch.Tensor
    ctx.gradients = [gradients] if any(work.wanted) else []


def _backward(ctx: Any, *upstreams: torch.Tensor | None) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative; call backward without create_graph=True")
    upstream, _, _, of_entropies = upstreams[: len(Reduced._fields)]
    divisor, hidden, weight, bias, targets, class_weights, token_weights, *served = ctx.saved_tensors
    others = *(None,) * 4, [None] * len(served), *(None,) * 5  # for the inputs after the first three
    if upstream is None and of_entropies is None:
        return None, None, None, *others
    needed = Wanted(*ctx.needs_input_grad[:3])
    work = Sweep(hidden, weight, bias, targets, Weights(class_weights, token_weights), needed, *ctx.settings)
    if work.options.reduction != "none":
        gradients = (ctx.gradients.pop() if ctx.gradients else run(work, served)[1])._asdict()
        return *_scaled(gradients, upstream / divisor, work, ctx.may_overwrite), *others

    # Each row has an upstream gradient of its own, which forward could not know.
    one = hidden.new_ones((), dtype=rows.wide_dtype(work.dtype))
    of_losses = one.new_zeros(targets.shape) if upstream is None else upstream.contiguous()
    of_losses = of_losses if token_weights is None else of_losses * token_weights
    weights = Weights(class_weights, of_losses, None if of_entropies is None else of_entropies.contiguous())
    work = replace(work, weights=weights, options=work.options._replace(return_entropy=of_entropies is not None))
    return *_scaled(run(work, served)[1]._asdict(), one, work, ctx.may_overwrite), *others


def _scaled(
    gradients: dict[str, torch.Tensor], scale: torch.Tensor, work: Sweep, in_place: bool
) -> list[torch.Tensor | None]:
    """Those of `hidden`, `weight` and `bias`. Each buffer leaves `gradients` as it is used, so that it can be freed."""
    if work.dtype == torch.float16:
        scale = scale / sweep.gain(work.dtype, work.options)
        scale = scale * gradients["unit"] if gradients["unit"].ndim == 0 else scale

    of_rows = gradients["shares"][:, None] * scale if gradients["shares"].shape[0] else scale

    def scaled(name: str, like: torch.Tensor | None) -> torch.Tensor | None:
        if like is None or not getattr(work.wanted, name):
            return None
        gradient = gradients.pop(name)
        if name == "weight" and gradients["logits"].ndim == 2:
            kept = gradients.pop("logits"), work.hidden, gradients["rows"]
            return deferred.weight_gradient(*kept, of_rows, like.dtype, work.options.backend)[: like.shape[0]]
        gradient = gradient[: like.shape[0]]
        factor = of_rows if name == "hidden" else scale
        if not in_place:
            return (gradient * factor).to(like.dtype)
        if gradient.dtype == like.dtype:
            return gradient.mul_(factor)
        return torch.mul(gradient, factor, out=gradient.new_empty(like.shape, dtype=like.dtype))

    return [scaled("hidden", work.hidden), scaled("weight", work.weight), scaled("bias", work.bias)]


op.register_autograd(_backward, setup_context=_save)


class _Eager(torch.autograd.Function):
    """The op with the same gradient, less the time that torch takes to search a registered op's lists for tensors."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        *inputs, options = arguments
        output = op(*inputs, **options)
        _save(ctx, tuple(inputs), options, output)
        return output

    @staticmethod
    def backward(ctx: Any, *upstreams: torch.Tensor | None) -> tuple[Any, ...]:
        return *_backward(ctx, *upstreams)[:3], *(None,) * 11
