"""Column batches: find each row's sample, then take every column's rows, a block of batches at a time."""

import importlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastfeed.gather import Filled, columns_numba
from fastfeed.gather.fields import SLOT_ALIGN, Field, Masker
from fastfeed.gather.recycling import Recycler
from fastfeed.order import UNSHUFFLED, Block
from fastfeed.store import Encoding

BACKENDS = {"triton": "kernels.columns", "numba": "gather.columns_numba", "torch": "gather.columns_torch"}
CPU = torch.device("cpu")
LARGEST_BATCH = (1 << 31) - (1 << 13)  # words in one tensor: the kernels count its cells in int32
SORTED_RUN = 1024  # samples that are sorted by length together, at most; saved states depend on it


@dataclass(frozen=True, eq=False)
class Lengths:
    """A ragged column's row lengths. The host has a copy, so it knows each batch's shape without asking the device."""

    on_host: torch.Tensor
    on_device: torch.Tensor


@dataclass(frozen=True)
class Output:
    name: Any
    field: Field
    encoding: Encoding
    shape: tuple[int, ...]  # of a row, or with `lengths`, of one of its items
    lengths: Lengths | None = None


@dataclass(frozen=True)
class WindowStarts:
    """Window i starts at `i * stride + shifts[s]`, where s is its series: two numbers a series, and none a window."""

    ends: torch.Tensor  # int64 [series]: the windows in this series and those before it
    shifts: torch.Tensor
    stride: int

    def __call__(self, index: torch.Tensor) -> torch.Tensor:
        return index * self.stride + self.shifts[torch.searchsorted(self.ends, index, right=True)]


class ColumnGather:
    def __init__(
        self,
        outputs: list[Output],
        positional: bool,
        device: torch.device,
        backend: str,
        grouped_by: Lengths | None = None,
        starts: WindowStarts | None = None,
        masker: Masker | None = None,
    ) -> None:
        self._outputs, self._positional, self._device, self._backend = outputs, positional, device, backend
        self._grouped_by, self._starts, self._masker = grouped_by, starts, masker
        self._recyclers = {output.name: Recycler() for output in outputs}
        self._served = outputs + [output for output in outputs if masker and output.name == "input_ids"]
        self._names = [output.name for output in outputs] + ["labels"] * bool(masker)
        self.row_bytes = sum(o.field.length // o.encoding.words * o.encoding.dtype.itemsize for o in self._served)
        used: list[Any] = [
            t for o in outputs for t in (o.field.values, o.field.offsets, o.lengths and o.lengths.on_device)
        ]
        used += [starts and starts.ends, starts and starts.shifts, masker and masker.spared]
        self.tensors = list({id(tensor): tensor for tensor in used if isinstance(tensor, torch.Tensor)}.values())

    def fill(self, block: Block) -> Filled:
        backend = importlib.import_module(f"fastfeed.{BACKENDS[self._backend]}")
        index = self._index(block, backend, self._device)
        longest: dict[Lengths | None, tuple[Any, Any]] = {None: (None, None)}  # in each batch: a list, and a tensor
        if ragged := {output.lengths for output in self._outputs if output.lengths}:
            mirror = index if self._backend == "numba" else self._index(block, columns_numba, CPU)
            for lengths in ragged:
                known = lengths.on_host.numpy()[mirror.numpy()].max(1).astype(np.int64)
                there = torch.from_numpy(known) if mirror is index else lengths.on_device[index].amax(1).long()
                longest[lengths] = known.tolist(), there
        rows = self._starts(index) if self._starts else index

        buffers, labels = [], []
        for output in self._outputs:
            known, there = longest[output.lengths]
            out = self._allocate(block, max(known) * output.field.item if known else output.field.length, output)
            backend.take(out, output.field, rows, there)
            if self._masker and output.name == "input_ids":
                labels.append(torch.empty_like(out))
                there = index.new_full((block.steps,), output.field.length) if there is None else there
                backend.mask(out, labels[0], self._masker, index, there, block.salt)
            buffers.append(output.encoding.decode(out))
        return Filled(block, buffers + labels, [longest[output.lengths][0] for output in self._served])

    def _allocate(self, block: Block, row_words: int, output: Output) -> torch.Tensor:
        slot = max(-(-block.rows * row_words // SLOT_ALIGN), 1) * SLOT_ALIGN
        if slot > LARGEST_BATCH:
            raise ValueError(f"a batch of {output.name!r} would hold over 2^31 values; lower batch_size")
        dtype = output.encoding.gathered
        if self._backend == "numba":
            return self._recyclers[output.name].empty((block.steps, slot), dtype)
        return torch.empty((block.steps, slot), dtype=dtype, device=self._device)

    def _index(self, block: Block, backend: Any, device: torch.device) -> torch.Tensor:
        """The sample in each row: [steps, rows].

        To group by length, the shuffled order is sorted a run at a time, and then entered at a random place, so that
        `drop_last` drops no length more than another. That is still a function of the position alone.
        """
        if self._grouped_by is None or block.key == UNSHUFFLED:
            return backend.order(block, device).view(block.steps, block.rows)
        lengths = self._grouped_by.on_host if device == CPU else self._grouped_by.on_device
        low = (block.first + block.key) % block.samples
        high = low + (block.steps - 1) * block.stride + block.rows
        spans = [(low, min(high, block.samples))] + [(0, high - block.samples)] * (high > block.samples)
        ordered = torch.cat([_sorted_runs(block, *span, backend, lengths) for span in spans])
        return ordered.unfold(0, block.rows, block.stride).clone(memory_format=torch.contiguous_format)

    def split(self, filled: Filled) -> Iterable[Any]:
        views = map(_views, self._served, filled.buffers, filled.lengths, [filled.block.rows] * len(self._served))
        if not self._positional:
            return [dict(zip(self._names, batch, strict=True)) for batch in zip(*views, strict=True)]
        return next(views) if self._names == [None] else zip(*views, strict=True)


def _sorted_runs(block: Block, low: int, high: int, backend: Any, lengths: torch.Tensor) -> torch.Tensor:
    """Positions `low` to `high`. Runs go down and up in turn, so that a batch which straddles two is still even."""
    run = min(SORTED_RUN, max(block.samples // 8, 64))
    first, runs = low // run, -(-high // run) - low // run
    shuffled = backend.order(
        Block(block.key, block.samples, first * run, runs, run, run, block.samples), lengths.device
    )
    shuffled = shuffled.view(runs, run)
    direction = torch.arange(first, first + runs, device=lengths.device)[:, None] % 2 * 2 - 1
    keys = (lengths[shuffled] * direction).masked_fill(shuffled < 0, 1 << 62)  # filler goes last
    return shuffled.gather(1, keys.argsort(dim=1, stable=True)).flatten()[low - first * run : high - first * run]


def _views(output: Output, buffer: torch.Tensor, lengths: list[int] | None, rows: int) -> Iterable[torch.Tensor]:
    """Each batch in a buffer. `.data` gives a view a version counter of its own."""
    steps, slot = buffer.shape
    shape, item = output.shape, math.prod(output.shape)
    if lengths is None and slot == rows * item:
        return buffer.view(steps * rows, *shape).unsafe_split_with_sizes(
            [rows] * steps
        )  # as `.data` does, and in one call
    strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
    if lengths is None:
        return [buffer.as_strided((rows, *shape), (item, *strides), step * slot).data for step in range(steps)]
    return [
        buffer.as_strided((rows, length, *shape), (length * item, item, *strides), step * slot).data
        for step, length in enumerate(lengths)
    ]
