"""store -> order -> gather, for data that is served as columns."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastfeed import corpus, store
from fastfeed.gather.columns import ColumnGather, Lengths, Output, WindowStarts
from fastfeed.gather.fields import Field, Masker
from fastfeed.residency import stays_on_host
from fastfeed.schedule import Tail
from fastfeed.source.columns import Column
from fastfeed.source.flat import IGNORE_INDEX, chunks
from fastfeed.source.table import Masking, Table, Windows
from fastfeed.stages.options import Options
from fastfeed.state import describe_table


class ColumnStages:
    tail = Tail.UNEVEN

    def __init__(self, table: Table, options: Options) -> None:
        _check(table, options)
        self.count, self.description = table.samples, describe_table(table)
        columns = {name: _servable(name, column) for name, column in table.columns.items()}
        encodings = {
            name: store.choose(column, None if name == "labels" else table.stored_as)
            for name, column in columns.items()
        }
        size = sum(len(columns[name].values) * e.words * e.stored.itemsize for name, e in encodings.items())
        on_disk = any(column.on_disk for column in columns.values())
        self.on_host = stays_on_host(options.residency, size, on_disk, options.device)
        self._device, backend = options.home(self.on_host)
        self._ragged: list[tuple[np.ndarray, torch.Tensor, Lengths]] = []
        pad = table.masking.pad_id if table.masking else options.pad
        outputs = [self._output(name, columns[name], encoding, pad) for name, encoding in encodings.items()]

        main = next((output for output in outputs if output.lengths and output.name == table.main_ragged), None)
        if main and "attention_mask" not in columns:
            field = Field(None, main.field.offsets, 1, main.field.length // main.field.item)
            outputs.append(
                Output("attention_mask", field, store.Encoding(torch.int64, torch.int64, torch.int64), (), main.lengths)
            )
        main = main or next((output for output in outputs if output.lengths), None)
        starts = None
        if table.windows:
            outputs, starts = _windowed(outputs[0], table.windows), self._starts(table.windows)
        grouped_by = main.lengths if main and table.by_length else None
        masker = self._masker(table.masking) if table.masking else None
        self.gather = ColumnGather(outputs, table.positional, self._device, backend, grouped_by, starts, masker)
        self._shapes = {output.name: ["ragged"] * bool(output.lengths) + list(output.shape) for output in outputs}
        del self._ragged

    def _output(self, name: Any, column: Column, encoding: store.Encoding, pad: int) -> Output:
        mapped = self.on_host and encoding.rounded == encoding.dtype and store.in_place(column)
        values, encoding = mapped or (store.load(name, column, encoding, self._device), encoding)
        item = column.width * encoding.words
        if column.offsets is None:
            return Output(name, Field(values, None, item, item, bias=encoding.bias), encoding, column.shape)
        shared = next((entry for entry in self._ragged if np.array_equal(entry[0], column.offsets)), None)
        if shared is None:  # ids, token types and masks all have the same lengths
            lengths = torch.from_numpy(np.diff(column.offsets).astype(np.int32))
            offsets = torch.from_numpy(column.offsets).to(self._device)
            self._ragged.append(shared := (column.offsets, offsets, Lengths(lengths, lengths.to(self._device))))
        pads = {"labels": IGNORE_INDEX, "input_ids": pad, "decoder_input_ids": pad}
        pad = 0 if column.dtype.is_floating_point else pads.get(name, 0)
        longest = int(shared[2].on_host.max()) * item
        return Output(
            name, Field(values, shared[1], item, longest, 0, encoding.bias, pad), encoding, column.shape, shared[2]
        )

    def _starts(self, windows: Windows) -> WindowStarts:
        ends = windows.counts.cumsum()
        shifts = windows.offsets[:-1] - (ends - windows.counts) * windows.stride
        return WindowStarts(
            torch.from_numpy(ends).to(self._device), torch.from_numpy(shifts).to(self._device), windows.stride
        )

    def _masker(self, masking: Masking) -> Masker:
        spared = torch.from_numpy(np.isin(np.arange(masking.vocab_size), masking.spared).astype(np.uint8))
        return Masker(spared.to(self._device), round(masking.probability * 2**32), masking.mask_id)

    def reseeded(self, seed: int) -> "ColumnStages":
        return self

    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        return [f"columns {self._shapes}".replace("'", ""), f"{len(dropped):,} samples left out"]


def _check(table: Table, options: Options) -> None:
    if options.pack or options.seq_len or (options.output == "pair" and not table.positional):
        raise ValueError(
            f"pack, seq_len and output='pair' are for language-model data, and this is columns ({table.why}); "
            "pass the token ids alone, or as {'input_ids': ids, 'labels': labels} with labels unshifted"
        )
    vocab_size = table.masking.vocab_size if table.masking else options.vocab_size
    if vocab_size and (ids := table.columns.get("input_ids")):
        tokens = ids.as_tokens()
        for start, values in chunks(ids.values):
            corpus.check_ids(values, start, tokens, min(vocab_size, options.vocab_size or vocab_size))


def _servable(name: Any, column: Column) -> Column:
    """Padding must fit the dtype: -100, or a pad id."""
    padded = column.offsets is not None and name in ("labels", "input_ids", "decoder_input_ids")
    return replace(column, dtype=torch.int64) if padded and not column.dtype.is_floating_point else column


def _windowed(series: Output, windows: Windows) -> list[Output]:
    """Two outputs that read the same values."""
    item = series.field.item
    return [
        Output(
            name, replace(series.field, length=steps * item, skip=skip * item), series.encoding, (steps, *series.shape)
        )
        for name, steps, skip in (("past", windows.past, 0), ("future", windows.future, windows.past))
    ]
