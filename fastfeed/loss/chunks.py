"""Compute `linear_cross_entropy` and its unscaled gradients, one chunk of rows at a time.

A matmul makes a chunk's logits, a kernel overwrites them with their gradient, and two more matmuls pass that on.
"""

from dataclasses import replace
from typing import NamedTuple

import torch

from fastfeed.backends import Backend
from fastfeed.backends.operands import Folded, LossOptions, Rows, Weights
from fastfeed.loss import folded, rows
from fastfeed.loss.matmul import matmul
from fastfeed.loss.plan import VOCAB_ALIGN, LossInputs, Plan, round_up
from fastfeed.loss.targets import Compaction, PerRow

FP16_GAIN = 1024.0  # a probability of 1 / 50257 is subnormal in fp16; scaled, it keeps all its bits
LARGE_LOGIT = 1000  # z-loss multiplies a row's gradient by up to 1 + 2 * z_loss * this
SAMPLED_ROWS = 512  # any row would be exact in place of the mean, so the mean of a sample will do
SLICE_BYTES = 128 << 20  # of fp32 logits at a time


class Gradients(NamedTuple):
    """Unscaled gradients of the summed loss. Those of the head are padded. One that was not computed is empty."""

    hidden: torch.Tensor  # [N, D]
    weight: torch.Tensor  # [width, D], unless the plan defers it
    bias: torch.Tensor  # [width]
    logits: torch.Tensor  # [rows, width], if the plan defers dW
    rows: torch.Tensor  # int64 [rows]: the row of `hidden` for each of those
    shares: torch.Tensor  # [N], if the plan folds: the factor that each row of `hidden` and `logits` still lacks
    unit: torch.Tensor  # in fp16, what the token weights were divided by


def gain(dtype: torch.dtype, options: LossOptions) -> float:
    """Returns the factor that keeps the logits' gradient in fp16's range. Backward divides by it."""
    if dtype != torch.float16:
        return 1.0
    return FP16_GAIN / (1 + 2 * options.z_loss * LARGE_LOGIT) / (abs(options.logit_scale) or 1)


def gradient_buffers(inputs: LossInputs, plan: Plan) -> Gradients:
    wide = rows.wide_dtype(inputs.dtype)

    def buffer(is_wanted: bool, *shape: int, dtype: torch.dtype = wide) -> torch.Tensor:
        return inputs.hidden.new_empty(shape if is_wanted else (0,), dtype=dtype)

    return Gradients(
        hidden=buffer(inputs.wanted.hidden, *inputs.hidden.shape),
        weight=buffer(inputs.wanted.weight and not plan.defers, plan.width, inputs.weight.shape[1]),
        bias=buffer(inputs.wanted.bias, plan.width),
        logits=buffer(plan.defers, plan.rows, plan.width, dtype=inputs.dtype),
        rows=buffer(plan.defers, plan.rows, dtype=torch.int64),
        shares=buffer(plan.folds and any(inputs.wanted), inputs.hidden.shape[0]),
        unit=buffer(_needs_unit(inputs)),
    )


def _needs_unit(inputs: LossInputs) -> bool:
    return inputs.dtype == torch.float16 and any(inputs.wanted) and any(each is not None for each in inputs.weights)


def _in_units(inputs: LossInputs, unit: torch.Tensor) -> Weights:
    """Divides the weights by their largest, and writes that to `unit`, so that no gradient overflows in fp16."""
    classes, tokens, entropies = inputs.weights
    ignored = inputs.targets == inputs.options.ignore_index
    tokens = (unit.new_ones(len(ignored)) if tokens is None else tokens).masked_fill(ignored, 0)
    sizes = tokens.abs()
    if classes is not None:
        sizes *= classes.max().clamp_(min=1 if inputs.options.z_loss else 0)  # z-loss has no class weight
    if entropies is not None:
        sizes += entropies.masked_fill(ignored, 0).abs_()
    unit.copy_(sizes.max())
    unit.masked_fill_(unit == 0, 1)
    return Weights(classes, tokens / unit, None if entropies is None else entropies / unit)


