"""The public losses. Each checks its arguments, without reading a tensor's values, and calls a registered op."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fastfeed.arguments import integer, one_of, optional_integer
from fastfeed.backends.operands import LossOptions, Weights
from fastfeed.loss import linear
from fastfeed.loss import logits as from_logits
from fastfeed.loss.plan import LossInputs, Wanted
from fastfeed.loss.rows import wide_dtype
from fastfeed.loss.targets import Reduced, divisor_of, max_unignored_targets, rescaled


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
    the loss and gradients NaN, since raising would synchronize with the GPU.

    The logits are `softcap * tanh(logit_scale * (hidden @ weight.T + bias) / softcap)`. `class_weights`, [V], is
    torch's `weight`. `token_weights`, [...], multiplies each loss, and leaves the mean's divisor alone. `z_loss` adds
    that factor times each row's squared log-sum-exp. With `return_accuracy` the result is `(loss, share of targets
    that have the largest logit)`.

    `memory_budget` is the bytes of logits held at once. `max_targets` is a bound on the targets that are not ignored,
    and only that many rows are multiplied. Exceeding it counts as a bad target. A feed's targets need no bound.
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
    """Returns each target's log-probability, in the targets' shape, and 0 where ignored. See `linear_cross_entropy`.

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
    chosen = 0 - reduced.loss  # negating would give -0.0 for an ignored row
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
    weights = _checked_weights(weights, targets, logits.shape[-1], logits.dtype)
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
    """`served` are the feed's tensors that `targets` was made from. Their hints bound the number of targets."""
    flat = flat_targets(targets, hidden, "hidden", weight=weight, bias=bias)
    _check_head(hidden, weight, bias)
    dtype = _matmul_dtype(hidden, weight)
    weights = _checked_weights(weights, targets, weight.shape[0], dtype)
    served = [targets] if served is None else served
    if not torch.compiler.is_compiling():  # a compiled op looks at each step's own tensors
        bound = max_unignored_targets(bound, flat, served, options)
        served = []
    rows = hidden.reshape(flat.shape[0], hidden.shape[-1])

    def run(weights: Weights, options: LossOptions) -> Reduced:
        in_forward = torch.is_grad_enabled() and options.reduction != "none"
        wanted = Wanted(*[in_forward and each is not None and each.requires_grad for each in (hidden, weight, bias)])
        inputs = LossInputs(rows, weight, bias, flat, weights, wanted, dtype, budget, bound, options)
        return linear.run(inputs, served)[0]

    return _weighted(run, targets, weights, options)


def _weighted(
    run: Callable[[Weights, LossOptions], Reduced], targets: torch.Tensor, weights: Weights, options: LossOptions
) -> Reduced:
    """Calls `run`, and handles the two uses of weights that the ops do not."""
    if options.z_loss and options.reduction == "mean" and weights.classes is not None:
        # The cross-entropy is divided by the targets' weights, and z-loss by their number. Rescaled, both take one sum.
        flat = targets.reshape(-1).long()
        count = divisor_of(flat, None, options)
        classes = rescaled(weights.classes, count / divisor_of(flat, weights.classes, options))
        summed = _weighted(run, targets, weights._replace(classes=classes), options._replace(reduction="sum"))
        return summed._replace(loss=summed.loss / count)
    tokens = weights.tokens
    if tokens is None or not (tokens.requires_grad and torch.is_grad_enabled()):
        reduced = run(weights, options)
        loss = reduced.loss
    else:  # token weights that are learnt get their gradient from autograd
        reduced = run(weights._replace(tokens=None), options._replace(reduction="none"))
        flat = targets.reshape(-1)
        loss = reduced.loss * tokens.masked_fill(flat == options.ignore_index, 0)
        if options.reduction != "none":
            loss = loss.sum() / divisor_of(flat, weights.classes, options)
    return reduced._replace(loss=loss.reshape(targets.shape) if options.reduction == "none" else loss)


def _matmul_dtype(hidden: torch.Tensor, weight: torch.Tensor) -> torch.dtype:
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    kind = hidden.device.type
    if dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return dtype


