"""Cross-entropy on logits that already exist. Backward keeps only the logits: no fp32 copy, no log-softmax."""

from typing import Any

import torch

from fastfeed.backends.operands import LossOptions, Rows, Weights
from fastfeed.loss import rows
from fastfeed.loss.targets import OPTIONS_SCHEMA, PerRow, Reduced, checked, reduce, reduced_shapes

SCHEMA = (
    "(Tensor logits, Tensor targets, Tensor? class_weights, Tensor? token_weights, bool with_gradient, "
    f"*, {OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)


def run(logits: torch.Tensor, targets: torch.Tensor, weights: Weights, options: LossOptions) -> Reduced:
    """logits: [N, V], targets: [N]."""
    return Reduced(*op(logits, targets, weights.classes, weights.tokens, False, **options._asdict())[:-1])


@torch.library.custom_op("fastfeed::cross_entropy", mutates_args=(), schema=SCHEMA)
def op(*inputs: Any, **given: Any) -> tuple[torch.Tensor, ...]:
    """The last result is the gradient of the weighted losses' sum, or empty."""
    logits, targets, class_weights, token_weights, with_gradient = inputs
    options = LossOptions(**given)
    weights = Weights(class_weights, None if token_weights is None else token_weights.contiguous())
    backend = rows.backend_for(options, logits.device, logits.dtype)
    results = PerRow.empty(logits, logits.dtype, options)
    gradient = logits.new_empty(logits.shape if with_gradient else (0,))
    step = Rows(
        logits.contiguous(),
        logits.shape[1],
        checked(targets, weights, logits.shape[1], options, backend),
        results.losses,
        options,
        gradient=gradient if with_gradient else None,
        weights=weights,
        hits=results.hits,
        entropies=results.entropies,
    )
    rows.run(step, backend)
    return *reduce(results, targets, weights, options), gradient


@op.register_fake
def _shapes(*inputs: Any, **given: Any) -> tuple[torch.Tensor, ...]:
    logits, targets, class_weights, _, with_gradient = inputs
    reduced = reduced_shapes(targets, Weights(class_weights), logits.dtype, LossOptions(**given))
    return *reduced, logits.new_empty(logits.shape if with_gradient else (0,))


def _save(ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: Any, output: tuple[torch.Tensor, ...]) -> None:
    ctx.options = LossOptions(**keyword_only_inputs)._replace(
        return_accuracy=False, return_entropy=False, reduction="none"
    )
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:4], Reduced(*output[:-1]).divisor)


def _backward(ctx: Any, upstream: torch.Tensor, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("cross_entropy has no second derivative; call backward without create_graph=True")
    logits, targets, class_weights, token_weights, divisor = ctx.saved_tensors
    row_weights = (upstream / divisor).expand(targets.shape)
    if token_weights is not None:
        row_weights = row_weights * token_weights
    return op(logits, targets, class_weights, row_weights, True, **ctx.options._asdict())[-1], None, None, None, None


op.register_autograd(_backward, setup_context=_save)
