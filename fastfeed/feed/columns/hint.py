"""Bound the targets in a block's `labels` on the host, so that the loss need not synchronize. See hints.py."""

import functools
from abc import abstractmethod
from dataclasses import replace

import numpy as np
import torch

from fastfeed.backends.devices import CPU
from fastfeed.backends.operands import Masker
from fastfeed.feed.columns import with_numba
from fastfeed.feed.order import Selection
from fastfeed.hints import Hint
from fastfeed.source.tables.columns import Column
from fastfeed.source.values.flat import chunks


class LabelHint(Hint):
    """Describes a buffer that has `slot` cells for each batch."""

    def __init__(self, selection: Selection, slot: int, ignore_index: int) -> None:
        self._selection = selection
        self._slot = slot
        self.ignore_index = ignore_index

    @functools.cached_property
    def _chosen(self) -> np.ndarray:
        return self._selection.on_host()

    def most_targets(self, first: int, last: int) -> int | None:
        step = first // self._slot
        return self._in_batch(step) if step == last // self._slot else None

    @abstractmethod
    def _in_batch(self, step: int) -> int: ...


class StoredLabels(LabelHint):
    def __init__(self, selection: Selection, slot: int, ignore_index: int, targets_per_row: np.ndarray) -> None:
        super().__init__(selection, slot, ignore_index)
        self._targets_per_row = targets_per_row

    def _in_batch(self, step: int) -> int:
        return int(self._targets_per_row[self._chosen[step]].sum())


class MaskedLabels(LabelHint):
    """The cells to mask are drawn without regard to their ids. So the host draws them too, as if none were special."""

    def __init__(self, selection: Selection, slot: int, masker: Masker, widths: list[int]) -> None:
        super().__init__(selection, slot, masker.ignore_index)
        self._masker = masker
        self._widths = widths

    def _in_batch(self, step: int) -> int:
        chosen = torch.from_numpy(self._chosen[step : step + 1])
        ids, labels = torch.from_numpy(np.zeros((2, 1, self._slot), np.int64))
        masker = replace(self._masker, special=torch.zeros(1, dtype=torch.uint8, device=CPU), ignore_index=-1)
        widths = torch.tensor(self._widths[step : step + 1], device=CPU)
        with_numba.mask(ids, labels, masker, chosen, widths, self._selection.block.salt)
        return int(np.count_nonzero(labels.numpy() == 0))


def targets_per_row(labels: Column | None, ignore_index: int) -> np.ndarray | None:
    """Count each row's targets. Returns None unless rows have several labels, as a language model's do."""
    if labels is None or labels.dtype != torch.int64 or (labels.offsets is None and labels.width == 1):
        return None
    edges = labels.width * (
        np.arange(len(labels.values) // labels.width + 1) if labels.offsets is None else labels.offsets
    )
    counts = np.zeros(len(edges) - 1, np.int32)
    for start, values in chunks(labels.values):
        cells = start + np.flatnonzero(values != ignore_index)
        if len(cells):
            rows = np.searchsorted(edges, cells, "right") - 1
            counts[rows[0] : rows[-1] + 1] += np.bincount(rows - rows[0]).astype(np.int32)
    return counts
