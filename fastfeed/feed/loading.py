"""Read the data that the user hands a feed, with or without a collator, into a pipeline."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from fastfeed import source
from fastfeed.backends.devices import free_bytes
from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed.columns.pipeline import ColumnPipeline, load_table
from fastfeed.feed.options import Options
from fastfeed.feed.pipeline import Pipeline
from fastfeed.feed.tokens.pipeline import load_tokens
from fastfeed.source.collated import read
from fastfeed.source.collated.calls import Collation
from fastfeed.source.mix import Mix
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import is_paths_or_text
from fastfeed.source.tokens import Tokens

Collator = Callable[[list[Any]], Any]


class Given(NamedTuple):
    """The arguments that a feed keeps for Trainer, which compares its own collator or applies it. Pickles omit them."""

    dataset: Any = None
    collate_fn: Collator | None = None


def load(data: Any, read_options: ReadOptions, options: Options, seed: int, reading: Reading) -> Pipeline:
    with torch.inference_mode(False):
        loaded: Any = (Mix.read if isinstance(data, Mix) else source.read)(data, read_options, reading)
        first = next(iter(loaded.sources.values())) if isinstance(data, Mix) else loaded
        return (load_tokens if isinstance(first, Tokens) else load_table)(loaded, options, seed)


def load_collated(dataset: Any, collate_fn: Collator, batch_size: int, options: Options, seed: int) -> Pipeline:
    room = free_bytes(options.device) if options.residency == "device" else None
    with torch.inference_mode(False):
        return load_table(read.read(Collation(dataset, collate_fn), batch_size, room), options, seed)


def check_collator(data: Any, collate_fn: Any, options: ReadOptions) -> None:
    if not callable(collate_fn):
        raise TypeError(f"collate_fn={collate_fn!r:.40} is not callable; pass a function from samples to a batch")
    if not _is_dataset(data):
        raise TypeError(
            f"collate_fn takes the samples of a list or a map-style dataset, and the data is a {type(data).__name__}; "
            "pass such a dataset or a list of the samples, with no builder around it, or leave out collate_fn"
        )
    names = ("seq_len", "overflow", "pad_id", "eos_id", "tokenizer", "token_dtype")
    given = [name for name in names if getattr(options, name) is not None]
    given += ["pack"] * options.pack + ["ignore_index"] * (options.ignore_index != IGNORE_INDEX)
    if given:
        raise ValueError(f"{given[0]} has no effect beside collate_fn, which makes the whole batch; leave out either")


def could_take_collator(data: Any, pipeline: Pipeline) -> bool:
    """Whether the data is a dataset of dicts that is served as columns, so that Trainer's collator could take it."""
    serves_dicts = isinstance(pipeline, ColumnPipeline) and not pipeline.table.positional
    return serves_dicts and _is_dataset(data) and not is_paths_or_text(data)


def _is_dataset(data: Any) -> bool:
    """Whether indexing the data gives samples. A feed takes a tuple or a mapping for columns instead."""
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    is_table = hasattr(data, "iloc") or hasattr(data, "schema")  # pandas and Arrow index their columns
    is_other = isinstance(data, str | bytes | os.PathLike | tuple | Mapping | IterableDataset)
    return is_indexed and not is_table and not is_other
