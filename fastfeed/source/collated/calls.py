"""Call a collator as DataLoader does, and refuse one that is random, or whose results would not fit in memory."""

import contextlib
import copy
import pickle
import random
import reprlib
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fastfeed.backends.devices import CPU, free_bytes
from fastfeed.source.arrays import to_numpy
from fastfeed.source.collated.batches import Structure, take_apart
from fastfeed.upstream.torch import pytree

REPEATS = 3  # times that one call is made, to see whether its result stays
ROUNDING = 4  # units in the last place: vectorized code may round a value otherwise at another position
SAMPLES = 32  # from which the size of the whole is estimated
SAMPLED_BYTES = 256 << 20  # or as many samples as fill these
COPIES = 2  # the data is in host memory twice while it loads: as it was collated, and as it is stored

RANDOM_COLLATOR = (
    "collate_fn is random, or keeps state between calls: {evidence}. A feed runs it only at load, so every epoch would "
    "repeat one draw. To mask tokens anew in each epoch, use masked(data, tokenizer); "
    "do other random work in the loop, on the batch"
)
RANDOM_DATASET = (
    "the dataset's items are random, or change between reads: {evidence}. A feed reads them only at load, so every "
    "epoch would repeat one draw. Turn its random transforms off, and augment in the loop, on the batch"
)


class TooLarge(MemoryError, ValueError):
    """The collated data is larger than the free memory."""


class CollatorFailed(ValueError):
    """The collator raised an error."""


class RandomDataset(ValueError):
    """An item differs from one read to the next."""


class Batch(NamedTuple):
    structure: Structure
    arrays: dict[str, np.ndarray]
    dtypes: dict[str, torch.dtype]  # kept beside the arrays, since numpy lacks some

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
    """A dataset and its collator. Calling it with the numbers of samples gives their batch."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, samples: Sequence[int]) -> Batch:
        return self._collate(self._fetch(samples), samples)

    def refuse_if_random(self, samples: Sequence[int]) -> None:
        """Raise if the collator, or else the dataset, gives these samples differently from call to call."""
        items = self._fetch(samples)
        first = self._collate(items, samples)
        evidence = f"the samples {reprlib.repr(samples)} gave two different batches"
        if not all(first.equals(self._collate(items, samples)) for _ in range(REPEATS)):
            raise ValueError(RANDOM_COLLATOR.format(evidence=evidence))
        if not all(first.equals(self(samples)) for _ in range(REPEATS)):
            raise RandomDataset(RANDOM_DATASET.format(evidence=evidence))

    def refuse_if_drawing(self, samples: Sequence[int], evidence: str) -> None:
        """Raise if either draws random numbers. This explains a difference that is too rare to come again."""
        has_drawn = watch_generators()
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


def _copied(items: Any) -> Any:
    """Copy samples, since collators edit them. `deepcopy` would copy the whole storage behind each view of a tensor."""

    def is_flat_list(part: Any) -> bool:
        return type(part) is list and bool(part) and type(part[0]) is type(part[-1]) in (int, float)

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.clone()
        if isinstance(leaf, MutableMapping):  # a class that pytree does not know, such as BatchEncoding
            leaf = copy.copy(leaf)
            leaf.update(_copied(dict(leaf)))
        return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf

    return pytree.tree_map(of_leaf, items, is_leaf=is_flat_list)


@contextlib.contextmanager
def preserved_generators() -> Iterator[None]:
    """Restore Python's, numpy's and torch's global random generators after the block."""
    of_python = random.getstate()
    of_numpy = np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def watch_generators() -> Callable[[], bool]:
    """Return a function that tells whether one of the host's generators has moved since this call."""
    before = _states()
    return lambda: _states() != before


def _states() -> tuple[Any, ...]:
    return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().numpy().tobytes()


def check_estimate(collation: Collation, free_on_device: int | None) -> None:
    """Refuse data that would not fit, judged by a sample. `free_on_device` is None if it may stay on the host."""
    count = len(collation)
    sizes: list[int] = []
    least = 0  # as stored: integers may shrink to one byte each
    for sample in np.random.default_rng(0).choice(count, min(count, SAMPLES), replace=False).tolist():
        batch = collation([sample])
        sizes.append(sum(array.nbytes for array in batch.arrays.values()))
        for name, dtype in batch.dtypes.items():
            least += batch.arrays[name].size * (dtype.itemsize if dtype.is_floating_point else 1)
        if sum(sizes) > SAMPLED_BYTES:
            break
    check_host(sum(sizes) * count // len(sizes), f"the {count:,} samples")
    least = least * count // len(sizes)
    if free_on_device is not None and least > free_on_device:
        raise TooLarge(
            f"the {count:,} samples would take about {_in_words(least)} once collated, and the device has "
            f"{_in_words(free_on_device)} free; pass residency='host'"
        )


def check_host(nbytes: int, what: str) -> None:
    free = free_bytes(CPU)
    if free is not None and COPIES * nbytes > free:
        raise TooLarge(
            f"{what} would take about {_in_words(nbytes)} once collated. Loading needs {COPIES} times that in host "
            f"memory, which has {_in_words(free)} free; pass a part of the dataset, pass its columns as files or "
            "memory maps with no collate_fn, or keep the DataLoader"
        )


def _in_words(nbytes: int) -> str:
    return f"{nbytes:,} bytes ({nbytes / 1e9:,.1f} GB)"
