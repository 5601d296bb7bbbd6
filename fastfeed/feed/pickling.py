"""Turn a feed's loaded data into the plain record that a pickle holds, and back.

The record is a stored format, whose version is `pickles.FEED_RECORD`. It holds builtin values, tensors and arrays,
and no class of fastfeed's, so classes are free to move. Its keys are the dataclasses' field names, so changing one of
those needs a new version and a step in migrations/. Whatever can be computed again, such as a pack plan, is left out.
"""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from fastfeed.backends.operands import Corpus, Field, Masker
from fastfeed.feed import residency
from fastfeed.feed.columns.pipeline import ColumnPipeline
from fastfeed.feed.columns.store import Encoding, Output, StoredTable, WindowStarts
from fastfeed.feed.dataloader import LoaderPipeline, Workers
from fastfeed.feed.mixing import Mixing, Phase
from fastfeed.feed.options import Options
from fastfeed.feed.order import Lengths
from fastfeed.feed.pipeline import Pipeline
from fastfeed.feed.tokens.pipeline import StoredTokens, TokenPipeline
from fastfeed.feed.tokens.samples import Boundaries
from fastfeed.source.collated.batches import CollatedFormat, Leaf, take_apart
from fastfeed.source.files.binary import Stored
from fastfeed.source.slices import Bits, Joined, Selected, Sliceable, chunks, joined, ones
from fastfeed.source.tokens import Stretches, Tokens

Record = dict[str, Any]


def to_record(pipeline: Pipeline) -> Record:
    if isinstance(pipeline, LoaderPipeline):
        return {"dataloader": (pipeline.dataset, pipeline.collate_fn, pipeline.workers.arguments, pipeline.reason)}
    mixing = pipeline.order.mixing
    record = {
        "staged": pipeline.placement.staged,
        "mixing": mixing and (mixing.names, mixing.sizes, mixing.given, list(map(tuple, mixing.history))),
    }
    if isinstance(pipeline, TokenPipeline):
        return record | {"tokens": _record_tokens(pipeline.stored)}
    assert isinstance(pipeline, ColumnPipeline)
    return record | {"table": _record_table(pipeline.table)}


def from_record(record: Record, options: Options, seed: int) -> Pipeline:
    if "dataloader" in record:
        dataset, collate_fn, arguments, reason = record["dataloader"]
        return LoaderPipeline(dataset, collate_fn, Workers(arguments), reason)
    placement = residency.place(options, record["staged"])
    mixing = None
    if record["mixing"]:
        names, sizes, given, history = record["mixing"]
        mixing = Mixing(names, sizes, given, seed, tuple(Phase(*phase) for phase in history))
    with torch.inference_mode(False):
        if "tokens" in record:
            return TokenPipeline(_restore_tokens(record["tokens"]), mixing, placement, options, seed)
        return ColumnPipeline(_restore_table(record["table"]), mixing, placement, options.ignore_index)


def _record_tokens(stored: StoredTokens) -> Record:
    tokens = stored.tokens
    if isinstance(tokens, Corpus):
        values: Record = {"corpus": (tokens.tokens, tokens.loss_mask, tokens.loss_mask_on_host)}
    else:
        loss_mask = None if tokens.loss_mask is None else _record_values(tokens.loss_mask, is_mask=True)
        values = {"on_disk": (_record_values(tokens.ids, is_mask=False), tokens.width, tokens.offsets, loss_mask)}
    sources = [vars(each) | {"stretches": each.stretches and tuple(each.stretches)} for each in stored.sources]
    return vars(stored) | {"tokens": values, "sources": sources}


def _restore_tokens(record: Record) -> StoredTokens:
    tokens: Corpus | Tokens
    if "corpus" in record["tokens"]:
        tokens = Corpus(*record["tokens"]["corpus"])
    else:
        ids, width, offsets, loss_mask = record["tokens"]["on_disk"]
        tokens = Tokens(Reopened(ids), width, offsets, loss_mask and Reopened(loss_mask), on_disk=True)
    sources = [
        Boundaries(**each | {"stretches": each["stretches"] and Stretches(*each["stretches"])})
        for each in record["sources"]
    ]
    return StoredTokens(tokens, sources, record["overflowed"], record["fingerprint"])


