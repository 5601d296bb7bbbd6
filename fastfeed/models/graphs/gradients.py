"""Hands the weights' gradients from a graph's memory to autograd.

They are *lent*: `.grad` is the graph's own memory, so nothing is copied, and the gradients take the place of the
activations as they do in an eager step. Whatever is still held at the next replay is moved out first.
"""

import gc
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fastfeed.models.linear.gradients import is_unwatched, takes_sums
from fastfeed.upstream import torch as private

Gradients = list[torch.Tensor | None]


class Loan:
    """The gradients that one graph's backward writes."""

    def __init__(self, weights: Sequence[torch.Tensor], captured: Sequence[torch.Tensor], graph: Any) -> None:
        self.tensors = [private.borrowed(each, owner=graph) for each in captured]
        self.is_open = True  # False once the gradients are to be copied
        self._weights = weights
        self._storages = list(map(private.storage_id, self.tensors))
        self._own_uses = private.uses_of(self._storages)

    def hand_out(self, nodes: Iterable[Any]) -> Gradients:
        """Returns what autograd should accumulate. `nodes` are those that do so, one for each weight.

        A weight that has a gradient already gets None, after one launch has added the new ones to all such weights.
        """
        if not is_unwatched(self._weights):
            return _copies(self.tensors)  # type: ignore[return-value]
        sums = [weight.grad for weight in self._weights]
        adds = list(map(takes_sums, sums))
        if not any(adds) or any(map(private.has_pre_hook, itertools.compress(nodes, adds))):
            return self._given(self.tensors)
        private.add_all(*(list(itertools.compress(each, adds)) for each in (sums, self.tensors)))
        given = iter(self._given([each for each, is_added in zip(self.tensors, adds, strict=True) if not is_added]))
        return [None if is_added else next(given) for is_added in adds]

    def _given(self, tensors: list[torch.Tensor]) -> list[Any]:
        return list(map(torch.Tensor.detach, tensors)) if self.is_open else _copies(tensors)

    def take_back(self) -> bool:
        """Moves each tensor that still shares the graph's memory to a copy. Returns False if some cannot be found.

        It closes the loan if any is held elsewhere than in `.grad`, since the search for those is slow.
        """
        if not (held := self._held()):
            return True
        copies = dict(zip(held, _copies(list(held.values())), strict=True))
        _move((weight.grad for weight in self._weights), copies)
        if self._held():
            self.is_open = False
            own = set(map(id, self.tensors))
            _move((each for each in gc.get_objects() if id(each) not in own), copies)
        return not self._held()

    def _held(self) -> dict[int, torch.Tensor]:
        uses = private.uses_of(self._storages)
        if uses == self._own_uses:
            return {}
        counted = zip(self._storages, self.tensors, uses, self._own_uses, strict=True)
        return {storage: tensor for storage, tensor, count, own in counted if count > own}


def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    copies = list(map(torch.empty_like, tensors))
    private.copy_all(copies, tensors)
    return copies


def _move(values: Iterable[Any], copies: dict[int, torch.Tensor]) -> None:
    """Points each tensor among `values` at the copy of its storage, if there is one. It stays the same object."""
    for each in values:
        copy = copies.get(private.storage_id(each)) if type(each) is torch.Tensor else None
        if copy is not None and copy.dtype == each.dtype:
            each.data = copy.as_strided(each.shape, each.stride(), each.storage_offset())