def run(inputs: LossInputs, plan: Plan, size: int, backend: Backend) -> tuple[PerRow, Gradients]:
    """Multiplies `size` rows, which include all that are not ignored. The plan may have room for more."""
    if size == len(inputs.targets):
        results, gradients = _run(inputs, plan, backend)
        torch.arange(len(gradients.rows), out=gradients.rows)
        return results, gradients
    compaction = Compaction(inputs.targets, inputs.options.ignore_index, size)
    fewer = replace(
        inputs,
        hidden=inputs.hidden[compaction.rows],
        targets=compaction.targets,
        weights=inputs.weights.of_rows(compaction.rows),
    )
    (losses, hits, entropies), gradients = _run(fewer, plan, backend)
    if inputs.wanted.hidden:
        gradients = gradients._replace(hidden=compaction.spread(gradients.hidden))
    if len(gradients.shares):
        gradients = gradients._replace(shares=compaction.spread(gradients.shares))
    if plan.defers:
        gradients.rows[:size].copy_(compaction.rows)
        gradients.rows[size:].zero_()
        gradients.logits[size:].zero_()
    hits, entropies = (None if values is None else compaction.spread(values) for values in (hits, entropies))
    return PerRow(compaction.spread(losses), hits, entropies), gradients


def _run(inputs: LossInputs, plan: Plan, backend: Backend) -> tuple[PerRow, Gradients]:
    """Every matmul is given its output tensor, which also keeps autocast away from it."""
    wanted = inputs.wanted
    results = PerRow.empty(inputs.hidden, inputs.dtype, inputs.options)
    gradients = gradient_buffers(inputs, plan)
    gradients.bias.zero_()
    if len(inputs.targets) == 0:
        gradients.weight.zero_()
        gradients.unit.fill_(1)
        return results, gradients
    all_weights = _in_units(inputs, gradients.unit) if _needs_unit(inputs) else inputs.weights
    head = Head(inputs, plan, backend)
    all_hidden = inputs.hidden.to(inputs.dtype).contiguous()
    all_hidden = folded.aligned(all_hidden) if plan.folds else all_hidden
    room = 0 if plan.folds and not any(wanted) else min(plan.chunk, len(all_hidden))
    scratch = gradients.logits if plan.defers else all_hidden.new_empty((room, plan.width))
    vocab, options = len(inputs.weight), inputs.options

    for start in range(0, len(all_hidden), plan.chunk):
        chunk = slice(start, start + plan.chunk)
        hidden, targets, weights = all_hidden[chunk], inputs.targets[chunk], all_weights.of_rows(chunk)
        losses = results.losses[chunk]
        logits = scratch[: len(hidden)]  # either kernel leaves their gradient here
        gradient = logits if any(wanted) else None
        if plan.folds:
            shares = gradients.shares[chunk]
            outputs = (gradient, shares) if any(wanted) else (None, None)
            given = Folded(hidden, head.weight, vocab, targets, options.ignore_index, losses, weights.tokens, *outputs)
            folded.SOFTMAX_MATMUL.run(backend, hidden.device, given)
        else:
            head.logits(logits, hidden)
            hits, entropies = (None if values is None else values[chunk] for values in results[1:])
            scale = gain(inputs.dtype, options)
            step = Rows(logits, vocab, targets, losses, options, gradient, head.bias, weights, scale, hits, entropies)
            rows.run(step, backend)

        # The gradient's padding is never cleared: it meets the head's rows of 0, or is cut off later.
        if wanted.hidden:
            head.hidden_gradient(gradients.hidden[chunk], logits)
        if wanted.weight and not plan.defers:
            if plan.folds:
                hidden = torch.mul(hidden, shares[:, None], out=torch.empty_like(hidden))
            matmul(gradients.weight, logits.T, hidden, backend, add=start > 0)
        if wanted.bias:
            gradients.bias.add_(logits.sum(0, dtype=gradients.bias.dtype))
    return results, gradients


