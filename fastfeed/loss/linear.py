"""The head and the loss as one registered op.

Forward already computes the gradients, unnormalised and in fp32, while each chunk of logits is at hand. Backward
only scales them. Dividing by the count any earlier would flush most fp16 entries to zero.
"""

from typing import Any

import torch

from fastfeed.backends.operands import LossOptions
from fastfeed.loss import rows, sweep
from fastfeed.loss.options import OPTIONS_SCHEMA
from fastfeed.loss.sweep import Gradients, Sweep, Wanted
from fastfeed.loss.targets import Reduced, check_range, reduce, reduced_shapes

SCHEMA = (
    "(Tensor hidden, Tensor weight, Tensor? bias, Tensor targets, Tensor? row_weights, bool[] wanted, "
    f"ScalarType dtype, SymInt? budget, *, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def run(work: Sweep) -> tuple[Reduced, Gradients]:
    """The loss, and the `wanted` gradients of `gain * sum(row_weights * losses)`."""
    tensors = work.hidden, work.weight, work.bias, work.targets, work.row_weights
    return _named(op(*tensors, list(work.wanted), work.dtype, work.budget, **work.options._asdict()))


def _named(outputs: tuple[torch.Tensor, ...]) -> tuple[Reduced, Gradients]:
    return Reduced(*outputs[:3]), Gradients(*outputs[3:])


def _as_sweep(inputs: tuple[Any, ...], options: dict[str, Any]) -> Sweep:
    hidden, weight, bias, targets, row_weights, wanted, dtype, budget = inputs
    return Sweep(hidden, weight, bias, targets, row_weights, Wanted(*wanted), dtype, budget, LossOptions(**options))


@torch.library.custom_op("fastfeed::linear_cross_entropy", mutates_args=(), schema=SCHEMA)
def op(*inputs: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    work = _as_sweep(inputs, options)
    backend = rows.backend_for(work.options, work.hidden.device, work.dtype)
    check_range(work.targets, len(work.weight), work.options.ignore_index, backend)
    losses, hits, gradients = sweep.run(work, backend)
    return *reduce(losses, hits, work.targets, work.options), *gradients


@op.register_fake
def _shapes(*inputs: Any, **options: Any) -> tuple[torch.Tensor, ...]:
    work = _as_sweep(inputs, options)
    return *reduced_shapes(work.targets, work.dtype, work.options), *sweep.gradient_buffers(work)


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: tuple[torch.Tensor, ...]) -> None:
    work = _as_sweep(inputs, keyword_only_inputs)
    reduced, gradients = _named(output)
    ctx.mark_non_differentiable(reduced.divisor, reduced.accuracy, *gradients)
    ctx.set_materialize_grads(False)
    ctx.options = work.options._replace(return_accuracy=False)
    ctx.dtype = work.dtype
    ctx.budget = work.budget
    ctx.vocab = work.weight.shape[0]
    ctx.input_dtypes = [None if tensor is None else tensor.dtype for tensor in (work.hidden, work.weight, work.bias)]
    ctx.recompute = not any(work.wanted)
    if ctx.recompute:
        ctx.save_for_backward(reduced.divisor, work.hidden, work.weight, work.bias, work.targets)
    else:
        ctx.save_for_backward(reduced.divisor, *gradients)


def _backward(ctx: Any, upstream: torch.Tensor | None, *_: None) -> tuple[torch.Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(ctx.needs_input_grad)
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative; call backward without create_graph=True")
    needed = Wanted(*ctx.needs_input_grad[:3])
    divisor, *saved = ctx.saved_tensors
    if ctx.recompute:  # each row has an upstream gradient of its own, which forward could not know
        hidden, weight, bias, targets = saved
        upstream = upstream.expand(targets.shape).masked_fill(targets == ctx.options.ignore_index, 0)
        # The largest goes into `scale`, so that no loss scale can overflow a 16-bit gradient.
        scale = torch.cat([upstream.abs(), upstream.new_full((1,), torch.finfo(upstream.dtype).tiny)]).max()
        again = Sweep(hidden, weight, bias, targets, upstream / scale, needed, ctx.dtype, ctx.budget, ctx.options)
        gradients = run(again)[1]
    else:
        scale = upstream
        gradients = Gradients(*saved)
    scale = scale / divisor / sweep.gain(ctx.dtype, ctx.options)
    unpadded = gradients.hidden, gradients.weight[: ctx.vocab], gradients.bias[: ctx.vocab]
    scaled = [
        (gradient * scale).to(dtype) if is_needed else None
        for gradient, dtype, is_needed in zip(unpadded, ctx.input_dtypes, needed, strict=True)
    ]
    return *scaled, *(None,) * (len(ctx.needs_input_grad) - len(scaled))


op.register_autograd(_backward, setup_context=_save)
