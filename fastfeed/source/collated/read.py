"""Turn a dataset and its collator into a table, or raise Unstorable if a table would not give its batches.

Nothing is assumed about the collator. Every sample is collated twice:
1. alone, which gives its values and its lengths;
2. in a batch with the longest samples, which gives its padding, and shows whether its values depend on the others.
Then batches of other sizes and lengths are predicted, and compared with the collator's.
"""

import array
import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import numpy as np
import torch

from fastfeed.progress import progress
from fastfeed.source.collated.batches import Batch, CollatedFormat, Collation, same_values, take_apart
from fastfeed.source.collated.rows import Rows
from fastfeed.source.collated.trial import Unstorable, differs, on_trial
from fastfeed.source.table import Table

TRIALS = 8  # random batches of each size


def read(collation: Collation, batch_size: int, free_on_device: int | None = None) -> Table:
    """`free_on_device` is None if the data may stay on the host."""
    count = len(collation)
    if not count:
        raise ValueError("the dataset is empty; there is nothing to serve")
    trial = on_trial(collation.alone, count, collation.dataset, collation.collate_fn)
    with progress("collating", 2 * count) as advance, trial:
        if free_on_device is not None and (least := _least_bytes(collation)) > free_on_device:
            raise Unstorable(f"it would take about {least:,} bytes, and the device has {free_on_device:,} free")
        return _Reader(collation, batch_size).table(advance)


def _least_bytes(collation: Collation) -> int:
    """Estimate the stored size from a few samples. Integers may shrink to one byte each."""
    batches = [collation([int(sample)]) for sample in np.linspace(0, len(collation) - 1, TRIALS)]
    sizes = [(batch.arrays[name].size, dtype) for batch in batches for name, dtype in batch.dtypes.items()]
    return (
        sum(size * (kind.itemsize if kind.is_floating_point else 1) for size, kind in sizes) * len(collation) // TRIALS
    )