def checked_options(**given: Any) -> LossOptions:
    options = LossOptions(**given)
    for name, value in (("softcap", options.softcap), ("logit_scale", options.logit_scale)):
        if isinstance(value, torch.Tensor):
            raise TypeError(f"{name} is a tensor, and would get no gradient; pass a Python number")
    if not 0 <= options.label_smoothing <= 1:
        raise ValueError(f"label_smoothing={options.label_smoothing} is out of range; pass a value from 0 to 1")
    if not options.z_loss >= 0:
        raise ValueError(f"z_loss={options.z_loss} would reward large logits; pass 0 or more, such as 1e-4")
    if options.softcap is not None and not 0 < options.softcap < math.inf:
        raise ValueError(f"softcap={options.softcap} is out of range; pass a positive number, or None")
    if not -math.inf < options.logit_scale < math.inf:
        raise ValueError(f"logit_scale={options.logit_scale} is not finite; pass the number that multiplies the logits")
    return LossOptions(
        ignore_index=integer("ignore_index", options.ignore_index),
        label_smoothing=float(options.label_smoothing),
        z_loss=float(options.z_loss),
        return_accuracy=bool(options.return_accuracy),
        reduction=one_of("reduction", options.reduction, "mean", "sum", "none"),
        backend=one_of("backend", options.backend, "auto", "triton", "torch"),
        softcap=None if options.softcap is None else float(options.softcap),
        logit_scale=float(options.logit_scale),
        return_entropy=bool(options.return_entropy),
    )


def flat_targets(targets: torch.Tensor, rows: torch.Tensor, name: str, **others: torch.Tensor | None) -> torch.Tensor:
    """Checks `targets` and `others` against `rows`, which errors call `name`. Returns the targets as int64 [N]."""
    for label, tensor in {name: rows, "targets": targets, **others}.items():
        if tensor is None and label == "bias":
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{label} is a {type(tensor).__name__}; pass a tensor")
        if tensor.is_floating_point() == (label == "targets") or tensor.dtype == torch.bool:
            needs = "integer class indices" if label == "targets" else "floating-point values"
            raise TypeError(f"{label} has dtype {tensor.dtype}; pass {needs}")
        if tensor.device != rows.device:
            raise ValueError(f"{label} is on {tensor.device} and {name} is on {rows.device}; move them to one device")
    if rows.ndim == 0 or targets.shape != rows.shape[:-1] or rows.shape[-1] == 0:
        raise ValueError(
            f"targets is {list(targets.shape)} and {name} is {list(rows.shape)}; "
            f"{name} needs the targets' shape and one more dimension, last"
        )
    return targets.reshape(-1).long()


def _check_head(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or weight.shape[0] == 0:
        raise ValueError(f"weight is {list(weight.shape)}, but hidden needs [vocabulary, {hidden.shape[-1]}]")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias is {list(bias.shape)}, but weight needs [{weight.shape[0]}]")


def _checked_weights(weights: Weights, targets: torch.Tensor, vocab: int, dtype: torch.dtype) -> Weights:
    """Returns the weights flat, contiguous, and in the dtype of the losses."""

    def checked(name: str, given: Any, shape: list[int], each: str) -> torch.Tensor | None:
        if given is None:
            return None
        if not isinstance(given, torch.Tensor) or given.is_complex():
            raise TypeError(f"{name} is a {type(given).__name__}; pass a tensor of real numbers")
        if list(given.shape) != shape:
            raise ValueError(f"{name} is {list(given.shape)}; pass {shape}, with one weight for each {each}")
        if given.device != targets.device:
            raise ValueError(f"{name} is on {given.device} and targets is on {targets.device}; move them to one device")
        return given.reshape(-1).to(wide_dtype(dtype)).contiguous()

    classes = checked("class_weights", weights.classes, [vocab], "class")
    if classes is not None and classes.requires_grad and torch.is_grad_enabled():
        raise ValueError("class_weights requires a gradient, and as in torch it gets none; pass it detached")
    return Weights(classes, checked("token_weights", weights.tokens, list(targets.shape), "target"))
