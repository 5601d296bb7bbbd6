"""Load a table, and say how each tensor of a batch is read from it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from fastfeed.backends.operands import Field
from fastfeed.feed.columns import roles, store
from fastfeed.feed.columns.store import Encoding
from fastfeed.feed.order import Lengths
from fastfeed.feed.residency import Placement
from fastfeed.source.tables.table import Table, Windows

PLAIN_INT64 = Encoding(torch.int64, torch.int64, torch.int64)


@dataclass(frozen=True)
class Output:
    field: Field
    encoding: Encoding
    shape: tuple[int, ...]  # of a row, or with `lengths`, of one of its items
    lengths: Lengths | None = None  # of a ragged column's rows

    @property
    def row_bytes(self) -> int:
        return self.field.length // self.encoding.words * self.encoding.dtype.itemsize


@dataclass(frozen=True)
class WindowStarts:
    """Window i starts at `i * stride + shifts[s]`, where s is its series: two numbers a series, and none a window."""

    ends: torch.Tensor  # int64 [series]: the windows in this series and those before it
    shifts: torch.Tensor
    stride: int

    @staticmethod
    def of(windows: Windows, device: torch.device) -> "WindowStarts":
        ends = windows.counts.cumsum()
        shifts = windows.shifts
        return WindowStarts(torch.from_numpy(ends).to(device), torch.from_numpy(shifts).to(device), windows.stride)

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        return windows * self.stride + self.shifts[torch.searchsorted(self.ends, windows, right=True)]


class _Ragged(NamedTuple):
    """Where a ragged column's rows start. Ids, token types and masks have the same lengths, and share one."""

    on_host: np.ndarray
    on_device: torch.Tensor
    lengths: Lengths


def load_outputs(
    table: Table, encodings: dict[Any, Encoding], pad_id: int, ignore_index: int, placement: Placement
) -> dict[Any, Output]:
    """By their names in a batch."""
    known: list[_Ragged] = []
    outputs = {}
    for name, column in table.columns.items():
        values, encoding = store.load(name, column, encodings[name], placement)
        item = column.width * encoding.words
        if column.offsets is None:
            outputs[name] = Output(Field(values, None, item, item, bias=encoding.bias), encoding, column.shape)
            continue
        ragged = _shared(column.offsets, known, placement.device)
        longest = int(ragged.lengths.on_host.max()) * item
        pad = roles.padding_of(name, column, pad_id, ignore_index) if column.pad is None else encoding.word(column.pad)
        field = Field(values, ragged.on_device, item, longest, bias=encoding.bias, pad=pad)
        outputs[name] = Output(field, encoding, column.shape, ragged.lengths)
    if table.windows:
        halves = {name: _past_and_future(output, table.windows) for name, output in outputs.items()}
        if table.positional:
            return halves[0]
        return {f"{half}_{name}": halves[name][half] for half in ("past", "future") for name in halves}
    if (attended := roles.attended_column(table)) is not None:
        main = outputs[attended]
        ones = Field(None, main.field.offsets, item=1, length=main.field.length // main.field.item)
        outputs["attention_mask"] = Output(ones, PLAIN_INT64, (), main.lengths)
    return outputs


def _shared(offsets: np.ndarray, known: list[_Ragged], device: torch.device) -> _Ragged:
    for ragged in known:
        if np.array_equal(ragged.on_host, offsets):
            return ragged
    lengths = torch.from_numpy(np.diff(offsets).astype(np.int32))
    known.append(_Ragged(offsets, torch.from_numpy(offsets).to(device), Lengths(lengths, lengths.to(device))))
    return known[-1]


def _past_and_future(series: Output, windows: Windows) -> dict[Any, Output]:
    """Two outputs that read the same values."""

    def stretch(steps: int, skipped: int) -> Output:
        field = replace(series.field, length=steps * series.field.item, skip=skipped * series.field.item)
        return Output(field, series.encoding, (steps, *series.shape))

    return {"past": stretch(windows.past, 0), "future": stretch(windows.future, windows.past)}
