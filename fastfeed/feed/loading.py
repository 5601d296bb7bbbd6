"""Read the data that the user hands a feed into a pipeline. What cannot be stored takes the DataLoader path."""

from collections.abc import Callable, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset, default_collate

from fastfeed import source
from fastfeed.backends.devices import free_bytes
from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed.columns.pipeline import ColumnPipeline, load_table
from fastfeed.feed.dataloader import LoaderPipeline, Workers
from fastfeed.feed.options import Options
from fastfeed.feed.pipeline import Pipeline
from fastfeed.feed.tokens.pipeline import TokenPipeline, load_tokens
from fastfeed.source.arrays import Array
from fastfeed.source.as_table import TableDescription
from fastfeed.source.collated import read, trial
from fastfeed.source.collated.batches import Collation
from fastfeed.source.collated.snapshot import Part
from fastfeed.source.collated.trial import Unstorable
from fastfeed.source.dataset import NotColumns, is_dataset, is_plain_tensors
from fastfeed.source.mix import Mix
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import is_paths_or_text
from fastfeed.source.split import Side
from fastfeed.source.tokens import Tokens

Collator = Callable[[list[Any]], Any]

ROW_OPTIONS = ("seq_len", "overflow", "pack", "eos_id", "tokenizer", "token_dtype", "ignore_index", "pad_id")


@dataclass(frozen=True)
class Given:
    """What the feed keeps of its arguments, to read the dataset again or to run Trainer's collator on it."""

    workers: Workers = field(default_factory=Workers)
    dataset: Any = None  # None unless the data has samples that a collator could take
    collate_fn: Collator | None = None
    read_options: ReadOptions = field(default_factory=ReadOptions)
    largest_batch: int = 1  # at which the collator is tried
    obstacle: str | None = None  # why the arguments alone rule out storing the data
    is_sampled: bool = False
    built_with: dict[str, Any] = field(default_factory=dict)  # what a builder around the dataset sets in its table
    is_built: bool = False  # whether a builder is around the dataset
    is_side: bool = False  # whether the data is one side of a split

    @property
    def row_options(self) -> list[str]:
        """The arguments that were given for the feed's own way of making rows, which a collator would bypass."""
        defaults = {"pack": False, "ignore_index": IGNORE_INDEX}
        return [name for name in ROW_OPTIONS if getattr(self.read_options, name) != defaults.get(name)]

    @property
    def runs_code(self) -> bool:
        """Whether a batch comes from the user's code, and not from plain values."""
        dataset = self.dataset
        is_plain_arrow = hasattr(dataset, "with_format") and getattr(dataset, "format", {}).get("type") != "custom"
        is_plain = dataset is None or type(dataset) is list or is_plain_tensors(dataset) or is_plain_arrow
        return self.collate_fn is not None or not is_plain


def with_dataset(given: Given) -> Given:
    """Find the dataset in the data that was given. An array or a list of paths counts only if it must be indexed."""
    data, collate_fn, obstacle = given.dataset, given.collate_fn, given.obstacle
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn={collate_fn!r:.40} is not callable; pass a function from samples to a batch")
    found = replace(given, is_side=isinstance(data, Side))
    if isinstance(data, TableDescription):
        found = replace(found, dataset=data.dataset, built_with=data.built_with, is_built=True)
    dataset = found.dataset
    if isinstance(dataset, IterableDataset) and found.row_options and collate_fn is None:
        return replace(found, dataset=None)  # reading it then points to StreamFeed
    if isinstance(dataset, IterableDataset):
        found = replace(found, obstacle="the dataset is iterable")
    elif hasattr(dataset, "__getitem__") and not isinstance(dataset, Sized):
        found = replace(found, obstacle="the dataset has no length")
    elif not is_dataset(dataset):
        if collate_fn is not None or obstacle:
            raise TypeError(
                f"{'collate_fn' if collate_fn else 'DataLoader'} takes the samples of a list or a dataset, and the "
                f"data is a {type(data).__name__}; pass such a dataset, with no builder around it but in_16_bits, "
                "by_length or as_columns. For `split` and `mix`, torch has random_split and ConcatDataset"
            )
        return replace(found, dataset=None)
    elif (isinstance(dataset, Array) or is_paths_or_text(dataset)) and collate_fn is None and not obstacle:
        return replace(found, dataset=None)
    if collate_fn is not None and found.row_options:
        raise ValueError(
            f"{found.row_options[0]} has no effect beside collate_fn, which makes the whole batch; leave out either"
        )
    return found


