"""Read a map-style dataset that comes with no collator."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import default_collate

from fastfeed.notices import notice
from fastfeed.progress import progress
from fastfeed.source.arrays import Array
from fastfeed.source.collated import read as collated
from fastfeed.source.collated.calls import Collation, watch_generators
from fastfeed.source.options import Empty
from fastfeed.source.table import Columns, Table, from_mapping, from_tuple

BATCH_SIZE = 64  # at which nested samples are checked; the default collator does the same at any


def from_dataset(dataset: Any) -> Table | Columns:
    """Read a map-style dataset once, so whatever it does at random is done once."""
    if not len(dataset):
        raise Empty("the dataset is empty; there is nothing to serve")
    items = dataset if type(dataset) is list else _items(dataset)
    first = items[0]
    if isinstance(first, Array):
        return from_tuple([items], [None])
    if not isinstance(first, Mapping | list | tuple):
        raise TypeError(
            f"the dataset's items are of type {type(first).__name__}; return tensors, tuples or dicts, "
            "or pass a collate_fn that does"
        )
    fields = set if isinstance(first, Mapping) else len
    for at, item in enumerate(items):
        if type(item) is not type(first) or fields(item) != fields(first):
            raise ValueError(f"item {at} of the dataset has other fields than item 0; give them all the same")
    if isinstance(first, Mapping):
        return from_mapping({name: [item[name] for item in items] for name in first})
    if any(map(_is_nested, first)):
        nested = collated.read(Collation(items, default_collate), BATCH_SIZE)
        return replace(nested, positional=True, reason="it is a tuple")
    return from_tuple(list(zip(*items, strict=True)))


def _items(dataset: Any) -> list[Any]:
    with progress("reading the dataset", len(dataset)) as advance:
        items = [dataset[0]]
        has_drawn = watch_generators()  # after the first item, whose imports may draw
        for index in range(1, len(dataset)):
            items.append(dataset[index])
            advance(1)
    if has_drawn():
        notice(
            "the dataset draws random numbers, and a feed reads it once, so every epoch repeats that draw; "
            "turn its random transforms off, and augment in the loop, on the batch"
        )
    return items


def _is_nested(member: Any) -> bool:
    """Whether a member of a sample is more than one array could hold."""
    if not isinstance(member, list | tuple):
        return isinstance(member, Mapping)
    shapes = {tuple(part.shape) if isinstance(part, Array) else () for part in member}
    return any(map(_is_nested, member)) or (isinstance(member, tuple) and len(shapes) > 1)
