"""Turn a dataset and its collator into a table, or refuse a collator whose batches a feed would not reproduce.

Nothing is assumed about the collator. Every sample is collated twice:
1. alone, which gives its values and its lengths;
2. in a batch with the longest samples, which gives its padding, and shows whether its values depend on the others.
Then batches of other sizes and lengths are predicted, and compared with the collator's.
"""

import reprlib
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import numpy as np
import torch

from fastfeed.notices import notice
from fastfeed.progress import progress
from fastfeed.source.collated.batches import CollatedFormat, take_apart
from fastfeed.source.collated.calls import (
    Batch,
    Collation,
    check_estimate,
    preserved_generators,
    same_values,
    watch_generators,
)
from fastfeed.source.collated.rows import Collector, Rows
from fastfeed.source.table import Table

TRIALS = 8  # random batches of each size

IN_THE_LOOP = "A feed stores each sample by itself, so do that step in the loop, on the batch"
WITHOUT_COLLATOR = "leave out collate_fn and pass pack=True"


def read(collation: Collation, batch_size: int, free_on_device: int | None = None) -> Table:
    if not len(collation):
        raise ValueError("the dataset is empty; there is nothing to serve")
    with preserved_generators(), progress("collating", 2 * len(collation)) as advance:
        check_estimate(collation, free_on_device)
        has_drawn = watch_generators()  # after the first calls, whose imports may draw
        table = _Reader(collation, batch_size).table(advance)
        if has_drawn():
            notice(
                "the dataset or collate_fn draws random numbers, though no sample came out in two ways. A feed runs "
                "them only at load, so a rare random change is lost; do it in the loop, on the batch"
            )
    return table


