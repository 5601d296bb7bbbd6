"""Cross-entropy on logits that already exist. It saves only them for backward: no fp32 copy, no log-softmax."""

from typing import Any

import torch

from fastfeed.backends.operands import LossOptions, Rows
from fastfeed.loss import rows
from fastfeed.loss.options import OPTIONS_SCHEMA
from fastfeed.loss.targets import Reduced, check_range, reduce, reduced_shapes, row_buffers

SCHEMA = (
    f"(Tensor logits, Tensor targets, Tensor? row_weights, *, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)"
)


def run(
    logits: torch.Tensor, targets: torch.Tensor, row_weights: torch.Tensor | None, options: LossOptions
) -> tuple[Reduced, torch.Tensor]:
    """logits: [N, V], targets: [N]. The loss and, given `row_weights`, the gradient of `sum(row_weights * losses)`."""
    *reduced, gradient = op(logits, targets, row_weights, **options._asdict())
    return Reduced(*reduced), gradient


@torch.library.custom_op("fastfeed::cross_entropy", mutates_args=(), schema=SCHEMA)
def op(
    logits: torch.Tensor, targets: torch.Tensor, row_weights: torch.Tensor | None, **given: Any
) -> tuple[torch.Tensor, ...]:
    options = LossOptions(**given)
    backend = rows.backend_for(options, logits.device, logits.dtype)
    check_range(targets, logits.shape[1], options.ignore_index, backend)
    losses, hits = row_buffers(logits, logits.dtype, options)
    gradient = logits.new_empty((0,) if row_weights is None else logits.shape)
    step = Rows(
        logits.contiguous(),
        logits.shape[1],
        targets.contiguous(),
        losses,
        options,
        gradient=None if row_weights is None else gradient,
        weights=None if row_weights is None else row_weights.contiguous(),
        hits=hits,
    )
    rows.run(step, backend)
    return *reduce(losses, hits, targets, options), gradient


@op.register_fake
def _shapes(logits: torch.Tensor, targets: torch.Tensor, row_weights: Any, **given: Any) -> tuple[torch.Tensor, ...]:
    gradient = logits.new_empty((0,) if row_weights is None else logits.shape)
    return *reduced_shapes(targets, logits.dtype, LossOptions(**given)), gradient


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: tuple[torch.Tensor, ...]) -> None:
    logits, targets, _ = inputs
    _, divisor, accuracy, gradient = output
    ctx.options = LossOptions(**keyword_only_inputs)._replace(return_accuracy=False)
    ctx.mark_non_differentiable(divisor, accuracy, gradient)
    ctx.save_for_backward(logits, targets, divisor)


def _backward(ctx: Any, upstream: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("cross_entropy has no second derivative; call backward without create_graph=True")
    logits, targets, divisor = ctx.saved_tensors
    row_weights = (upstream / divisor).expand(targets.shape)
    return run(logits, targets, row_weights, ctx.options)[1], None, None


op.register_autograd(_backward, setup_context=_save)
