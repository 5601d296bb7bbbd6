"""A collator's batches: the column gather, and then each tensor's own shape and the batch's own structure."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from fastfeed import hints
from fastfeed.constants import SLOT_ALIGN
from fastfeed.feed.columns.gather import ColumnGather
from fastfeed.feed.order import Selection
from fastfeed.feed.pipeline import Filled
from fastfeed.feed.residency import Placement
from fastfeed.source.collated.layout import Layout, Leaf, region


class CollatedGather:
    """Most tensors are served as they are gathered. The others are copied once more, while their block is filled."""

    def __init__(self, columns: ColumnGather, layout: Layout, placement: Placement) -> None:
        self._columns = columns
        self._layout = layout
        self._placement = placement
        self._rearranged = {name: leaf for name, leaf in layout.leaves.items() if not leaf.is_served_as_stored}

    @property
    def row_bytes(self) -> int:
        return self._columns.row_bytes

    @property
    def tensors(self) -> list[torch.Tensor]:
        return self._columns.tensors

    def fill(self, selection: Selection) -> Filled:
        filled = self._columns.fill(selection)
        if not self._rearranged:
            return filled
        samples = selection.on_host()
        buffers = dict(filled.buffers)
        shapes = {}
        for name, leaf in self._rearranged.items():
            buffers[name], shapes[name] = self._rearrange(name, leaf, filled, samples)
        return filled._replace(buffers=buffers, shapes=shapes)

    def _rearrange(
        self, name: str, leaf: Leaf, filled: Filled, samples: np.ndarray
    ) -> tuple[torch.Tensor, list[list[int]]]:
        """A buffer with a slot for each batch, and the shape of each."""
        steps, rows = samples.shape
        row_shapes = leaf.row_shapes(samples)
        shapes = [[*shape[: leaf.batch_dim], rows, *shape[leaf.batch_dim :]] for shape in row_shapes]
        slot = max(-(-max(map(math.prod, shapes)) // SLOT_ALIGN), 1) * SLOT_ALIGN
        buffer = torch.empty((steps, slot), dtype=leaf.dtype, device=self._placement.device)
        if not leaf.is_empty:
            gathered = self._columns.views(filled, name)
            for out, stored, shape in zip(_views(buffer, shapes), gathered, row_shapes, strict=True):
                out.copy_(_as_collated(stored, leaf, shape))
        return buffer, shapes

    def split(self, filled: Filled) -> Iterable[Any]:
        if filled.hint:
            hints.leave(filled.buffers["labels"], filled.hint)
        shapes = filled.shapes or {}
        views = {
            name: _views(buffer, shapes[name]) if name in shapes else self._columns.views(filled, name)
            for name, buffer in filled.buffers.items()
        }
        build = self._layout.structure.build
        return [build(dict(zip(views, step, strict=True))) for step in zip(*views.values(), strict=True)]


def _as_collated(stored: torch.Tensor, leaf: Leaf, row_shape: list[int]) -> torch.Tensor:
    """One batch. See `Leaf` for how it was stored."""
    left = [dim for dim, pads_left in zip(leaf.varying, leaf.pads_left, strict=True) if pads_left]
    if leaf.is_ragged:
        rows = (stored.flip(1) if left else stored).movedim(1, 1 + leaf.varying[0])
    else:
        rows = stored[(slice(None), *region(row_shape, leaf.largest, left))]
    return rows.movedim(0, leaf.batch_dim)


def _views(buffer: torch.Tensor, shapes: list[list[int]]) -> list[torch.Tensor]:
    """`.data` gives each a version counter of its own."""
    return [slot[: math.prod(shape)].view(shape).data for slot, shape in zip(buffer, shapes, strict=True)]
