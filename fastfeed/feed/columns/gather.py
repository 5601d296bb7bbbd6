"""Column batches: take every column's rows for a block of batches at a time, and mask the ids if asked to."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from fastfeed import hints
from fastfeed.backends import Backend
from fastfeed.backends.operands import Block, Masker
from fastfeed.constants import IGNORE_INDEX, SLOT_ALIGN
from fastfeed.feed.columns.hint import MaskedLabels, StoredLabels
from fastfeed.feed.columns.outputs import Output, WindowStarts
from fastfeed.feed.columns.recycling import Recycler
from fastfeed.feed.columns.steps import MASK, TAKE
from fastfeed.feed.order import Lengths, Selection
from fastfeed.feed.pipeline import Filled
from fastfeed.feed.residency import Placement

LARGEST_BATCH = (1 << 31) - (1 << 13)  # words in one tensor: the kernels count its cells in int32


class _Widths(NamedTuple):
    """The longest row of each batch. The host computes it too, so reading shapes needs no synchronization."""

    on_host: list[int]
    on_device: torch.Tensor


class ColumnGather:
    def __init__(
        self,
        outputs: dict[Any, Output],
        positional: bool,
        placement: Placement,
        starts: WindowStarts | None = None,
        masker: Masker | None = None,
        targets_per_row: np.ndarray | None = None,
        ignore_index: int = IGNORE_INDEX,
        masks_by_position: bool = False,  # and not by sample, which a mixture may serve several times an epoch
    ) -> None:
        self._masks_by_position = masks_by_position
        self._outputs = outputs
        self._positional = positional
        self._placement = placement
        self._starts = starts
        self._masker = masker
        self._targets_a_row = targets_per_row
        self._ignore_index = ignore_index
        placement.check(TAKE)
        if masker:
            placement.check(MASK)
        self._recyclers = {name: Recycler() for name in outputs}
        self._served = outputs | {"labels": outputs["input_ids"]} if masker else outputs
        self._ragged = {output.lengths for output in outputs.values() if output.lengths}
        self.row_bytes = sum(output.row_bytes for output in self._served.values())

    @property
    def tensors(self) -> list[torch.Tensor]:
        used = [tensor for output in self._outputs.values() for tensor in (output.field.values, output.field.offsets)]
        used += [lengths.on_device for lengths in self._ragged]
        if self._starts:
            used += [self._starts.ends, self._starts.shifts]
        if self._masker:
            used.append(self._masker.special)
        return list({id(tensor): tensor for tensor in used if tensor is not None}.values())

    def fill(self, selection: Selection) -> Filled:
        block = selection.block
        rows = self._starts(selection.samples) if self._starts else selection.samples
        widths = self._widths(selection)
        drawn = selection.positions(self._placement) if self._masker and self._masks_by_position else selection
        buffers = {}
        labels = {}
        for name, output in self._outputs.items():
            if output.lengths:
                on_host, on_device = widths[output.lengths]
                out = self._allocate(name, block, max(on_host) * output.field.item)
            else:
                on_device = None
                out = self._allocate(name, block, output.field.length)
            self._placement.run(TAKE, out, output.field, rows, on_device)
            if self._masker and name == "input_ids":
                labels["labels"] = torch.empty_like(out)
                if on_device is None:
                    on_device = rows.new_full((block.steps,), output.field.length)
                self._placement.run(MASK, out, labels["labels"], self._masker, drawn.samples, on_device, block.salt)
            buffers[name] = output.encoding.decode(out)
        known = {name: widths[output.lengths].on_host for name, output in self._served.items() if output.lengths}
        buffers |= labels
        return Filled(block, buffers, known, self._hint(drawn, buffers, known))

    def _hint(
        self, selection: Selection, buffers: dict[Any, torch.Tensor], widths: dict[Any, list[int]]
    ) -> hints.Hint | None:
        if self._masker:
            dense = [self._served["labels"].field.length] * selection.block.steps
            return MaskedLabels(selection, buffers["labels"].shape[1], self._masker, widths.get("labels", dense))
        if self._targets_a_row is None:
            return None
        return StoredLabels(selection, buffers["labels"].shape[1], self._ignore_index, self._targets_a_row)

    def _widths(self, selection: Selection) -> dict[Lengths, _Widths]:
        if not self._ragged:
            return {}
        samples = selection.on_host()
        widths = {}
        for lengths in self._ragged:
            on_host = lengths.on_host.numpy()[samples].max(1).astype(np.int64)
            if self._placement.device.type == "cpu":
                on_device = torch.from_numpy(on_host)
            else:
                on_device = lengths.on_device[selection.samples].amax(1).long()
            widths[lengths] = _Widths(on_host.tolist(), on_device)
        return widths

    def _allocate(self, name: Any, block: Block, row_words: int) -> torch.Tensor:
        slot = max(-(-block.rows * row_words // SLOT_ALIGN), 1) * SLOT_ALIGN
        if slot > LARGEST_BATCH:
            raise ValueError(f"a batch of {name!r} would hold over 2^31 values; lower batch_size")
        dtype = self._outputs[name].encoding.gathered
        if self._placement.backend is Backend.NUMBA:
            return self._recyclers[name].empty((block.steps, slot), dtype)
        return torch.empty((block.steps, slot), dtype=dtype, device=self._placement.device)

    def split(self, filled: Filled) -> Iterable[Any]:
        if filled.hint:
            hints.leave(filled.buffers["labels"], filled.hint)
        views = {name: self.views(filled, name) for name in self._served}
        if self._positional and None in views:
            return views[None]
        steps = zip(*views.values(), strict=True)
        return steps if self._positional else [dict(zip(views, step, strict=True)) for step in steps]

    def views(self, filled: Filled, name: Any) -> Iterable[torch.Tensor]:
        """One column of each batch."""
        widths = filled.widths or {}
        return _views(filled.buffers[name], filled.block.rows, self._served[name].shape, widths.get(name))


def _views(buffer: torch.Tensor, rows: int, shape: tuple[int, ...], widths: list[int] | None) -> Iterable[torch.Tensor]:
    """Each batch in a buffer. `.data` gives a view a version counter of its own, as `unsafe_split` does in one call."""
    steps, slot = buffer.shape
    item = math.prod(shape)
    if widths is None and slot == rows * item:
        return buffer.view(steps * rows, *shape).unsafe_split_with_sizes([rows] * steps)
    strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
    if widths is None:
        return [buffer.as_strided((rows, *shape), (item, *strides), step * slot).data for step in range(steps)]
    return [
        buffer.as_strided((rows, width, *shape), (width * item, item, *strides), step * slot).data
        for step, width in enumerate(widths)
    ]
