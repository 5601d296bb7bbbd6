"""The pipeline for data that is served as columns: store -> order -> gather."""

import numpy as np
import torch

from fastfeed.backends.operands import Masker
from fastfeed.feed import residency
from fastfeed.feed.columns import store
from fastfeed.feed.columns.gather import ColumnGather
from fastfeed.feed.columns.outputs import WindowStarts, load_outputs, servable
from fastfeed.feed.options import Options
from fastfeed.feed.order import GroupedByLength, Shuffled
from fastfeed.feed.pipeline import Pipeline
from fastfeed.feed.schedule import Tail
from fastfeed.feed.state import fingerprint_table
from fastfeed.source.flat import chunks
from fastfeed.source.ids import check_ids
from fastfeed.source.table import Masking, Table


class ColumnPipeline(Pipeline):
    tail = Tail.UNEVEN

    def __init__(self, table: Table, options: Options) -> None:
        _check(table, options)
        self.count = table.samples
        self.fingerprint = fingerprint_table(table)

        table = servable(table)
        encodings = store.choose_encodings(table)
        nbytes = sum(encodings[name].nbytes(column) for name, column in table.columns.items())
        self.placement = residency.place(nbytes, any(column.on_disk for column in table.columns.values()), options)
        device = self.placement.device
        pad_id = table.masking.pad_id if table.masking else options.pad_id
        self._outputs = load_outputs(table, encodings, pad_id, self.placement)

        self.order = Shuffled()
        ragged = {name: output.lengths for name, output in self._outputs.items() if output.lengths}
        if table.by_length and ragged:
            self.order = GroupedByLength(self.order, ragged.get(table.main_ragged) or next(iter(ragged.values())))
        starts = WindowStarts.of(table.windows, device) if table.windows else None
        masker = _masker(table.masking, device) if table.masking else None
        self.gather = ColumnGather(self._outputs, table.positional, self.placement, starts, masker)

    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        shapes = {
            name: ["ragged", *output.shape] if output.lengths else list(output.shape)
            for name, output in self._outputs.items()
        }
        return [f"columns {shapes}".replace("'", ""), f"{len(dropped):,} samples left out"]


def _check(table: Table, options: Options) -> None:
    if options.pack or options.seq_len or (options.output == "pair" and not table.positional):
        raise ValueError(
            f"pack, seq_len and output='pair' are for language-model data, and this is columns ({table.reason}); "
            "pass the token ids alone, or as {'input_ids': ids, 'labels': labels} with labels unshifted"
        )
    limits = [limit for limit in (options.vocab_size, table.masking and table.masking.vocab_size) if limit]
    if limits and (ids := table.columns.get("input_ids")):
        tokens = ids.as_tokens()
        for start, values in chunks(ids.values):
            check_ids(values, start, tokens, min(limits))


def _masker(masking: Masking, device: torch.device) -> Masker:
    special = np.isin(np.arange(masking.vocab_size), masking.special_ids).astype(np.uint8)
    return Masker(torch.from_numpy(special).to(device), round(masking.probability * 2**32), masking.mask_id)
