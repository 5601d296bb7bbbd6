"""Read a map-style dataset that comes with no collator."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset, TensorDataset, default_collate

from fastfeed.progress import progress
from fastfeed.source.arrays import Array
from fastfeed.source.collated import read as collated
from fastfeed.source.collated.batches import Collation
from fastfeed.source.collated.snapshot import Snapshot
from fastfeed.source.collated.trial import Unstorable, checksum, differs, on_trial
from fastfeed.source.columns import from_mapping, from_tuple
from fastfeed.source.options import Empty
from fastfeed.source.table import Columns, Table

BATCH_SIZE = 64  # at which nested samples are checked; the default collator does the same at any


class NotColumns(Unstorable):
    """The samples are not numbers in the same fields. DataLoader's default collator takes some of those."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.args = (f"{reason}; return tensors, tuples or dicts of one shape, or pass your DataLoader's collate_fn",)


def is_dataset(data: Any) -> bool:
    """Whether indexing the data gives samples. A feed takes a tuple or a mapping for columns instead."""
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    is_table = hasattr(data, "iloc") or hasattr(data, "schema")  # pandas and Arrow index their columns
    is_other = isinstance(data, str | bytes | os.PathLike | tuple | Mapping | IterableDataset)
    return is_indexed and not is_table and not is_other


def is_plain_tensors(data: Any) -> bool:
    """Whether it is a TensorDataset, and no subclass that changes the samples."""
    return isinstance(data, TensorDataset) and type(data).__getitem__ is TensorDataset.__getitem__


def from_dataset(dataset: Any) -> Table | Columns:
    """Read a map-style dataset, or raise Unstorable."""
    if not len(dataset):
        raise Empty("the dataset is empty; there is nothing to serve")
    items = dataset if type(dataset) is list else items_of(dataset)
    first = items[0]
    if isinstance(first, Array):
        return _positional([items], [None])
    if not isinstance(first, Mapping | list | tuple):
        raise NotColumns(f"the dataset's items are of type {type(first).__name__}")
    fields = set if isinstance(first, Mapping) else len
    for at, item in enumerate(items):
        if type(item) is not type(first) or fields(item) != fields(first):
            raise ValueError(f"item {at} of the dataset has other fields than item 0; give them all the same")
    if isinstance(first, Mapping):
        return from_mapping({name: [item[name] for item in items] for name in first})
    if any(map(_is_nested, first)):
        try:
            nested = collated.read(Collation(items, default_collate), BATCH_SIZE)
        except Unstorable as error:
            raise NotColumns(error.reason) from error
        return replace(nested, positional=True, reason="it is a tuple")
    return _positional(list(zip(*items, strict=True)))


def _positional(members: list[Any], names: list[Any] | None = None) -> Table:
    try:
        return from_tuple(members, names)
    except ValueError as error:
        raise NotColumns("the dataset's items hold text, or numbers that differ in shape") from error


def items_of(dataset: Any) -> list[Any]:
    """Read every item twice, since only that shows randomness from a generator that is out of reach."""
    count = len(dataset)
    with progress("reading the dataset", 2 * count) as advance, on_trial(dataset.__getitem__, count, dataset):
        items = []
        for index in range(count):
            items.append(dataset[index])
            advance(1)
        after_one_pass = Snapshot(dataset)
        for index in reversed(range(count)):
            if checksum(items[index]) != checksum(dataset[index]):
                raise Unstorable(differs(index))
            advance(1)
        after_one_pass.restore()
    return items


def _is_nested(member: Any) -> bool:
    """Whether a member of a sample is more than one array could hold."""
    if not isinstance(member, list | tuple):
        return isinstance(member, Mapping)
    shapes = {tuple(part.shape) if isinstance(part, Array) else () for part in member}
    return any(map(_is_nested, member)) or (isinstance(member, tuple) and len(shapes) > 1)
