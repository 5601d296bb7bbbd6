"""The pipeline for data that is served as columns: store -> order -> gather -> masking or a collator's shapes."""

import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from fastfeed import hints
from fastfeed.backends import Backend
from fastfeed.backends.operands import Block
from fastfeed.constants import SLOT_ALIGN, UNSHUFFLED
from fastfeed.feed.columns import roles
from fastfeed.feed.columns.gather import MASK, TAKE
from fastfeed.feed.columns.hint import LabelHint, count_masked, count_stored
from fastfeed.feed.columns.store import StoredTable, store
from fastfeed.feed.mixing import Mixing
from fastfeed.feed.options import Options
from fastfeed.feed.order import Chosen, Order, Selection
from fastfeed.feed.pipeline import Filled, Pipeline, Shape
from fastfeed.feed.residency import Placement
from fastfeed.feed.schedule import Tail
from fastfeed.feed.state import fingerprint_mixture, fingerprint_table
from fastfeed.source.collated.batches import Leaf, region
from fastfeed.source.disk import unchanged
from fastfeed.source.mix import Mixture, stack_tables
from fastfeed.source.table import Table

LARGEST_BATCH = (1 << 31) - (1 << 13)  # words in one tensor: the kernels count its cells in int32
WORTH_RECYCLING = 4 << 20  # bytes: malloc reuses smaller buffers by itself


class ColumnPipeline(Pipeline):
    tail = Tail.UNEVEN

    def __init__(self, table: StoredTable, mixing: Mixing | None, placement: Placement, ignore_index: int) -> None:
        outputs = table.outputs
        self.table = table
        self.placement = placement
        self.count = table.count
        self.fingerprint = table.fingerprint
        self.order = Order(placement, mixing, None if table.sorted_by is None else outputs[table.sorted_by].lengths)
        self._positions = Order(placement)
        self._ignore_index = ignore_index
        self._recyclers = {name: Recycler() for name in outputs}
        self._served = outputs | {"labels": outputs["input_ids"]} if table.masker else outputs
        self._ragged = {output.lengths for output in outputs.values() if output.lengths}
        leaves = table.layout.leaves if table.layout else {}
        self._rearranged = {name: leaf for name, leaf in leaves.items() if not leaf.is_served_as_stored}
        self.row_bytes = sum(output.row_bytes for output in self._served.values())
        placement.check(TAKE)
        if table.masker:
            placement.check(MASK)

    @property
    def tensors(self) -> list[torch.Tensor]:
        table = self.table
        used = [tensor for output in table.outputs.values() for tensor in (output.field.values, output.field.offsets)]
        used += [lengths.on_device for lengths in self._ragged]
        if table.starts:
            used += [table.starts.ends, table.starts.shifts]
        if table.masker:
            used.append(table.masker.special)
        return list({id(tensor): tensor for tensor in used if tensor is not None}.values())

    def fill(self, block: Block) -> Filled:
        table = self.table
        selection = Selection(self.order, block, self.placement)
        rows = table.starts(selection.samples) if table.starts else selection.samples
        # Both the host and the device find each batch's longest row, so that shapes need no sync.
        chosen: Any = selection.on_host if self._ragged or self._rearranged else None
        widths: dict[Any, list[int]] = {}
        on_device: dict[Any, torch.Tensor] = {}
        for ragged in self._ragged:
            widths[ragged] = ragged.on_host.numpy()[chosen].max(1).tolist()
            on_device[ragged] = ragged.on_device[selection.samples].amax(1).long()

        buffers = {}
        with unchanged(table.maps):
            for name, output in table.outputs.items():
                row_words = max(widths[output.lengths]) * output.field.item if output.lengths else output.field.length
                out = self._allocate(name, block, row_words)
                self.placement.run(TAKE, out, output.field, rows, on_device.get(output.lengths))
                buffers[name] = output.encoding.decode(out)
        shapes = {
            name: [(block.rows, width, *output.shape) for width in widths[output.lengths]]
            for name, output in self._served.items()
            if output.lengths
        }
        for name in self._rearranged:
            buffers[name], shapes[name] = self._rearrange(name, chosen, Filled(block, buffers, None, shapes))

        hint = None
        if table.masker:
            lengths = table.outputs["input_ids"].lengths
            hint = self._mask(selection, buffers, widths.get(lengths), on_device.get(lengths))
        elif table.targets_per_row is not None:
            count = functools.partial(count_stored, table.targets_per_row)
            hint = LabelHint(selection, buffers["labels"].shape[1], self._ignore_index, count)
        return Filled(block, buffers, hint, shapes)

    def _mask(
        self,
        selection: Selection,
        buffers: dict[Any, torch.Tensor],
        widths: list[int] | None,
        on_device: torch.Tensor | None,
    ) -> LabelHint:
        """Mask `input_ids` in place, add `labels` to the buffers, and return their hint."""
        masker = self.table.masker
        assert masker is not None
        block = selection.block
        if self.order.mixing or isinstance(block, Chosen):  # a sample may come twice, so positions key the masks
            selection = Selection(self._positions, Block(*block)._replace(key=UNSHUFFLED), self.placement)
        if widths is None:
            widths = [self._served["labels"].field.length] * block.steps
            on_device = selection.samples.new_full((block.steps,), widths[0])
        labels = buffers["labels"] = torch.empty_like(buffers["input_ids"])
        self.placement.run(MASK, buffers["input_ids"], labels, masker, selection.samples, on_device, block.salt)
        count = functools.partial(count_masked, masker, widths, block.salt)
        return LabelHint(selection, labels.shape[1], masker.ignore_index, count)

    def _allocate(self, name: Any, block: Block, row_words: int) -> torch.Tensor:
        slot = _aligned(block.rows * row_words)
        if slot > LARGEST_BATCH:
            raise ValueError(f"a batch of {name!r} would hold over 2^31 values; lower batch_size")
        dtype = self.table.outputs[name].encoding.gathered
        if self.placement.backend is Backend.NUMBA:
            return self._recyclers[name].empty((block.steps, slot), dtype)
        return torch.empty((block.steps, slot), dtype=dtype, device=self.placement.device)

    def _rearrange(self, name: Any, samples: np.ndarray, filled: Filled) -> tuple[torch.Tensor, list[Shape]]:
        """Copy a collator's tensor that is not served as it is stored. Returns its buffer, and each batch's shape."""
        leaf = self._rearranged[name]
        steps, rows = samples.shape
        row_shapes = leaf.row_shapes(samples)
        shapes = [(*shape[: leaf.batch_dim], rows, *shape[leaf.batch_dim :]) for shape in row_shapes]
        slot = _aligned(max(map(math.prod, shapes)))
        buffer = torch.empty((steps, slot), dtype=leaf.dtype, device=self.placement.device)
        if not leaf.is_empty:
            outs = _shaped_views(buffer, shapes)
            for out, stored, shape in zip(outs, self._views(filled, name), row_shapes, strict=True):
                out.copy_(_as_collated(stored, leaf, shape))
        return buffer, shapes

    def split(self, filled: Filled) -> Iterable[Any]:
        if filled.hint:
            hints.leave(filled.buffers["labels"], filled.hint)
        views = {name: self._views(filled, name) for name in filled.buffers}
        steps = zip(*views.values(), strict=True)
        if self.table.layout:
            build = self.table.layout.structure.build
            return [build(dict(zip(views, step, strict=True))) for step in steps]
        if self.table.positional:
            return views.get(None, steps)
        return [dict(zip(views, step, strict=True)) for step in steps]

    def _views(self, filled: Filled, name: Any) -> Iterable[torch.Tensor]:
        """Return one column of each batch. `.data` and `unsafe_split` give each view a version counter of its own."""
        buffer = filled.buffers[name]
        if filled.shapes and name in filled.shapes:
            return _shaped_views(buffer, filled.shapes[name])
        rows = filled.block.rows
        shape = self._served[name].shape
        steps, slot = buffer.shape
        if slot == rows * math.prod(shape):
            return buffer.view(steps * rows, *shape).unsafe_split_with_sizes([rows] * steps)
        return _shaped_views(buffer, [(rows, *shape)] * steps)

    def _numbers(self, source: int, sample: int, in_source: int) -> list[int]:
        numbers = self.table.numbers[source]
        return [in_source if numbers is None else int(numbers[in_source])]

    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        shapes = {
            name: ["ragged", *output.shape] if output.lengths else list(output.shape)
            for name, output in self.table.outputs.items()
        }
        return [f"columns {shapes}".replace("'", ""), f"{len(dropped):,} samples left out"]