def load(data: Any, given: Given, options: Options, seed: int, reading: Reading) -> Pipeline:
    """`data` is read as the feed's own rules say, unless there is a collator."""
    try:
        if given.obstacle:
            raise Unstorable(given.obstacle)
        if given.runs_code and given.workers.are_initialized:
            raise Unstorable("worker_init_fn may change the samples")
        with torch.inference_mode(False):
            if given.collate_fn is not None:
                room = free_bytes(options.device) if options.residency == "device" else None
                table = read.read(Collation(given.dataset, given.collate_fn), given.largest_batch, room)
                return load_table(replace(table, **given.built_with), options, seed)
            loaded: Any = (Mix.read if isinstance(data, Mix) else source.read)(data, given.read_options, reading)
            first = next(iter(loaded.sources.values())) if isinstance(data, Mix) else loaded
            return (load_tokens if isinstance(first, Tokens) else load_table)(loaded, options, seed)
    except Unstorable as error:
        if given.collate_fn is None and data is not given.dataset:
            raise
        if isinstance(error, NotColumns) and not (given.is_sampled or _has_default_batch(data, given.largest_batch)):
            raise
        return through_dataloader(given, options, error.reason)


def _has_default_batch(dataset: Any, batch_size: int) -> bool:
    try:
        default_collate([dataset[index] for index in range(min(batch_size, len(dataset)))])
    except (TypeError, RuntimeError):
        return False
    return True


def through_dataloader(given: Given, options: Options, reason: str) -> LoaderPipeline:
    of_storing = {
        "residency='device'": options.residency == "device",
        "vocab_size": options.vocab_size,
        "output='pair'": options.output == "pair",
    }
    names = [name for name, is_given in of_storing.items() if is_given]
    if names := names + ([] if given.collate_fn else given.row_options):
        raise ValueError(
            f"{names[0]} needs stored data, and the dataset runs in a DataLoader, since {reason}; "
            "leave it out, and do any padding, cutting or masking in a collate_fn"
        )
    return LoaderPipeline(given.dataset, given.collate_fn, given.workers, reason)


def watched(given: Given, pipeline: Pipeline) -> list[Part]:
    """Return the state of the user's dataset and code that the stored batches depend on."""
    is_built = given.built_with and given.collate_fn is None  # a builder holds its own reading of the data
    is_table = isinstance(pipeline, ColumnPipeline) and isinstance(given.dataset, list | TensorDataset)
    if isinstance(pipeline, LoaderPipeline) or not (given.runs_code or is_table) or is_built:
        return []
    make = Collation(given.dataset, given.collate_fn).alone if given.collate_fn else given.dataset.__getitem__
    return trial.watch(make, given.dataset, given.collate_fn)


def check_order(pipeline: Pipeline, name: str) -> None:
    if pipeline.order.mixing or pipeline.order.lengths:
        builder = "mix" if pipeline.order.mixing else "by_length"
        raise ValueError(f"both {builder} and the {name} would choose the order of the rows; leave out either")


def check_indexable(given: Given, pipeline: Pipeline, name: str) -> None:
    """Refuse a sampler unless row i of the pipeline is what the user knows as sample i."""
    check_order(pipeline, name)
    is_whole: Any = not given.read_options.pack
    numbers = pipeline.table.numbers[0] if isinstance(pipeline, ColumnPipeline) else None
    if isinstance(pipeline, TokenPipeline) and not (tokens := pipeline.stored.sources[0]).is_stream:
        numbers = tokens.numbers
        lengths = np.array([tokens.seq_len]) if tokens.offsets is None else np.diff(tokens.offsets)
        is_whole &= lengths.min() > 0 and pipeline.count == pipeline.fingerprint["documents"]
    if numbers is not None:  # one side of a split counts its own rows, as a Subset does
        is_whole &= (np.diff(numbers) > 0).all() and (given.is_side or numbers[-1] == len(numbers) - 1)
    if not is_whole:
        raise ValueError(
            f"the {name} chooses documents by their indices, and the feed packs, cuts or drops some; give each "
            "document one row (no pack, no empty documents, and overflow='truncate' or a larger seq_len), "
            "or weigh groups of documents with mix"
        )