class _Reader:
    def __init__(self, collation: Collation, batch_size: int) -> None:
        self._collation = collation
        self._count = len(collation)
        self._batch_size = max(min(batch_size, self._count), 2)
        self._random = np.random.default_rng(0)  # so that every rank makes the same calls
        self._rows: dict[str, Rows] = {}
        self._first = collation([0])
        self._batch_dims = self._find_batch_dims()

    def table(self, advance: Callable[[int], None]) -> Table:
        self._collate_alone(advance)
        self._learn_padding(advance)
        for samples in self._trials():
            for name, rows in self._batch(samples).items():
                if not self._rows[name].predicts(samples, rows):
                    self._refuse_values(name, samples)
        stored = {
            name: rows.stored(self._first.dtypes[name], self._batch_dims[name]) for name, rows in self._rows.items()
        }
        columns = {name: column for name, (leaf, column) in stored.items() if not leaf.is_empty}
        if not columns:
            raise Unstorable("its batches hold no tensor with a value")
        layout = CollatedFormat(self._first.structure, {name: leaf for name, (leaf, _) in stored.items()})
        return Table(columns, reason="it has a collate_fn", layout=layout)

    def _find_batch_dims(self) -> dict[str, int]:
        """Find the dimension of each tensor that goes from 1 to 2 when a sample is given twice."""
        self._check_container_types()
        twice = self._checked([0, 0])
        dims = {}
        for name, each in self._first.arrays.items():
            one, two = each.shape, twice.arrays[name].shape
            fitting = [dim for dim in range(len(one)) if one[dim] == 1 and two == (*one[:dim], 2, *one[dim + 1 :])]
            if not fitting:
                raise Unstorable(f"`{name}` is {list(one)} for one sample and {list(two)} for two")
            dims[name] = fitting[0]
        return dims

    def _check_container_types(self) -> None:
        tensors = dict.fromkeys(self._first.arrays, torch.empty(0))
        try:
            is_rebuilt = take_apart(self._first.structure.build(tensors))[0] == self._first.structure
        except (TypeError, ValueError):
            is_rebuilt = False
        if not is_rebuilt:
            raise Unstorable("its batches have a container that cannot be built again from its members")

    def _collate_alone(self, advance: Callable[[int], None]) -> None:
        values = {name: bytearray() for name in self._batch_dims}
        shapes = {name: array.array("q") for name in self._batch_dims}
        for sample in range(self._count):
            for name, rows in self._batch([sample]).items():
                values[name] += rows.tobytes()
                shapes[name].extend(rows.shape[1:])
            advance(1)
        for name, first in self._first.arrays.items():
            of_samples = np.array(shapes[name], np.int64).reshape(self._count, first.ndim - 1)
            self._rows[name] = Rows(np.frombuffer(values[name], first.dtype), of_samples)

    def _learn_padding(self, advance: Callable[[int], None]) -> None:
        longest = sorted({int(lengths.argmax()) for lengths in self._lengths()})
        order = self._random.permutation(self._count).tolist()
        step = max(self._batch_size - len(longest), 1)
        for start in range(0, self._count, step):
            learnt = order[start : start + step]
            samples = learnt + (longest or order[: step - len(learnt)])  # the last ones get company too
            for name, rows in self._batch(samples).items():
                if not all(self._rows[name].learn(sample, rows[at, ...]) for at, sample in enumerate(samples)):
                    self._refuse_values(name, samples)
            advance(len(learnt))

    def _trials(self) -> Iterator[list[int]]:
        """Yield random batches, and batches of neighbours: in the dataset, and in length, from the shortest up."""
        orders = [np.arange(self._count), *(lengths.argsort(kind="stable") for lengths in self._lengths())]
        for size in sorted({min(size, self._count) for size in (2, self._batch_size - 1, self._batch_size)}):
            for _ in range(TRIALS):
                yield self._random.choice(self._count, size, replace=False).tolist()
            yield [int(self._random.integers(self._count))] * size  # a sampler may repeat a sample
            for order in orders:
                for start in {0, (self._count - size) // 2, self._count - size}:
                    yield order[start : start + size].tolist()
        for order in orders[1:]:  # the shortest, padded to each of several lengths
            for other in np.unique(np.linspace(0, self._count - 1, TRIALS).astype(np.int64)):
                yield order[[other, 0]].tolist()

    def _lengths(self) -> list[np.ndarray]:
        """List the samples' lengths in each dimension that varies, once for all the tensors that share them."""
        return list({lengths.tobytes(): lengths for rows in self._rows.values() for lengths in rows.lengths}.values())

    def _batch(self, samples: Sequence[int]) -> dict[str, np.ndarray]:
        """Collate, and move the samples to each tensor's first dimension."""
        arrays = self._checked(samples).arrays
        for name, each in arrays.items():
            first = self._first.arrays[name]
            dim = self._batch_dims[name]
            if each.ndim != first.ndim or each.shape[dim] != len(samples):
                shapes = f"{list(first.shape)} for sample 0 and {list(each.shape)} for {reprlib.repr(samples)}"
                raise Unstorable(f"`{name}` has no row for each sample: it is {shapes}")
            if dim:
                arrays[name] = np.moveaxis(each, dim, 0)
        return arrays

    def _checked(self, samples: Sequence[int]) -> Batch:
        """Collate, and refuse a batch that lacks the first one's structure and dtypes."""
        batch = self._collation(samples)
        if batch.structure != self._first.structure:
            raise Unstorable(self._first.structure.difference(batch.structure))
        for name, dtype in self._first.dtypes.items():
            if batch.dtypes[name] != dtype:
                raise Unstorable(f"`{name}` is {dtype} in one batch and {batch.dtypes[name]} in another")
        return batch

    def _refuse_values(self, name: str, samples: Sequence[int]) -> NoReturn:
        for sample in samples:
            if not same_values(self._batch([sample])[name][0, ...], self._rows[name].alone(sample)):
                raise Unstorable(differs(sample))
        raise Unstorable(f"a sample's `{name}` depends on the other samples in its batch")
