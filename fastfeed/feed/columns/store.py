"""Store a table's columns as integers of the fewest bytes, and say how each tensor of a batch is read from them."""

import warnings
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from fastfeed.backends.operands import Field, Masker
from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed import residency
from fastfeed.feed.columns import roles
from fastfeed.feed.columns.hint import targets_per_row
from fastfeed.feed.options import Options
from fastfeed.feed.order import Lengths
from fastfeed.feed.residency import Placement, allocate
from fastfeed.feed.state import SMALL_FILE, parts_of, with_checksum
from fastfeed.source.collated.batches import CollatedFormat
from fastfeed.source.disk import Stamp
from fastfeed.source.slices import chunks
from fastfeed.source.table import Column, Masking, Table, Windows, torch_dtype

SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _word(dtype: torch.dtype) -> torch.dtype:
    """Return the integer type that carries a dtype's bits."""
    return SIGNED[min(dtype.itemsize, 8)]


@dataclass(frozen=True)
class Encoding:
    """A gather only widens integers and adds `bias`. Every other dtype passes through it as its bits."""

    dtype: torch.dtype  # the dtype in batches
    rounded: torch.dtype  # `dtype`, or the 16-bit float that stands for it
    stored: torch.dtype  # a signed integer
    bias: int = 0  # centers the values, so that ids up to 50,256 beside -100 still take 2 bytes

    @property
    def gathered(self) -> torch.dtype:
        return _word(self.rounded)

    @property
    def words(self) -> int:
        """The number of integers in one value, which is 2 for complex128."""
        return self.rounded.itemsize // self.gathered.itemsize

    def nbytes(self, column: Column) -> int:
        return len(column.values) * self.words * self.stored.itemsize

    def word(self, value: float) -> int:
        """Return the integer that a gather writes for a value."""
        return int(torch.tensor(value, dtype=self.rounded, device="cpu").view(self.gathered))

    def decode(self, gathered: torch.Tensor) -> torch.Tensor:
        return gathered.view(self.rounded).to(self.dtype)


@dataclass(frozen=True)
class Output:
    """Says how one tensor of a batch is gathered and decoded."""

    field: Field
    encoding: Encoding
    shape: tuple[int, ...]  # a row's shape, or in a ragged column, the shape of one item
    lengths: Lengths | None = None  # only a ragged column has them

    @property
    def row_bytes(self) -> int:
        return self.field.length // self.encoding.words * self.encoding.dtype.itemsize


class WindowStarts(NamedTuple):
    """Window i of series s starts at `i * stride + shifts[s]`. So the tables grow with the series, not the windows."""

    ends: torch.Tensor  # int64 [series]: the number of windows in each series and those before it
    shifts: torch.Tensor
    stride: int

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        return windows * self.stride + self.shifts[torch.searchsorted(self.ends, windows, right=True)]


@dataclass(frozen=True)
class StoredTable:
    """A loaded table."""

    outputs: dict[Any, Output]  # by their names in a batch
    count: int  # the number of samples
    fingerprint: dict[str, Any]
    numbers: list[np.ndarray | None]  # for each source, the user's number for each sample, if that is not its index
    positional: bool  # whether batches are tuples or bare tensors, and not dicts
    by_length: bool
    sorted_by: Any  # the name of the ragged output whose lengths group the samples, or None
    starts: WindowStarts | None
    masker: Masker | None
    mask_probability: float | None
    targets_per_row: np.ndarray | None  # for the hint on `labels`
    layout: CollatedFormat | None  # how a collator's batches are put together
    maps: tuple[Stamp, ...] = ()  # the files that the outputs read through memory maps


def store(
    table: Table, fingerprint: dict[str, Any], numbers: list[np.ndarray | None], options: Options
) -> tuple[StoredTable, Placement]:
    given = parts_of(table)
    table = roles.servable(table, options.ignore_index)
    columns = table.columns
    encodings = {
        name: _choose(column, None if name == "labels" else table.stored_as) for name, column in columns.items()
    }
    nbytes = sum(encodings[name].nbytes(column) for name, column in columns.items())
    on_disk = any(column.on_disk for column in columns.values())
    placement = residency.place(options, residency.stays_on_host(lambda: nbytes, on_disk, options))
    outputs = _load_outputs(table, encodings, options, placement)

    ragged = [name for name, output in outputs.items() if output.lengths]
    main = table.main_ragged if table.main_ragged in ragged else next(iter(ragged), None)
    is_counted = options.device.type != "cpu" and not (table.masking or table.windows)  # a CPU's loss counts by itself
    stamps = [stamp for column in columns.values() for stamp in column.maps]
    is_unread = placement.staged and on_disk and sum(len(column.values) for column in columns.values()) > SMALL_FILE
    stored = StoredTable(
        outputs,
        table.samples,
        fingerprint if is_unread else with_checksum(fingerprint, *given),
        numbers,
        table.positional,
        table.by_length,
        sorted_by=main if table.by_length else None,
        starts=_window_starts(table.windows, placement.device) if table.windows else None,
        masker=_masker(table.masking, options.ignore_index, placement.device) if table.masking else None,
        mask_probability=table.masking.probability if table.masking else None,
        targets_per_row=targets_per_row(_countable_labels(table), options.ignore_index) if is_counted else None,
        layout=table.layout,
        maps=tuple(dict.fromkeys(stamps)) if placement.staged else (),
    )
    return stored, placement


