"""Bound the targets in a block's `labels` on the host, so that the loss need not synchronize. See hints.py."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch

from fastfeed.backends.devices import CPU
from fastfeed.backends.operands import Masker
from fastfeed.feed.columns import with_numba
from fastfeed.feed.order import Selection
from fastfeed.hints import Hint
from fastfeed.source.slices import chunks
from fastfeed.source.table import Column


@dataclass(eq=False)
class LabelHint(Hint):
    """Describes a buffer that has `slot` cells for each batch. `count` bounds a step's targets, given its samples."""

    selection: Selection
    slot: int
    ignore_index: int
    count: Callable[[int, np.ndarray], int]

    def most_targets(self, first: int, last: int) -> int | None:
        step = first // self.slot
        return self.count(step, self.selection.on_host[step]) if step == last // self.slot else None


def count_stored(per_row: np.ndarray, step: int, samples: np.ndarray) -> int:
    return int(per_row[samples].sum())


def count_masked(masker: Masker, widths: list[int], salt: int, step: int, samples: np.ndarray) -> int:
    """The cells to mask are drawn without regard to their ids. So the host draws them too, as if none were special."""
    ids, labels = torch.from_numpy(np.zeros((2, 1, len(samples) * widths[step]), np.int64))
    masker = replace(masker, special=torch.zeros(1, dtype=torch.uint8, device=CPU), ignore_index=-1)
    width = torch.tensor([widths[step]], device=CPU)
    with_numba.mask(ids, labels, masker, torch.from_numpy(samples[None]), width, salt)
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