def _record_table(table: StoredTable) -> Record:
    outputs = {name: (vars(each.field), vars(each.encoding), each.shape) for name, each in table.outputs.items()}
    return vars(table) | {
        "outputs": outputs,
        "starts": table.starts and tuple(table.starts),
        "masker": table.masker and vars(table.masker),
        "layout": table.layout and _record_layout(table.layout),
        "maps": (),  # the record holds those files' values
    }


def _restore_table(record: Record) -> StoredTable:
    # Outputs that share their offsets share their lengths too.
    lengths_of = functools.cache(lambda offsets: Lengths.of(offsets.cpu().numpy(), offsets.device))
    outputs = {}
    for name, (field, encoding, shape) in record["outputs"].items():
        lengths = None if field["offsets"] is None else lengths_of(field["offsets"])
        outputs[name] = Output(Field(**field), Encoding(**encoding), shape, lengths)
    layout = None
    if record["layout"]:  # its tensors get the names that `take_apart` gives them today
        example, leaves = record["layout"]
        structure, tensors = take_apart(example)
        names = {list(leaves)[int(index)]: name for name, index in tensors.items()}
        layout = CollatedFormat(structure, {names[name]: Leaf(**leaf) for name, leaf in leaves.items()})
        outputs = {names[name]: output for name, output in outputs.items()}
    parts: Record = {
        "outputs": outputs,
        "starts": record["starts"] and WindowStarts(*record["starts"]),
        "masker": record["masker"] and Masker(**record["masker"]),
        "layout": layout,
    }
    return StoredTable(**record | parts)


def _record_layout(layout: CollatedFormat) -> tuple[Any, dict[str, Record]]:
    """An example batch stands for the structure of the collator's batches. Each tensor in it holds its leaf's index."""
    example = layout.structure.build({name: torch.tensor(at, device="cpu") for at, name in enumerate(layout.leaves)})
    return example, {name: vars(leaf) for name, leaf in layout.leaves.items()}


def _record_values(part: Sliceable, is_mask: bool) -> tuple[Any, ...]:
    """Describe values that stay on disk, as `(kind, *operands)`. Files go by their paths, and the rest by value."""
    match part:
        case Reopened():
            return part.record
        case Stored():
            return "file", part.path, part.piece_dtype, len(part), part._offset, part.stamp._status
        case Bits():
            return "bits", _record_values(part._packed, is_mask=False), len(part)
        case Joined():
            return "joined", [_record_values(shard, is_mask) for shard in part._parts]
        case Selected():
            return "selected", _record_values(part._part, is_mask), part._starts, part._offsets
    if not is_mask or not len(part):
        return "array", np.concatenate([values for _, values in chunks(part)] or [part[:]])
    if all(values.all() for _, values in chunks(part)):
        return "ones", len(part)
    packed = np.concatenate([np.packbits(values != 0, bitorder="little") for _, values in chunks(part)])
    return "bits", ("array", packed), len(part)


def open_values(record: Collection[Any]) -> Sliceable:
    """Open what `_record_values` described. Reading a file that has changed since then raises."""
    match record:
        case "file", path, dtype, count, offset, status:
            stored = Stored(path, dtype, count, offset)
            stored.stamp.check(status)
            return stored
        case "bits", packed, count:
            return Bits(open_values(packed), count)
        case "joined", shards:
            return joined(list(map(open_values, shards)))
        case "selected", part, starts, offsets:
            return Selected(open_values(part), starts, offsets)
        case "ones", count:
            return ones(count)
    _, array = record
    return array


class Reopened:
    """Opens recorded values when they are first read, so that a missing file does not fail the whole pickle."""

    def __init__(self, record: tuple[Any, ...]) -> None:
        self.record = record

    @functools.cached_property
    def _values(self) -> Sliceable:
        return open_values(self.record)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, span: slice) -> np.ndarray:
        return self._values[span]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._values, name)
