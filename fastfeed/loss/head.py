"""The head's two products with a chunk, from a copy of the weight or from the weight where it lies.

GPT-2's logits sit near -100, where bf16 steps by 0.5. Softmax cannot see a shift of a whole row, so 16-bit logits are
*centred*, which keeps several more bits: a copy loses its mean row, and otherwise each row gets an offset.
z-loss and softcap do see the shift, so with those nothing is centred. The folded softmax rounds no logit, so there
only a head that has to be rounded is centred.
"""

import torch

from fastfeed.backends import Backend
from fastfeed.loss.folded import aligned
from fastfeed.loss.plan import VOCAB_ALIGN, Plan, Sweep, round_up
from fastfeed.loss.products import product
from fastfeed.loss.rows import wide_dtype

SAMPLED_ROWS = 512  # any row would be exact in place of the mean, so the mean of a sample will do
SLICE_BYTES = 128 << 20  # of fp32 logits at a time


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
        if centres and (plan.copies_head or (sweep.dtype != wide and not plan.folds)):
            mean = weight[:: max(vocab // SAMPLED_ROWS, 1)].mean(0, dtype=wide)

        self._away = None  # [D, 1]: gives each row's offset
        if plan.copies_head:
            self.weight = _padded(weight, plan.width, sweep.dtype, mean)
            self._parts = [(slice(None), self.weight)]
            return
        self.weight = weight = aligned(weight) if plan.folds else weight
        body = vocab if plan.width == vocab else plan.width - VOCAB_ALIGN
        self._parts = [(slice(0, body), weight[:body])] if body else []
        if body < vocab:  # only the last few rows are copied, to pad them
            self._parts.append((slice(body, None), _padded(weight[body:], VOCAB_ALIGN, sweep.dtype, None)))
        if mean is not None:
            self._away = mean.neg_().to(sweep.dtype)[:, None]

    def logits(self, out: torch.Tensor, hidden: torch.Tensor) -> None:
        if self._away is None:
            for columns, part in self._parts:
                product(out[:, columns], hidden, part.T, self._backend)
            return
        offsets = hidden.new_empty((len(hidden), 1))
        product(offsets, hidden, self._away, self._backend)
        for columns, part in self._parts:
            _shifted_product(out[:, columns], hidden, part, offsets, self._backend)

    def hidden_gradient(self, out: torch.Tensor, gradient: torch.Tensor) -> None:
        for number, (columns, part) in enumerate(self._parts):
            product(out, gradient[:, columns], part, self._backend, add=number > 0)


def _shifted_product(
    out: torch.Tensor, hidden: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor, backend: Backend
) -> None:
    """`out = hidden @ weight.T + offsets`, rounded once. cuBLAS may round the product before `addmm` adds to it."""
    if out.device.type == "cpu":
        product(out.copy_(offsets), hidden, weight.T, backend, add=True)
        return
    width = round_up(max(min(SLICE_BYTES, out.nbytes) // (4 * len(out)), 1), VOCAB_ALIGN)
    for columns, part in zip(out.split(width, 1), weight.split(width), strict=True):
        wide = out.new_empty(columns.shape, dtype=torch.float32)
        product(wide, hidden, part.T, backend)
        torch.add(wide, offsets, out=columns)


def _padded(weight: torch.Tensor, rows: int, dtype: torch.dtype, mean: torch.Tensor | None) -> torch.Tensor:
    copy = weight.new_empty((rows, weight.shape[1]), dtype=dtype)
    copy[len(weight) :].zero_()
    if mean is None:
        copy[: len(weight)].copy_(weight)
    else:
        torch.sub(weight, mean, out=copy[: len(weight)])
    return copy
