"""For a trainer that logs more than the loss: sums over a forward's targets, from the one pass over their logits."""

import contextlib
from collections.abc import Iterator

import torch

from fastfeed.constants import IGNORE_INDEX
from fastfeed.models.fusion import this_thread
from fastfeed.models.head.formula import Formula


class Scores:
    """With `weighs_by_probability`, each target's loss is multiplied by its probability, which counts as a constant."""

    loss: torch.Tensor  # the only one with a gradient
    targets: torch.Tensor
    entropy: torch.Tensor
    hits: torch.Tensor  # the targets that have the largest logit

    def __init__(self, weighs_by_probability: bool) -> None:
        self.is_taken = False
        self._weighs_by_probability = weighs_by_probability

    def take(self, formula: Formula, targets: torch.Tensor, served: list[torch.Tensor]) -> None:
        reduction = "none" if self._weighs_by_probability else "sum"
        reduced = formula.reduced(targets, served, reduction=reduction, return_accuracy=True, return_entropy=True)
        loss = reduced.loss
        self.loss = (loss * loss.detach().neg().exp()).sum() if self._weighs_by_probability else loss
        self.targets = (targets != IGNORE_INDEX).sum().to(loss.device)
        self.entropy = reduced.entropies.detach().sum()
        self.hits = (reduced.accuracy * self.targets).round()
        self.is_taken = True

    def take_from_logits(self, logits: torch.Tensor, targets: torch.Tensor) -> None:
        self.take(Formula(logits, logits, None, None, logits.dtype), targets, [])


@contextlib.contextmanager
def collecting(scores: Scores) -> Iterator[None]:
    """A fused model that is given `shift_labels` in this block fills `scores`, and returns `scores.loss` as its loss.

    If its logits do not reach a cross-entropy in a known way, it returns them, and leaves `scores` alone.
    """
    before = this_thread.scores
    this_thread.scores = scores
    try:
        yield
    finally:
        this_thread.scores = before
