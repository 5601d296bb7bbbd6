"""The head's two products with a chunk, from a copy of the weight or from the weight where it lies.

GPT-2's logits sit near -100, where bf16 steps by 0.5. Softmax cannot see a shift of a whole row, so 16-bit logits are
*centred*, which keeps several more bits: a copy loses its mean row, and otherwise the product starts from an offset.
z-loss and softcap do see the shift, so with those nothing is centred.
"""

import torch

from fastfeed.backends import Backend
from fastfeed.loss.plan import VOCAB_ALIGN, Plan, Sweep
from fastfeed.loss.products import product
from fastfeed.loss.rows import wide_dtype

SAMPLED_ROWS = 512  # any row would be exact in place of the mean, so the mean of a sample will do


class Head:
    def __init__(self, sweep: Sweep, plan: Plan, backend: Backend) -> None:
        self._backend = backend
        weight = sweep.weight
        vocab = len(weight)
        wide = wide_dtype(sweep.dtype)
        centres = not (sweep.options.z_loss or sweep.options.softcap)
        self.bias = None if sweep.bias is None else sweep.bias.to(wide).contiguous()
        if self.bias is not None and centres:
            self.bias = self.bias - self.bias.max()
        mean = None
        if centres and (plan.copies_head or sweep.dtype != wide):
            mean = weight[:: max(vocab // SAMPLED_ROWS, 1)].mean(0, dtype=wide)

        self._away = None  # [D, 1]: gives each row's offset
        if plan.copies_head:
            self._parts = [(slice(None), _padded(weight, plan.width, sweep.dtype, mean))]
            return
        body = vocab if plan.width == vocab else plan.width - VOCAB_ALIGN
        self._parts = [(slice(0, body), weight[:body])] if body else []
        if body < vocab:  # only the last few rows are copied, to pad them
            self._parts.append((slice(body, None), _padded(weight[body:], VOCAB_ALIGN, sweep.dtype, None)))
        if mean is not None:
            self._away = mean.neg_().to(sweep.dtype)[:, None]

    def logits(self, out: torch.Tensor, hidden: torch.Tensor) -> None:
        if self._away is not None:
            offsets = hidden.new_empty((len(hidden), 1))
            product(offsets, hidden, self._away, self._backend)
            out.copy_(offsets)
        for columns, part in self._parts:
            product(out[:, columns], hidden, part.T, self._backend, add=self._away is not None)

    def hidden_gradient(self, out: torch.Tensor, gradient: torch.Tensor) -> None:
        for number, (columns, part) in enumerate(self._parts):
            product(out, gradient[:, columns], part, self._backend, add=number > 0)


def _padded(weight: torch.Tensor, rows: int, dtype: torch.dtype, mean: torch.Tensor | None) -> torch.Tensor:
    copy = weight.new_empty((rows, weight.shape[1]), dtype=dtype)
    copy[len(weight) :].zero_()
    if mean is None:
        copy[: len(weight)].copy_(weight)
    else:
        torch.sub(weight, mean, out=copy[: len(weight)])
    return copy
