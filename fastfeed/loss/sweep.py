"""Chunked matrix products around the in-place row step: the work of `linear_cross_entropy`."""

from dataclasses import replace
from typing import NamedTuple

import torch

from fastfeed.backends import Backend
from fastfeed.backends.operands import Folded, LossOptions, Rows, Weights
from fastfeed.loss import folded, rows
from fastfeed.loss.compaction import Compaction
from fastfeed.loss.head import Head
from fastfeed.loss.plan import Plan, Sweep
from fastfeed.loss.products import product
from fastfeed.loss.targets import PerRow

FP16_GAIN = 1024.0  # a probability of 1 / 50257 is subnormal in fp16; scaled, it keeps all its bits
LARGE_LOGIT = 1000  # z-loss multiplies a row's gradient by up to 1 + 2 * z_loss * this


class Gradients(NamedTuple):
    """Of the weighted losses' sum, before their scale. Those of the head are padded. What is not there is empty."""

    hidden: torch.Tensor  # [N, D]
    weight: torch.Tensor  # [width, D], unless the plan defers it
    bias: torch.Tensor  # [width]
    logits: torch.Tensor  # [rows, width], if the plan defers dW
    rows: torch.Tensor  # int64 [rows]: the row of `hidden` for each of those
    shares: torch.Tensor  # [N], if the plan folds: the factor that each row of `hidden` and `logits` still lacks
    unit: torch.Tensor  # what the weights were divided by, if they were


def gain(dtype: torch.dtype, options: LossOptions) -> float:
    if dtype != torch.float16:
        return 1.0
    return FP16_GAIN / (1 + 2 * options.z_loss * LARGE_LOGIT) / (abs(options.logit_scale) or 1)


def gradient_buffers(sweep: Sweep, plan: Plan) -> Gradients:
    wide = rows.wide_dtype(sweep.dtype)

    def buffer(is_wanted: bool, *shape: int, dtype: torch.dtype = wide) -> torch.Tensor:
        return sweep.hidden.new_empty(shape if is_wanted else (0,), dtype=dtype)

    return Gradients(
        hidden=buffer(sweep.wanted.hidden, *sweep.hidden.shape),
        weight=buffer(sweep.wanted.weight and not plan.defers, plan.width, sweep.weight.shape[1]),
        bias=buffer(sweep.wanted.bias, plan.width),
        logits=buffer(plan.defers, plan.rows, plan.width, dtype=sweep.dtype),
        rows=buffer(plan.defers, plan.rows, dtype=torch.int64),
        shares=buffer(plan.folds and any(sweep.wanted), sweep.hidden.shape[0]),
        unit=buffer(_needs_unit(sweep)),
    )


def _needs_unit(sweep: Sweep) -> bool:
    return sweep.dtype == torch.float16 and any(sweep.wanted) and any(each is not None for each in sweep.weights)


def _in_units(sweep: Sweep, unit: torch.Tensor) -> Weights:
    """Weights whose largest is 1, so that neither they nor a loss scale can overflow a gradient in fp16."""
    classes, tokens, entropies = sweep.weights
    ignored = sweep.targets == sweep.options.ignore_index
    tokens = (unit.new_ones(len(ignored)) if tokens is None else tokens).masked_fill(ignored, 0)
    sizes = tokens.abs()
    if classes is not None:
        sizes *= classes.max().clamp_(min=1 if sweep.options.z_loss else 0)  # z-loss has no class weight
    if entropies is not None:
        sizes += entropies.masked_fill(ignored, 0).abs_()
    unit.copy_(sizes.max())
    unit.masked_fill_(unit == 0, 1)
    return Weights(classes, tokens / unit, None if entropies is None else entropies / unit)


