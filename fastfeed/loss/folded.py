"""Fold the softmax into the head's matmul, which takes hidden states to losses with no pass over the logits.

A row's gradient is a row of `out` times one number, its *share*. The two other matmuls apply the shares to their small
operand or result. kernels/softmax_matmul.py says how the kernel keeps `out` in range.
"""

import numpy as np
import torch

from fastfeed.backends import Backend, toolchain
from fastfeed.backends.fast_paths import Function, Kernel
from fastfeed.backends.operands import Folded, LossOptions, Rows, Weights
from fastfeed.constants import IGNORE_INDEX
from fastfeed.loss import rows as row_step
from fastfeed.loss.matmul import matmul

OLDEST_GPU = (9, 0)  # Hopper. The kernel has not been timed on an older GPU
POINTER_ALIGN = 16  # bytes


def suits(device: torch.device) -> bool:
    return toolchain.suits(device) and not torch.version.hip and torch.cuda.get_device_capability(device) >= OLDEST_GPU


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    is_aligned = tensor.is_contiguous() and tensor.data_ptr() % POINTER_ALIGN == 0
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def with_torch(rows: Folded) -> None:
    """Writes the gradient itself to `out`, so each share is 1."""
    size = max(1, row_step.DEVICE_TILE_BYTES // (4 * len(rows.weight)))
    options = LossOptions(ignore_index=rows.ignore_index)
    for start in range(0, len(rows.targets), size):
        tile = slice(start, start + size)
        logits = rows.losses.new_empty((len(rows.targets[tile]), len(rows.weight)))
        matmul(logits, rows.hidden[tile], rows.weight.T, Backend.TORCH)
        weights = Weights(tokens=rows.weights).of_rows(tile)
        out = None if rows.out is None else rows.out[tile].zero_()
        row_step.with_torch(
            Rows(logits, rows.vocab, rows.targets[tile], rows.losses[tile], options, out, None, weights)
        )
    if rows.shares is not None:
        rows.shares.fill_(1)


def _trial(run: Function, device: torch.device) -> list[torch.Tensor]:
    """Runs more than one tile each way, first with usual losses and then with ones that need the second launch."""
    count, vocab, width, depth = 130, 300, 320, 80
    random = np.random.default_rng(0)
    targets = torch.from_numpy(np.append(random.integers(0, vocab, count - 2), [IGNORE_INDEX, vocab - 1])).to(device)
    results = []
    for scale in (0.1, 2.0):
        values = random.standard_normal((count, depth)), scale * random.standard_normal((vocab, depth))
        hidden, weight = (torch.from_numpy(each).bfloat16().to(device) for each in values)
        losses, shares = (hidden.new_ones(count, dtype=torch.float32) for _ in range(2))
        out = hidden.new_ones((count, width))
        run(Folded(hidden, weight, vocab, targets, IGNORE_INDEX, losses, None, out, shares))
        results += [losses, (out * shares[:, None]).bfloat16()]
    return results


SOFTMAX_MATMUL = Kernel("softmax matmul", "fastfeed.kernels.softmax_matmul:run", with_torch, _trial, suits)
