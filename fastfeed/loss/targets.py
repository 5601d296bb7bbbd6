"""Checks on targets, and the reduction over them."""

from typing import NamedTuple

import torch

from fastfeed.backends import Backend
from fastfeed.backends.operands import LossOptions
from fastfeed.loss.rows import wide_dtype


class TargetOutOfRange(IndexError, ValueError):
    """An IndexError as in torch, and a ValueError as for all other bad input."""


class Reduced(NamedTuple):
    loss: torch.Tensor  # with no targets, a mean is 0
    divisor: torch.Tensor  # what the sum was divided by
    accuracy: torch.Tensor  # empty unless it was asked for


def check_range(targets: torch.Tensor, vocab: int, ignore_index: int, backend: Backend) -> None:
    """Only a CPU can be asked without a wait. Elsewhere, and in the Triton kernel, such a target gives NaN."""
    if targets.device.type != "cpu" or backend is Backend.TRITON:
        return
    unknown = ((targets < 0) | (targets >= vocab)) & (targets != ignore_index)
    if unknown.any():
        at = int(unknown.nonzero()[0])
        raise TargetOutOfRange(
            f"target {int(targets[at])} at flat index {at} is outside the vocabulary (size {vocab}); "
            f"mark padding with ignore_index ({ignore_index}), or resize the model's embeddings"
        )


def row_buffers(
    like: torch.Tensor, dtype: torch.dtype, options: LossOptions
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For each row's loss and, if accuracy is wanted, its hit."""
    losses = like.new_empty(len(like), dtype=wide_dtype(dtype))
    return losses, torch.empty_like(losses) if options.return_accuracy else None


def reduce(losses: torch.Tensor, hits: torch.Tensor | None, targets: torch.Tensor, options: LossOptions) -> Reduced:
    is_mean = options.reduction == "mean"
    count = (targets != options.ignore_index).sum().clamp_(min=1) if is_mean or hits is not None else None
    divisor = count if is_mean and count is not None else targets.new_ones(())
    accuracy = losses.new_empty(0) if hits is None or count is None else hits.sum() / count
    loss = losses if options.reduction == "none" else losses.sum() / divisor
    return Reduced(loss, divisor, accuracy)


def reduced_shapes(targets: torch.Tensor, dtype: torch.dtype, options: LossOptions) -> Reduced:
    """What `reduce` returns, for tracing."""
    loss = targets.new_empty(targets.shape if options.reduction == "none" else (), dtype=wide_dtype(dtype))
    return Reduced(loss, targets.new_empty(()), loss.new_empty(() if options.return_accuracy else (0,)))
