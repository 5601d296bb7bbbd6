"""Call a collator as DataLoader does, and keep its batch as arrays that can be compared."""

import copy
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fastfeed.source.arrays import to_numpy
from fastfeed.source.collated.batches import Structure, take_apart
from fastfeed.source.collated.trial import is_flat_list
from fastfeed.upstream.torch import pytree

ROUNDING = 4  # units in the last place: vectorized code may round a value otherwise at another position


class Batch(NamedTuple):
    structure: Structure
    arrays: dict[str, np.ndarray]
    dtypes: dict[str, torch.dtype]  # kept beside the arrays, since numpy lacks some


def same_values(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape:
        return False
    if one.tobytes() == other.tobytes():
        return True
    return one.dtype.kind in "fc" and np.allclose(one, other, ROUNDING * np.finfo(one.dtype).eps, 0, equal_nan=True)


@dataclass(frozen=True)
class Collation:
    """A dataset and its collator. Calling it with the numbers of samples gives their batch."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, samples: Sequence[int]) -> Batch:
        fetch_all = getattr(self.dataset, "__getitems__", None)
        items = fetch_all(list(samples)) if fetch_all else [self.dataset[sample] for sample in samples]
        structure, tensors = take_apart(self.collate_fn(_copied(items)))
        arrays = {name: to_numpy(tensor).copy() for name, tensor in tensors.items()}  # it may reuse its buffers
        return Batch(structure, arrays, {name: tensor.dtype for name, tensor in tensors.items()})

    def alone(self, sample: int) -> dict[str, np.ndarray]:
        return self([sample]).arrays


def _copied(items: Any) -> Any:
    """Copy samples, since collators edit them. `deepcopy` would copy the whole storage behind each view of a tensor."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.clone()
        if isinstance(leaf, MutableMapping):  # a class that pytree does not know, such as BatchEncoding
            leaf = copy.copy(leaf)
            leaf.update(_copied(dict(leaf)))
        return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf

    return pytree.tree_map(of_leaf, items, is_leaf=is_flat_list)
