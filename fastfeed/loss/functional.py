"""The public losses: they check their arguments and call a registered op."""

from collections.abc import Callable
from typing import Any

import torch

from fastfeed.arguments import optional_integer
from fastfeed.backends.operands import LossOptions, Weights
from fastfeed.loss import compaction, linear
from fastfeed.loss import logits as from_logits
from fastfeed.loss.checks import check_head, checked_options, checked_weights, flat_targets
from fastfeed.loss.plan import Sweep, Wanted
from fastfeed.loss.targets import Reduced, divisor_of, rescaled


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
    z_loss: float = 0.0,
    return_accuracy: bool = False,
    memory_budget: int | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    class_weights: torch.Tensor | None = None,
    token_weights: torch.Tensor | None = None,
    max_targets: int | None = None,
) -> Any:
    """`F.cross_entropy(F.linear(hidden, weight, bias), targets)`, with the logits made a chunk at a time.

    hidden: [..., D], weight: [V, D], targets: [...], not shifted here. Follows autocast, and returns fp32. With every
    target ignored, the loss and gradients are 0. A target outside the vocabulary raises on a CPU; elsewhere it makes
    the loss and gradients NaN, since raising would take a wait for the device.

    The logits are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`. `class_weights`, [V], is
    torch's `weight`. `token_weights`, [...], multiplies each loss, and leaves the mean's divisor alone. `z_loss` adds
    that factor times each row's squared log-sum-exp. With `return_accuracy` the result is `(loss, share of targets
    that have the largest logit)`.

    `memory_budget` is the bytes of logits held at once. `max_targets` is a bound on the targets that are not ignored,
    and the work follows it; more targets are treated like a bad one. A feed's targets need no bound.
    """
    options = checked_options(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        return_accuracy=return_accuracy,
        reduction=reduction,
        backend=backend,
        softcap=softcap,
        logit_scale=logit_scale,
    )
    limits = optional_integer("memory_budget", memory_budget, 1), optional_integer("max_targets", max_targets, 0)
    reduced = of_head(hidden, weight, bias, targets, options, Weights(class_weights, token_weights), *limits)
    return (reduced.loss, reduced.accuracy) if options.return_accuracy else reduced.loss


def log_probs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    targets: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    return_entropy: bool = False,
    ignore_index: int = -100,
    max_targets: int | None = None,
) -> Any:
    """Each target's log-probability, in the targets' shape, and 0 where ignored. See `linear_cross_entropy`.

    With `return_entropy` the result is `(log-probabilities, entropies)`. Both have gradients, for which backward
    computes the logits again.
    """
    options = checked_options(
        ignore_index=ignore_index,
        reduction="none",
        softcap=softcap,
        logit_scale=logit_scale,
        return_entropy=return_entropy,
    )
    bound = optional_integer("max_targets", max_targets, 0)
    reduced = of_head(hidden, weight, bias, targets, options, Weights(), bound=bound)
    chosen = 0 - reduced.loss  # and not -0.0
    return (chosen, reduced.entropies.reshape(targets.shape)) if options.return_entropy else chosen


def cross_entropy(
    logits: torch.Tensor,
    targets: torch.Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str = "auto",
    z_loss: float = 0.0,
    return_accuracy: bool = False,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    class_weights: torch.Tensor | None = None,
    token_weights: torch.Tensor | None = None,
) -> Any:
    """`F.cross_entropy` with the classes last: logits: [..., V], targets: [...]. See `linear_cross_entropy`."""
    options = checked_options(
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        return_accuracy=return_accuracy,
        reduction=reduction,
        backend=backend,
        softcap=softcap,
        logit_scale=logit_scale,
    )
    reduced = of_logits(logits, targets, options, Weights(class_weights, token_weights))
    return (reduced.loss, reduced.accuracy) if options.return_accuracy else reduced.loss


def of_logits(logits: torch.Tensor, targets: torch.Tensor, options: LossOptions, weights: Weights) -> Reduced:
    flat = flat_targets(targets, logits, "logits")
    weights = checked_weights(weights, targets, logits.shape[-1], logits.dtype)
    rows = logits.reshape(flat.shape[0], logits.shape[-1])
    return _weighted(lambda *given: from_logits.run(rows, flat, *given), targets, weights, options)


def of_head(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    options: LossOptions,
    weights: Weights,
    budget: int | None = None,
    bound: int | None = None,
    served: list[torch.Tensor] | None = None,
) -> Reduced:
    """`served` are the tensors of a batch that `targets` was made from, whose hints bound its count."""
    flat = flat_targets(targets, hidden, "hidden", weight=weight, bias=bias)
    check_head(hidden, weight, bias)
    dtype = _product_dtype(hidden, weight)
    weights = checked_weights(weights, targets, weight.shape[0], dtype)
    served = [targets] if served is None else served
    if not torch.compiler.is_compiling():  # a compiled op looks at each step's own tensors
        bound = compaction.max_unignored_targets(bound, flat, served, options)
        served = []
    rows = hidden.reshape(flat.shape[0], hidden.shape[-1])

    def run(weights: Weights, options: LossOptions) -> Reduced:
        in_forward = torch.is_grad_enabled() and options.reduction != "none"
        wanted = Wanted(*[in_forward and each is not None and each.requires_grad for each in (hidden, weight, bias)])
        return linear.run(Sweep(rows, weight, bias, flat, weights, wanted, dtype, budget, bound, options), served)[0]

    return _weighted(run, targets, weights, options)


def _weighted(
    run: Callable[[Weights, LossOptions], Reduced], targets: torch.Tensor, weights: Weights, options: LossOptions
) -> Reduced:
    """Token weights that need a gradient are left to autograd, which takes each row's loss."""
    if options.z_loss and options.reduction == "mean" and weights.classes is not None:
        # The cross-entropy is a mean over the targets' weights, and z-loss one over the targets. So both share a sum.
        flat = targets.reshape(-1).long()
        count = divisor_of(flat, None, options)
        classes = rescaled(weights.classes, count / divisor_of(flat, weights.classes, options))
        summed = _weighted(run, targets, weights._replace(classes=classes), options._replace(reduction="sum"))
        return summed._replace(loss=summed.loss / count)
    tokens = weights.tokens
    if tokens is None or not (tokens.requires_grad and torch.is_grad_enabled()):
        reduced = run(weights, options)
        loss = reduced.loss
    else:
        reduced = run(weights._replace(tokens=None), options._replace(reduction="none"))
        flat = targets.reshape(-1)
        loss = reduced.loss * tokens.masked_fill(flat == options.ignore_index, 0)
        if options.reduction != "none":
            loss = loss.sum() / divisor_of(flat, weights.classes, options)
    return reduced._replace(loss=loss.reshape(targets.shape) if options.reduction == "none" else loss)


def _product_dtype(hidden: torch.Tensor, weight: torch.Tensor) -> torch.dtype:
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    kind = hidden.device.type
    if dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return dtype
