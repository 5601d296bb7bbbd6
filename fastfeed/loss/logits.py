"""Cross-entropy on logits that already exist. It saves only them for backward: no fp32 copy, no log-softmax."""

from typing import Any

import torch

from fastfeed.loss import rows
from fastfeed.loss.targets import check_range, reduce, reduced_shapes, row_buffers


@torch.library.custom_op("fastfeed::cross_entropy", mutates_args=())
def op(
    logits: torch.Tensor,
    targets: torch.Tensor,
    row_weights: torch.Tensor | None,
    ignore_index: int,
    smoothing: float,
    z_loss: float,
    accuracy: bool,
    reduction: str,
    backend: str,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """logits: [N, V], targets: [N].

    Returns what `reduce` does and, given `row_weights`, the gradient of `sum(row_weights * losses)`.
    """
    settings = rows.Settings(ignore_index, smoothing, z_loss, accuracy, reduction, backend)
    backend = rows.backend_for(backend, logits.device, logits.dtype)
    check_range(targets, logits.shape[1], ignore_index, backend)
    losses, hits = row_buffers(logits, logits.dtype, settings)
    gradient = logits.new_empty((0,) if row_weights is None else logits.shape)
    step = rows.Rows(
        logits.contiguous(),
        logits.shape[1],
        targets.contiguous(),
        losses,
        settings,
        gradient=None if row_weights is None else gradient,
        weights=None if row_weights is None else row_weights.contiguous(),
        hits=hits,
    )
    rows.run(step, backend)
    return *reduce(losses, hits, targets, settings), gradient


@op.register_fake
def _shapes(logits: torch.Tensor, targets: torch.Tensor, row_weights: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    gradient = logits.new_empty((0,) if row_weights is None else logits.shape)
    return *reduced_shapes(targets, logits.dtype, rows.Settings(*settings)), gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    logits, targets, _, *settings = inputs
    ctx.settings = rows.Settings(*settings)._replace(accuracy=False)
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(logits, targets, output[1])


def _backward(ctx: Any, upstream: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("cross_entropy has no second derivative; call backward without create_graph=True")
    logits, targets, divisor = ctx.saved_tensors
    gradient = op(logits, targets, (upstream / divisor).expand(targets.shape), *ctx.settings)[-1]
    return gradient, *(None,) * (len(ctx.needs_input_grad) - 1)


op.register_autograd(_backward, setup_context=_save)
