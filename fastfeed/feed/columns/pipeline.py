"""The pipeline for data that is served as columns: store -> order -> gather."""

import numpy as np
import torch

from fastfeed.backends.operands import Block, Masker
from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed import residency
from fastfeed.feed.columns import store
from fastfeed.feed.columns.collated import CollatedGather
from fastfeed.feed.columns.gather import ColumnGather
from fastfeed.feed.columns.hint import targets_per_row
from fastfeed.feed.columns.outputs import WindowStarts, load_outputs
from fastfeed.feed.columns.roles import holds_ids, holds_labels, servable
from fastfeed.feed.mixing import Mixing
from fastfeed.feed.options import Options
from fastfeed.feed.order import GroupedByLength, Order
from fastfeed.feed.pipeline import Filled, Pipeline
from fastfeed.feed.schedule import Tail
from fastfeed.feed.state import fingerprint_mixture, fingerprint_table
from fastfeed.notices import notice
from fastfeed.source.compose import stacking
from fastfeed.source.compose.mix import Mixture
from fastfeed.source.tables.columns import Column
from fastfeed.source.tables.table import Masking, Table
from fastfeed.source.values.flat import chunks
from fastfeed.source.values.ids import check_ids
from fastfeed.source.values.stamps import unchanged


class ColumnPipeline(Pipeline):
    tail = Tail.UNEVEN

    def __init__(self, data: Table | Mixture[Table], options: Options, seed: int) -> None:
        if isinstance(data, Mixture):
            table = stacking.tables(data.sources)
            parts = list(data.sources.values())
            self.mixing = Mixing(tuple(data.sources), tuple(part.samples for part in parts), data.weights, seed)
            self.fingerprint = fingerprint_mixture({name: fingerprint_table(t) for name, t in data.sources.items()})
        else:
            table = data
            parts = [table]
            self.fingerprint = fingerprint_table(table)
        _check(table, options)
        self.count = table.samples
        self.by_length = table.by_length
        self.mask_probability = table.masking.probability if table.masking else None
        self._numberings = [part.numbering for part in parts]

        table = servable(table, options.ignore_index)
        encodings = store.choose_encodings(table)
        nbytes = sum(encodings[name].nbytes(column) for name, column in table.columns.items())
        self.placement = residency.place(nbytes, any(column.on_disk for column in table.columns.values()), options)
        device = self.placement.device
        pad_id = table.masking.pad_id if table.masking else options.pad_id
        self._outputs = load_outputs(table, encodings, pad_id, options.ignore_index, self.placement)
        stamps = [stamp for column in table.columns.values() for stamp in column.maps]
        self._maps = tuple(dict.fromkeys(stamps)) if self.placement.staged else ()

        ragged = {name: output.lengths for name, output in self._outputs.items() if output.lengths}
        main_lengths = ragged.get(table.main_ragged) or next(iter(ragged.values()), None)
        self._grouped_by = main_lengths if table.by_length else None
        self.order = self._new_order()
        starts = WindowStarts.of(table.windows, device) if table.windows else None
        masker = _masker(table.masking, options.ignore_index, device) if table.masking else None
        is_counted = options.device.type != "cpu" and not (masker or starts)  # a CPU's loss counts by itself
        counts = targets_per_row(_countable_labels(table), options.ignore_index) if is_counted else None
        gather = ColumnGather(
            self._outputs,
            table.positional,
            self.placement,
            starts,
            masker,
            counts,
            options.ignore_index,
            masks_by_position=self.mixing is not None,
        )
        self.gather = CollatedGather(gather, table.layout, self.placement) if table.layout else gather
        self.serves_dicts = not table.positional
        self.is_collated = table.layout is not None

    def _new_order(self) -> Order:
        order = super()._new_order()
        return GroupedByLength(order, self._grouped_by) if self._grouped_by else order

    def _numbers(self, source: int, sample: int, in_source: int) -> list[int]:
        numbering = self._numberings[source]
        return [int(numbering.numbers[in_source]) if numbering else in_source]

    def fill(self, block: Block) -> Filled:
        if not self._maps:
            return super().fill(block)
        with unchanged(self._maps):
            return super().fill(block)

    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        shapes = {
            name: ["ragged", *output.shape] if output.lengths else list(output.shape)
            for name, output in self._outputs.items()
        }
        return [f"columns {shapes}".replace("'", ""), f"{len(dropped):,} samples left out"]


def _check(table: Table, options: Options) -> None:
    for_documents = {
        "pack": options.pack,
        "seq_len": options.seq_len,
        "overflow": options.overflow,
        "output='pair'": options.output == "pair" and not table.positional,
    }
    if given := [name for name, value in for_documents.items() if value and name not in table.takes]:
        raise ValueError(
            f"{given[0]} is for language-model data, and this is columns ({table.reason}); leave it out, or "
            "pass the token ids with no builder around them, alone or as {'input_ids': ids, 'labels': unshifted}"
        )
    limits = [limit for limit in (options.vocab_size, table.masking and table.masking.vocab_size) if limit]
    id_columns = [column for name, column in table.columns.items() if holds_ids(name)]
    pad_id, eos_id, *_ = options.pad_candidates
    for_ids = {"vocab_size": options.vocab_size, "pad_id": pad_id, "eos_id": eos_id}
    if not id_columns and (unused := [name for name, value in for_ids.items() if value is not None]):
        notice(
            f"{' and '.join(unused)} has no effect, since none of the columns {list(table.columns)} is `input_ids`; "
            "leave it out, or give the ids that name in a dict"
        )
    if options.ignore_index != IGNORE_INDEX and not table.masking and not any(map(holds_labels, table.columns)):
        notice(f"ignore_index has no effect, since none of the columns {list(table.columns)} is `labels`; leave it out")
    for column in id_columns if limits else ():
        tokens = column.as_tokens()
        for start, values in chunks(column.values):
            check_ids(values, start, tokens, min(limits))


def _countable_labels(table: Table) -> Column | None:
    """Not a collator's, if their padding is learnt or their batches are copied: the counts would not fit those."""
    labels = table.columns.get("labels")
    if labels is None or table.layout is None:
        return labels
    return labels if table.layout.leaves["labels"].is_served_as_stored and labels.pad in (None, IGNORE_INDEX) else None


def _masker(masking: Masking, ignore_index: int, device: torch.device) -> Masker:
    special = np.isin(np.arange(masking.vocab_size), masking.special_ids).astype(np.uint8)
    return Masker(
        torch.from_numpy(special).to(device), round(masking.probability * 2**32), masking.mask_id, ignore_index
    )