class _Reader:
    def __init__(self, collation: Collation, batch_size: int) -> None:
        self._collation = collation
        self._count = len(collation)
        self._batch_size = max(min(batch_size, self._count), 2)
        self._random = np.random.default_rng(0)  # so that every rank makes the same calls
        self._rows: dict[str, Rows] = {}
        collation.refuse_if_random(list(range(min(self._batch_size, self._count))))
        self._first = collation([0])
        self._batch_dims = self._find_batch_dims()

    def table(self, advance: Callable[[int], None]) -> Table:
        self._collate_alone(advance)
        self._learn_padding(advance)
        for samples in self._trials():
            for name, rows in self._batch(samples).items():
                if not self._rows[name].predicts(samples, rows):
                    self._refuse_values(name, samples, rows)
        stored = {
            name: rows.stored(self._first.dtypes[name], self._batch_dims[name]) for name, rows in self._rows.items()
        }
        columns = {name: column for name, (leaf, column) in stored.items() if not leaf.is_empty}
        if not columns:
            raise ValueError("collate_fn gives no tensor that holds a value; return the samples as torch tensors")
        layout = CollatedFormat(self._first.structure, {name: leaf for name, (leaf, _) in stored.items()})
        return Table(columns, reason="it has a collate_fn", layout=layout)

    def _find_batch_dims(self) -> dict[str, int]:
        """Find the dimension of each tensor that goes from 1 to 2 when a sample is given twice."""
        self._check_container_types()
        twice = self._checked([0, 0])
        dims = {}
        for name, array in self._first.arrays.items():
            one, two = array.shape, twice.arrays[name].shape
            fitting = [dim for dim in range(len(one)) if one[dim] == 1 and two == (*one[:dim], 2, *one[dim + 1 :])]
            if not fitting:
                self._refuse_shapes(name, [0, 0], f"{list(one)} for one sample and {list(two)} for two")
            dims[name] = fitting[0]
        return dims

    def _check_container_types(self) -> None:
        tensors = dict.fromkeys(self._first.arrays, torch.empty(0))
        try:
            is_rebuilt = take_apart(self._first.structure.build(tensors))[0] == self._first.structure
        except (TypeError, ValueError):
            is_rebuilt = False
        if not is_rebuilt:
            raise ValueError(
                "collate_fn gives a container that cannot be built again from its members; "
                "return plain dicts, tuples or lists"
            )

    def _collate_alone(self, advance: Callable[[int], None]) -> None:
        collectors = {name: Collector() for name in self._batch_dims}
        for sample in range(self._count):
            for name, rows in self._batch([sample]).items():
                collectors[name].add(rows[0, ...])
            advance(1)
        for name, collector in collectors.items():
            self._rows[name] = Rows(collector, self._count, self._first.arrays[name].dtype)

    def _learn_padding(self, advance: Callable[[int], None]) -> None:
        longest = sorted({int(lengths.argmax()) for lengths in self._lengths()})
        order = self._random.permutation(self._count).tolist()
        step = max(self._batch_size - len(longest), 1)
        for start in range(0, self._count, step):
            learnt = order[start : start + step]
            samples = learnt + (longest or order[: step - len(learnt)])  # the last ones get company too
            for name, rows in self._batch(samples).items():
                if not all(self._rows[name].learn(sample, rows[at, ...]) for at, sample in enumerate(samples)):
                    self._refuse_values(name, samples, rows)
            advance(len(learnt))

    def _trials(self) -> Iterator[list[int]]:
        """Yield random batches, and batches of neighbours: in the dataset, and in length, from the shortest up."""
        orders = [np.arange(self._count), *(lengths.argsort(kind="stable") for lengths in self._lengths())]
        for size in sorted({min(size, self._count) for size in (2, self._batch_size - 1, self._batch_size)}):
            for _ in range(TRIALS):
                yield self._random.choice(self._count, size, replace=False).tolist()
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
        for name, array in arrays.items():
            first = self._first.arrays[name]
            dim = self._batch_dims[name]
            if array.ndim != first.ndim or array.shape[dim] != len(samples):
                shapes = f"{list(first.shape)} for sample 0 and {list(array.shape)} for {reprlib.repr(samples)}"
                self._refuse_shapes(name, samples, shapes)
            if dim:
                arrays[name] = np.moveaxis(array, dim, 0)
        return arrays

    def _checked(self, samples: Sequence[int]) -> Batch:
        """Collate, and refuse a batch that lacks the first one's structure and dtypes."""
        batch = self._collation(samples)
        if batch.structure != self._first.structure:
            self._refuse(
                samples,
                f"{self._first.structure.difference(batch.structure)}. A feed varies only tensors between "
                "batches, so return that as a tensor with a row for each sample, or leave it out and look it up by an "
                f"index in the loop. If it describes documents that share a row, {WITHOUT_COLLATOR}",
            )
        for name, dtype in self._first.dtypes.items():
            if batch.dtypes[name] != dtype:
                self._refuse(
                    samples,
                    f"`{name}` is {dtype} for sample 0 and {batch.dtypes[name]} for {reprlib.repr(samples)}; "
                    "give it one dtype",
                )
        return batch

    def _refuse_shapes(self, name: str, samples: Sequence[int], shapes: str) -> NoReturn:
        self._refuse(
            samples,
            f"`{name}` has no dimension with one row for each sample: its shape is {shapes}. If it flattens documents "
            f"into one row, {WITHOUT_COLLATOR}; if it makes a constant or a mask for the whole batch, "
            "or joins, drops, counts or doubles samples (as preference collators do), do that step in the loop",
        )

    def _refuse_values(self, name: str, samples: Sequence[int], rows: np.ndarray) -> NoReturn:
        known = self._rows[name]
        for sample in samples:
            if not same_values(self._batch([sample])[name][0, ...], known.alone(sample)):
                self._refuse(
                    samples,
                    f"`{name}` came out in two ways for sample {sample}, so collate_fn or the dataset is random, or "
                    "keeps state. To mask tokens, use masked(data, tokenizer); do other such work in the loop",
                )
        places = [[at for at in range(len(rows)) if known.holds(sample, rows[at, ...])] for sample in samples]
        has_same_rows = all(places) and len({at for found in places for at in found}) == len(rows)
        if has_same_rows and any(at not in found for at, found in enumerate(places)):
            self._refuse(
                samples,
                f"it sorts or reorders the rows of `{name}`. Keep the samples' order, and sort in the loop; "
                "pack_padded_sequence needs no sorting with enforce_sorted=False",
            )
        self._refuse(
            samples,
            f"a sample's `{name}` depends on the other samples in its batch: the samples {reprlib.repr(samples)} "
            f"together are not what each is alone, padded at one end to the longest. {IN_THE_LOOP}, "
            "or do it to each sample in the dataset. A matmul counts, since its rounding depends on the batch",
        )

    def _refuse(self, samples: Sequence[int], cause: str) -> NoReturn:
        """Raise with `cause`, after ruling out randomness, which can show as any kind of difference."""
        self._collation.refuse_if_random(samples)
        self._collation.refuse_if_drawing(samples, "it draws random numbers, and two of its batches did not agree")
        raise ValueError(f"a feed cannot reproduce this collate_fn's batches: {cause}")