class Head:
    """The output layer's two matmuls with a chunk, from a copy of the weight or from the weight where it lies.

    GPT-2's logits sit near -100, where bf16 steps by 0.5. Softmax cannot see a shift of a whole row, so 16-bit logits
    are *centred*, which keeps several more bits: a copy loses its mean row, and otherwise each row gets an offset.
    z-loss and softcap do see the shift, so with those nothing is centred. The folded softmax rounds no logit, so there
    only a weight that has to be rounded is centred.
    """

    def __init__(self, inputs: LossInputs, plan: Plan, backend: Backend) -> None:
        self._backend = backend
        weight = inputs.weight
        vocab = len(weight)
        wide = rows.wide_dtype(inputs.dtype)
        centres = not (inputs.options.z_loss or inputs.options.softcap)
        self.bias = None if inputs.bias is None else inputs.bias.to(wide).contiguous()
        if self.bias is not None and centres:
            self.bias = self.bias - self.bias.max()
        mean = None
        if centres and (plan.copies_head or (inputs.dtype != wide and not plan.folds)):
            mean = weight[:: max(vocab // SAMPLED_ROWS, 1)].mean(0, dtype=wide)

        self._negated_mean = None  # [D, 1]: a row times this is its offset
        if plan.copies_head:
            self.weight = _padded(weight, plan.width, inputs.dtype, mean)
            self._parts = [(slice(None), self.weight)]
            return
        self.weight = weight = folded.aligned(weight) if plan.folds else weight
        body = vocab if plan.width == vocab else plan.width - VOCAB_ALIGN
        self._parts = [(slice(0, body), weight[:body])] if body else []
        if body < vocab:  # only the last few rows are copied, to pad them
            self._parts.append((slice(body, None), _padded(weight[body:], VOCAB_ALIGN, inputs.dtype, None)))
        if mean is not None:
            self._negated_mean = mean.neg_().to(inputs.dtype)[:, None]

    def logits(self, out: torch.Tensor, hidden: torch.Tensor) -> None:
        if self._negated_mean is None:
            for columns, part in self._parts:
                matmul(out[:, columns], hidden, part.T, self._backend)
            return
        offsets = hidden.new_empty((len(hidden), 1))
        matmul(offsets, hidden, self._negated_mean, self._backend)
        for columns, part in self._parts:
            _shifted_matmul(out[:, columns], hidden, part, offsets, self._backend)

    def hidden_gradient(self, out: torch.Tensor, gradient: torch.Tensor) -> None:
        for number, (columns, part) in enumerate(self._parts):
            matmul(out, gradient[:, columns], part, self._backend, add=number > 0)


def _shifted_matmul(
    out: torch.Tensor, hidden: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, backend: Backend
) -> None:
    """Computes `out = hidden @ weight.T + offsets`, rounded once. cuBLAS's `addmm` may round before it adds."""
    if out.device.type == "cpu":
        matmul(out.copy_(offsets), hidden, weight.T, backend, add=True)
        return
    width = round_up(max(min(SLICE_BYTES, out.nbytes) // (4 * len(out)), 1), VOCAB_ALIGN)
    for columns, part in zip(out.split(width, 1), weight.split(width), strict=True):
        wide = out.new_empty(columns.shape, dtype=torch.float32)
        matmul(wide, hidden, part.T, backend)
        torch.add(wide, offsets, out=columns)


def _padded(weight: torch.Tensor, rows: int, dtype: torch.dtype, mean: torch.Tensor | None) -> torch.Tensor:
    copy = weight.new_empty((rows, weight.shape[1]), dtype=dtype)
    copy[len(weight) :].zero_()
    if mean is None:
        copy[: len(weight)].copy_(weight)
    else:
        torch.sub(weight, mean, out=copy[: len(weight)])
    return copy
