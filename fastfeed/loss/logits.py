"""Cross-entropy on logits that already exist. It saves only them for backward: no fp32 copy, no log-softmax."""

from typing import Any

import torch

from fastfeed.loss import rows
from fastfeed.loss.targets import check_range, divisor, reduce


@torch.library.custom_op("fastfeed::cross_entropy", mutates_args=())
def op(
    logits: torch.Tensor,
    targets: torch.Tensor,
    row_weights: torch.Tensor | None,
    ignore_index: int,
    smoothing: float,
    reduction: str,
    backend: str,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """logits: [N, V], targets: [N].

    Returns the loss, its divisor and, given `row_weights`, the gradient of `sum(row_weights * losses)`.
    """
    backend = rows.backend_for(backend, logits.device, logits.dtype)
    check_range(targets, logits.shape[1], ignore_index, backend)
    losses = logits.new_empty(len(logits), dtype=rows.wide_dtype(logits.dtype))
    gradient = logits.new_empty((0,) if row_weights is None else logits.shape)
    step = rows.Rows(
        logits.contiguous(),
        logits.shape[1],
        targets.contiguous(),
        losses,
        ignore_index,
        smoothing,
        gradient=None if row_weights is None else gradient,
        weights=None if row_weights is None else row_weights.contiguous(),
    )
    rows.run(step, backend)
    count = divisor(targets, ignore_index, reduction)
    return reduce(losses, count, reduction), count, gradient


@op.register_fake
def _shapes(*inputs: Any) -> tuple[torch.Tensor, ...]:
    logits, targets, row_weights, _, _, reduction, _ = inputs
    loss = logits.new_empty(targets.shape if reduction == "none" else (), dtype=rows.wide_dtype(logits.dtype))
    return loss, targets.new_empty(()), logits.new_empty((0,) if row_weights is None else logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    logits, targets, _, *ctx.options = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(logits, targets, output[1])


def _backward(ctx: Any, upstream: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("cross_entropy has no second derivative; call backward without create_graph=True")
    logits, targets, count = ctx.saved_tensors
    gradient = op(logits, targets, (upstream / count).expand(targets.shape), *ctx.options)[2]
    return gradient, *(None,) * (len(ctx.needs_input_grad) - 1)


op.register_autograd(_backward, setup_context=_save)