def run(sweep: Sweep, plan: Plan, size: int, backend: Backend) -> tuple[PerRow, Gradients]:
    """Multiplies `size` rows, which hold all the counted ones. That may be fewer than the plan has room for."""
    if size == len(sweep.targets):
        results, gradients = _run(sweep, plan, backend)
        torch.arange(len(gradients.rows), out=gradients.rows)
        return results, gradients
    compaction = Compaction(sweep.targets, sweep.options.ignore_index, size)
    fewer = replace(
        sweep,
        hidden=sweep.hidden[compaction.rows],
        targets=compaction.targets,
        weights=sweep.weights.of_rows(compaction.rows),
    )
    (losses, hits, entropies), gradients = _run(fewer, plan, backend)
    if sweep.wanted.hidden:
        gradients = gradients._replace(hidden=compaction.spread(gradients.hidden))
    if len(gradients.shares):
        gradients = gradients._replace(shares=compaction.spread(gradients.shares))
    if plan.defers:
        gradients.rows[:size].copy_(compaction.rows)
        gradients.rows[size:].zero_()
        gradients.logits[size:].zero_()
    hits, entropies = (None if values is None else compaction.spread(values) for values in (hits, entropies))
    return PerRow(compaction.spread(losses), hits, entropies), gradients


def _run(sweep: Sweep, plan: Plan, backend: Backend) -> tuple[PerRow, Gradients]:
    """Every product names its output, which also keeps autocast away from it."""
    results = PerRow.empty(sweep.hidden, sweep.dtype, sweep.options)
    gradients = gradient_buffers(sweep, plan)
    gradients.bias.zero_()
    if len(sweep.targets) == 0:
        gradients.weight.zero_()
        gradients.unit.fill_(1)
        return results, gradients
    weights = _in_units(sweep, gradients.unit) if _needs_unit(sweep) else sweep.weights
    head = Head(sweep, plan, backend)
    hidden = sweep.hidden.to(sweep.dtype).contiguous()
    if plan.folds:
        _run_folded(replace(sweep, hidden=folded.aligned(hidden)), plan, backend, head, results.losses, gradients)
        return results, gradients
    scratch = gradients.logits if plan.defers else hidden.new_empty((min(plan.chunk, len(hidden)), plan.width))
    for start in range(0, len(hidden), plan.chunk):
        chunk = slice(start, start + plan.chunk)
        logits = scratch[: len(hidden[chunk])]
        head.logits(logits, hidden[chunk])
        losses, hits, entropies = (None if values is None else values[chunk] for values in results)
        assert losses is not None
        step = Rows(
            logits,
            len(sweep.weight),
            sweep.targets[chunk],
            losses,
            sweep.options,
            gradient=logits if any(sweep.wanted) else None,  # its padding meets rows of 0, or is cut off
            bias=head.bias,
            weights=weights.of_rows(chunk),
            gain=gain(sweep.dtype, sweep.options),
            hits=hits,
            entropies=entropies,
        )
        rows.run(step, backend)
        if sweep.wanted.hidden:
            head.hidden_gradient(gradients.hidden[chunk], logits)
        if sweep.wanted.weight and not plan.defers:
            product(gradients.weight, logits.T, hidden[chunk], backend, add=start > 0)
        if sweep.wanted.bias:
            gradients.bias.add_(logits.sum(0, dtype=gradients.bias.dtype))
    return results, gradients


def _run_folded(
    sweep: Sweep, plan: Plan, backend: Backend, head: Head, losses: torch.Tensor, gradients: Gradients
) -> None:
    room = min(plan.chunk, len(losses)) if any(sweep.wanted) else 0
    scratch = gradients.logits if plan.defers else sweep.hidden.new_empty((room, plan.width))
    for start in range(0, len(losses), plan.chunk):
        chunk = slice(start, start + plan.chunk)
        hidden, targets, weights = sweep.hidden[chunk], sweep.targets[chunk], sweep.weights.of_rows(chunk).tokens
        powers, shares = scratch[: len(hidden)], gradients.shares[chunk]
        outputs = (powers, shares) if room else (None, None)
        vocab, ignored = len(sweep.weight), sweep.options.ignore_index
        step = Folded(hidden, head.weight, vocab, targets, ignored, losses[chunk], weights, *outputs)
        folded.SOFTMAX_PRODUCT.run(backend, hidden.device, step)
        if sweep.wanted.hidden:
            head.hidden_gradient(gradients.hidden[chunk], powers)
        if sweep.wanted.weight and not plan.defers:
            scaled = torch.mul(hidden, shares[:, None], out=torch.empty_like(hidden))
            product(gradients.weight, powers.T, scaled, backend, add=start > 0)
