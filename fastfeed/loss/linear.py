"""The head and the loss as one registered op.

Forward already computes the gradients, unnormalised and in fp32, while each chunk of logits is at hand. Backward
only scales them. Dividing by the count any earlier would flush most fp16 entries to zero.
"""

from typing import Any

import torch

from fastfeed.loss import rows, sweep
from fastfeed.loss.targets import check_range, reduce, reduced_shapes


@torch.library.custom_op("fastfeed::linear_cross_entropy", mutates_args=())
def op(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    row_weights: torch.Tensor | None,
    wanted: list[bool],
    dtype: torch.dtype,
    budget: int | None,
    ignore_index: int,
    smoothing: float,
    z_loss: float,
    accuracy: bool,
    reduction: str,
    backend: str,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """hidden: [N, D], weight: [V, D], targets: [N]. Products run in `dtype`.

    Returns what `reduce` does, then the `wanted` gradients of `gain * sum(row_weights * losses)` with respect to
    hidden, weight and bias.
    """
    settings = rows.Settings(ignore_index, smoothing, z_loss, accuracy, reduction, backend)
    backend = rows.backend_for(backend, hidden.device, dtype)
    check_range(targets, len(weight), ignore_index, backend)
    work = sweep.Sweep(hidden, weight, bias, targets, row_weights, wanted, dtype, budget, settings)
    losses, hits, (d_hidden, d_weight, d_bias) = sweep.run(work, backend)
    return *reduce(losses, hits, targets, settings), d_hidden, d_weight, d_bias


@op.register_fake
def _shapes(*inputs: Any) -> tuple[torch.Tensor, ...]:
    hidden, weight, _, targets, _, wanted, dtype, _, *settings = inputs
    return *reduced_shapes(targets, dtype, rows.Settings(*settings)), *sweep.gradient_buffers(
        hidden, weight, dtype, wanted
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    hidden, weight, bias, targets, _, wanted, ctx.dtype, ctx.budget, *settings = inputs
    ctx.settings = rows.Settings(*settings)._replace(accuracy=False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.vocab, ctx.dtypes = weight.shape[0], [None if tensor is None else tensor.dtype for tensor in inputs[:3]]
    ctx.recompute = not any(wanted)
    ctx.save_for_backward(output[1], *((hidden, weight, bias, targets) if ctx.recompute else output[3:]))


def _backward(ctx: Any, upstream: torch.Tensor | None, *_: None) -> tuple[torch.Tensor | None, ...]:
    if upstream is None:
        return (None,) * len(ctx.needs_input_grad)
    if torch.is_grad_enabled():
        raise RuntimeError("linear_cross_entropy has no second derivative; call backward without create_graph=True")
    needed, scale, (divisor, *gradients) = list(ctx.needs_input_grad[:3]), upstream, ctx.saved_tensors
    if ctx.recompute:  # each row has an upstream gradient of its own, which forward could not know
        hidden, weight, bias, targets = gradients
        upstream = upstream.expand(targets.shape).masked_fill(targets == ctx.settings.ignore_index, 0)
        # The largest goes into `scale`, so that no loss scale can overflow a 16-bit gradient.
        scale = torch.cat([upstream.abs(), upstream.new_full((1,), torch.finfo(upstream.dtype).tiny)]).max()
        gradients = op(hidden, weight, bias, targets, upstream / scale, needed, ctx.dtype, ctx.budget, *ctx.settings)[
            3:
        ]
    scale = scale / divisor / sweep.gain(ctx.dtype, ctx.settings)
    unpadded = zip(
        (gradients[0], gradients[1][: ctx.vocab], gradients[2][: ctx.vocab]), ctx.dtypes, needed, strict=True
    )
    scaled = [(gradient * scale).to(dtype) if need else None for gradient, dtype, need in unpadded]
    return *scaled, *(None,) * (len(ctx.needs_input_grad) - 3)


op.register_autograd(_backward, setup_context=_save)