def load_table(data: Table | Mixture[Table], options: Options, seed: int) -> ColumnPipeline:
    if isinstance(data, Mixture):
        table = stack_tables(data.sources)
        parts = list(data.sources.values())
        mixing = Mixing(tuple(data.sources), tuple(part.samples for part in parts), data.weights, seed)
        fingerprint = fingerprint_mixture({name: fingerprint_table(part) for name, part in data.sources.items()})
    else:
        table = data
        parts = [table]
        mixing = None
        fingerprint = fingerprint_table(table)
    roles.check(table, options)
    numbers = [part.numbering.numbers if part.numbering else None for part in parts]
    stored, placement = store(table, fingerprint, numbers, options)
    return ColumnPipeline(stored, mixing, placement, options.ignore_index)


def _aligned(cells: int) -> int:
    return max(-(-cells // SLOT_ALIGN), 1) * SLOT_ALIGN


def _as_collated(stored: torch.Tensor, leaf: Leaf, row_shape: list[int]) -> torch.Tensor:
    """Return one gathered batch as the collator would have shaped it. See `Leaf` for how it was stored."""
    left = [dim for dim, pads_left in zip(leaf.varying, leaf.pads_left, strict=True) if pads_left]
    if leaf.is_ragged:
        rows = (stored.flip(1) if left else stored).movedim(1, 1 + leaf.varying[0])
    else:
        rows = stored[(slice(None), *region(row_shape, leaf.largest, left))]
    return rows.movedim(0, leaf.batch_dim)


def _shaped_views(buffer: torch.Tensor, shapes: list[Shape]) -> list[torch.Tensor]:
    """Return a contiguous view of the start of each of the buffer's slots."""
    slot = buffer.shape[1]
    return [buffer.as_strided(shape, _strides(shape[1:]), step * slot).data for step, shape in enumerate(shapes)]


@functools.lru_cache(4096)
def _strides(row_shape: Shape) -> Shape:
    return tuple(math.prod(row_shape[at:]) for at in range(len(row_shape) + 1))


class Recycler:
    """Reuses large host buffers, since the page faults of a fresh one cost more than filling it.

    A buffer is reused only when no batch, and no view of one, is left.
    """

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def empty(self, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        """Return an uninitialized tensor. `dtype` must be a signed integer."""
        kind = f"i{dtype.itemsize}"
        size = shape[0] * shape[1] * dtype.itemsize
        if size < WORTH_RECYCLING:
            return torch.from_numpy(np.empty(shape, kind))
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.uint8)
        array = memory[:size].view(kind).reshape(shape)
        weakref.finalize(array, _keep, self._free, memory)
        return torch.from_numpy(array)


def _keep(free: list[np.ndarray], memory: np.ndarray) -> None:
    if len(free) < 2:  # a loop holds one batch while the next is made
        free.append(memory)