def _load_outputs(
    table: Table, encodings: dict[Any, Encoding], options: Options, placement: Placement
) -> dict[Any, Output]:
    pad_id = table.masking.pad_id if table.masking else options.pad_id
    ragged: list[tuple[np.ndarray, torch.Tensor, Lengths]] = []  # ids, token types and masks share their offsets
    outputs = {}
    for name, column in table.columns.items():
        values, encoding = _load(name, column, encodings[name], placement)
        item = column.width * encoding.words
        if column.offsets is None:
            outputs[name] = Output(Field(values, None, item, item, bias=encoding.bias), encoding, column.shape)
            continue
        shared = next((each for each in ragged if np.array_equal(each[0], column.offsets)), None)
        if shared is None:
            offsets = torch.from_numpy(column.offsets).to(placement.device)
            ragged.append(shared := (column.offsets, offsets, Lengths.of(column.offsets, placement.device)))
        _, offsets, lengths = shared
        if column.pad is None:
            pad = roles.padding_of(name, column, pad_id, options.ignore_index)
        else:
            pad = encoding.word(column.pad)
        field = Field(values, offsets, item, int(lengths.on_host.max()) * item, bias=encoding.bias, pad=pad)
        outputs[name] = Output(field, encoding, column.shape, lengths)
    if table.windows:
        halves = {name: _past_and_future(output, table.windows) for name, output in outputs.items()}
        if table.positional:
            return halves[0]
        return {f"{half}_{name}": halves[name][half] for half in ("past", "future") for name in halves}
    if (attended := roles.attended_column(table)) is not None:
        main = outputs[attended]
        ones = Field(None, main.field.offsets, item=1, length=main.field.length // main.field.item)
        outputs["attention_mask"] = Output(ones, Encoding(torch.int64, torch.int64, torch.int64), (), main.lengths)
    return outputs


def _past_and_future(series: Output, windows: Windows) -> dict[Any, Output]:
    """Return the two halves of a window, as outputs that read the same values."""

    def stretch(steps: int, skipped: int) -> Output:
        field = replace(series.field, length=steps * series.field.item, skip=skipped * series.field.item)
        return Output(field, series.encoding, (steps, *series.shape))

    return {"past": stretch(windows.past, 0), "future": stretch(windows.future, windows.past)}


def _choose(column: Column, stored_as: torch.dtype | None) -> Encoding:
    dtype = column.dtype
    if dtype not in SIGNED.values():
        rounded = stored_as if stored_as and dtype in (torch.float32, torch.float64) else dtype
        return Encoding(dtype, rounded, _word(rounded))
    ranges = [(int(values.min()), int(values.max())) for _, values in chunks(column.values)]
    low = min(low for low, _ in ranges)
    high = max(high for _, high in ranges)
    size = next(size for size in SIGNED if high - low < 1 << 8 * size)
    bias = 0 if size == dtype.itemsize else (low + high + 1) // 2
    return Encoding(dtype, dtype, SIGNED[size], bias)


def _load(name: Any, column: Column, encoding: Encoding, placement: Placement) -> tuple[torch.Tensor, Encoding]:
    """Return the stored values and their encoding. On the host, a memory map of the right dtype is used in place."""
    if placement.staged and encoding.rounded == encoding.dtype and (mapped := _mapped(column)) is not None:
        return mapped, Encoding(column.dtype, column.dtype, mapped.dtype)
    out = allocate(len(column.values) * encoding.words, encoding.stored, placement.device)
    for start, chunk in chunks(column.values):
        values = torch.from_numpy(np.array(chunk, chunk.dtype.newbyteorder("=")))
        rounded = values.to(encoding.rounded)
        if encoding.rounded != encoding.dtype and (lost := rounded.isinf() & values.isfinite()).any():
            raise ValueError(
                f"column {name!r} holds {values[lost][0].item():g}, which is too large for {encoding.rounded}; "
                "scale it, or pass dtype=torch.bfloat16"
            )
        words = (rounded.view(encoding.gathered) - encoding.bias).to(encoding.stored)
        out[start * encoding.words :][: len(words)].copy_(words)
    return out, encoding


def _mapped(column: Column) -> torch.Tensor | None:
    values = column.values.mapping() if hasattr(column.values, "mapping") else None
    if values is None or not (values.dtype.isnative and values.flags.aligned):
        return None
    if torch_dtype(values.dtype) != column.dtype:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing writes to it
        return torch.from_numpy(values.view(f"i{_word(column.dtype).itemsize}"))


def _window_starts(windows: Windows, device: torch.device) -> WindowStarts:
    ends = torch.from_numpy(windows.counts.cumsum())
    return WindowStarts(ends.to(device), torch.from_numpy(windows.shifts).to(device), windows.stride)


def _countable_labels(table: Table) -> Column | None:
    """Return the labels, unless a collator pads them with a target or rearranges them. Counts would not fit those."""
    labels = table.columns.get("labels")
    if labels is None or table.layout is None:
        return labels
    return labels if table.layout.leaves["labels"].is_served_as_stored and labels.pad in (None, IGNORE_INDEX) else None


def _masker(masking: Masking, ignore_index: int, device: torch.device) -> Masker:
    special = np.isin(np.arange(masking.vocab_size), masking.special_ids).astype(np.uint8)
    return Masker(
        torch.from_numpy(special).to(device), round(masking.probability * 2**32), masking.mask_id, ignore_index
    )
