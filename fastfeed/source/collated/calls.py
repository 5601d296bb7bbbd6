"""Call a collator as DataLoader does, and find out why it gave two results for the same samples."""

import copy
import reprlib
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fastfeed.source import randomness
from fastfeed.source.collated.structure import Structure, take_apart
from fastfeed.source.memory.arrays import to_numpy

REPEATS = 3  # of one call, to see whether its result stays
ROUNDING = 4  # units in the last place: vectorized code may round a value otherwise at another position

RANDOM_COLLATOR = (
    "collate_fn is random, or keeps state between calls: {evidence}. A feed runs it only at load, so every epoch would "
    "repeat one draw. To mask tokens anew in each epoch, use masked(data, tokenizer); "
    "do other random work in the loop, on the batch"
)
RANDOM_DATASET = (
    "the dataset's items are random, or change between reads: {evidence}. A feed reads them only at load, so every "
    "epoch would repeat one draw. Turn its random transforms off, and augment in the loop, on the batch"
)


class CollatorFailed(ValueError):
    """The collator raised an error."""


class RandomDataset(ValueError):
    """An item differs from one read to the next."""


class Batch(NamedTuple):
    structure: Structure
    arrays: dict[str, np.ndarray]
    dtypes: dict[str, torch.dtype]  # numpy lacks some

    def equals(self, other: "Batch") -> bool:
        if (self.structure, self.dtypes) != (other.structure, other.dtypes):
            return False
        return all(same_values(array, other.arrays[name]) for name, array in self.arrays.items())


def same_values(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape:
        return False
    if one.tobytes() == other.tobytes():
        return True
    return one.dtype.kind in "fc" and np.allclose(one, other, ROUNDING * np.finfo(one.dtype).eps, 0, equal_nan=True)


@dataclass(frozen=True)
class Collation:
    dataset: Any
    collate_fn: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, samples: Sequence[int]) -> Batch:
        return self._collate(self._fetch(samples), samples)

    def refuse_if_random(self, samples: Sequence[int]) -> None:
        """Raises if the collator, or else the dataset, gives these samples differently from call to call."""
        items = self._fetch(samples)
        first = self._collate(items, samples)
        evidence = f"the samples {reprlib.repr(samples)} gave two different batches"
        if not all(first.equals(self._collate(items, samples)) for _ in range(REPEATS)):
            raise ValueError(RANDOM_COLLATOR.format(evidence=evidence))
        if not all(first.equals(self(samples)) for _ in range(REPEATS)):
            raise RandomDataset(RANDOM_DATASET.format(evidence=evidence))

    def refuse_if_drawing(self, samples: Sequence[int], evidence: str) -> None:
        """For a difference that has been seen once, and may be too rare to come again."""
        has_drawn = randomness.watch()
        items = self._fetch(samples)
        if has_drawn():
            raise RandomDataset(RANDOM_DATASET.format(evidence=evidence))
        self._collate(items, samples)
        if has_drawn():
            raise ValueError(RANDOM_COLLATOR.format(evidence=evidence))

    def _fetch(self, samples: Sequence[int]) -> Any:
        if fetch_all := getattr(self.dataset, "__getitems__", None):
            return fetch_all(list(samples))
        return [self.dataset[sample] for sample in samples]

    def _collate(self, items: Any, samples: Sequence[int]) -> Batch:
        items = _copied(items)
        try:
            batch = self.collate_fn(items)
        except Exception as error:
            raise CollatorFailed(
                f"the collator failed on the samples {reprlib.repr(samples)} ({type(error).__name__}: {error}); "
                "pass your DataLoader's as collate_fn. It must take any number of samples, from one up, and it gets "
                "every column, so remove those that Trainer would, such as text"
            ) from error
        structure, tensors = take_apart(batch)
        arrays = {name: to_numpy(tensor).copy() for name, tensor in tensors.items()}  # it may reuse its buffers
        return Batch(structure, arrays, {name: tensor.dtype for name, tensor in tensors.items()})


def _copied(item: Any) -> Any:
    """Collators pop keys and edit values. `deepcopy` would copy the whole storage behind each view of a tensor."""
    if isinstance(item, torch.Tensor):
        return item.clone()
    if isinstance(item, np.ndarray):
        return item.copy()
    if isinstance(item, MutableMapping):
        other = copy.copy(item)
        other.update({key: _copied(value) for key, value in item.items()})
        return other
    if type(item) is list:
        is_flat = bool(item) and type(item[0]) is type(item[-1]) in (int, float)
        return item.copy() if is_flat else list(map(_copied, item))
    if type(item) is tuple:
        return tuple(map(_copied, item))
    return type(item)(*map(_copied, item)) if isinstance(item, tuple) and hasattr(item, "_fields") else item
