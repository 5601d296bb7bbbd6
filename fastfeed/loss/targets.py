"""Checks on targets, and the reduction over them."""

import torch


class TargetOutOfRange(IndexError, ValueError):
    """An IndexError as in torch, and a ValueError as for all other bad input."""


def check_range(targets: torch.Tensor, vocab: int, ignore_index: int, backend: str) -> None:
    """Only a CPU can be asked without a wait. Elsewhere, and in the Triton kernel, such a target gives NaN."""
    if targets.device.type != "cpu" or backend == "triton":
        return
    unknown = ((targets < 0) | (targets >= vocab)) & (targets != ignore_index)
    if unknown.any():
        at = int(unknown.nonzero()[0])
        raise TargetOutOfRange(
            f"target {int(targets[at])} at flat index {at} is outside the vocabulary (size {vocab}); "
            f"mark padding with ignore_index ({ignore_index}), or resize the model's embeddings"
        )


def divisor(targets: torch.Tensor, ignore_index: int, reduction: str) -> torch.Tensor:
    """What the sum of the losses is divided by, on the device. Never 0: with no targets, the mean is 0."""
    if reduction == "mean":
        return (targets != ignore_index).sum().clamp_(min=1)
    return targets.new_ones(())


def reduce(losses: torch.Tensor, count: torch.Tensor, reduction: str) -> torch.Tensor:
    return losses if reduction == "none" else losses.sum() / count
