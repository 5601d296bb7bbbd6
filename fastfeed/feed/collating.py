"""A feed's `collate_fn`: which data and arguments go with one."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset

from fastfeed.backends.devices import free_bytes
from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed.columns import ColumnPipeline
from fastfeed.feed.options import Options
from fastfeed.feed.pipeline import Pipeline
from fastfeed.source.collated import read
from fastfeed.source.collated.calls import Collation
from fastfeed.source.options import ReadOptions
from fastfeed.source.read import is_paths_or_text

Collator = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Given:
    """What a feed keeps of its arguments, so that Trainer can compare its collator, or hand it over."""

    dataset: Any = None
    collate_fn: Collator | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled feed holds its tensors, and neither of these."""
        return type(self), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def is_dataset(data: Any) -> bool:
    """Whether DataLoader would index it for samples. A feed takes a tuple or a mapping for columns."""
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    is_table = hasattr(data, "iloc") or hasattr(data, "schema")  # pandas and Arrow index their columns
    return (
        is_indexed
        and not is_table
        and not isinstance(data, str | bytes | os.PathLike | tuple | Mapping | IterableDataset)
    )


def could_take_collator(data: Any, pipeline: Pipeline) -> bool:
    """Whether the samples are records that are served as columns, so that Trainer's collator could take them."""
    if not (is_dataset(data) and isinstance(pipeline, ColumnPipeline) and pipeline.serves_dicts):
        return False
    return not is_paths_or_text(data)


def check(data: Any, collate_fn: Any, options: ReadOptions) -> None:
    if not callable(collate_fn):
        raise TypeError(f"collate_fn={collate_fn!r:.40} is not callable; pass a function from samples to a batch")
    if not is_dataset(data):
        raise TypeError(
            f"collate_fn takes the samples of a list or a map-style dataset, and the data is a {type(data).__name__}; "
            "pass such a dataset or a list of the samples, with no builder around it, or leave out collate_fn"
        )
    names = ("seq_len", "overflow", "pad_id", "eos_id", "tokenizer", "token_dtype")
    given = [name for name in names if getattr(options, name) is not None]
    given += ["pack"] * options.pack + ["ignore_index"] * (options.ignore_index != IGNORE_INDEX)
    if given:
        raise ValueError(f"{given[0]} has no effect beside collate_fn, which makes the whole batch; leave out either")


def load(dataset: Any, collate_fn: Collator, batch_size: int, options: Options, seed: int) -> ColumnPipeline:
    room = free_bytes(options.device) if options.residency == "device" else None
    with torch.inference_mode(False):
        return ColumnPipeline(read.read(Collation(dataset, collate_fn), batch_size, room), options, seed)
