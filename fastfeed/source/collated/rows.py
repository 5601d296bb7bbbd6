"""Keep each sample's share of one tensor, its *row*, as the collator makes it alone, and learn how it is padded."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from fastfeed.source.collated.batches import Leaf, region, same_values
from fastfeed.source.collated.trial import check_host
from fastfeed.source.slices import offsets_of
from fastfeed.source.table import Column


class Rows:
    """Learns the padding from every row padded to the largest shape, and can then predict any batch."""

    def __init__(self, values: np.ndarray, shapes: np.ndarray) -> None:
        """`values` are the rows end to end, and `shapes` is [samples, dimensions]."""
        self._values = values
        self._shapes = shapes
        self._offsets = offsets_of(self._shapes.prod(1))
        self._largest = tuple(self._shapes.max(0).tolist())
        self._varying = np.flatnonzero(np.ptp(self._shapes, axis=0)).tolist()
        # The dimensions that are padded on the left: every choice that no row has ruled out yet.
        counts = range(len(self._varying) + 1)
        self._sides = [list(left) for size in counts for left in itertools.combinations(self._varying, size)]
        self._pad: np.ndarray | None = None  # the one value that pads, once it has been seen
        self._padded: np.ndarray | None = None  # [samples, *largest], where one value does not say it all

    @property
    def lengths(self) -> list[np.ndarray]:
        """The samples' lengths, for each dimension that varies."""
        return [self._shapes[:, dim] for dim in self._varying]

    def alone(self, sample: int) -> np.ndarray:
        return self._values[self._offsets[sample] : self._offsets[sample + 1]].reshape(self._shapes[sample])

    def holds(self, sample: int, row: np.ndarray) -> list[list[int]]:
        """List the choices of padded sides under which `row` is this sample's own values and some padding."""
        own = self.alone(sample)
        if row.ndim != own.ndim:
            return []
        return [left for left in self._sides if same_values(row[region(own.shape, row.shape, left)], own)]

    def learn(self, sample: int, row: np.ndarray) -> bool:
        """Learn from one padded row. Returns False if no padding explains it."""
        sides = self.holds(sample, row) if row.shape == self._largest else []
        if not sides:
            return False
        if self._padded is None and row.size > self.alone(sample).size:
            self._learn_pad(sample, row, sides)
        else:
            self._sides = sides
        if self._padded is not None:
            self._padded[sample] = row
        return True

    def _learn_pad(self, sample: int, row: np.ndarray, sides: list[list[int]]) -> None:
        if len(self._varying) == 1 and row.dtype.kind != "c":
            for left in sides:
                pad = np.array(row.flat[0 if left else -1]) if self._pad is None else self._pad
                if fitting := [each for each in sides if self._fits(sample, row, each, pad)]:
                    self._sides, self._pad = fitting, pad
                    return
        check_host(len(self._shapes) * row.nbytes, f"{len(self._shapes):,} rows, each padded to {list(row.shape)},")
        self._sides = sides
        self._padded = np.empty((len(self._shapes), *self._largest), row.dtype)
        for each in range(len(self._shapes)):  # those that were learnt before this one had the one value
            self._padded[each] = self._with_pad(each, self._largest, sides[0], self._pad)

    def _fits(self, sample: int, row: np.ndarray, left: list[int], pad: np.ndarray) -> bool:
        return same_values(row, self._with_pad(sample, row.shape, left, pad))

    def _with_pad(self, sample: int, shape: tuple[int, ...], left: list[int], pad: np.ndarray | None) -> np.ndarray:
        own = self.alone(sample)
        row = np.full(shape, 0 if pad is None else pad, own.dtype)
        row[region(own.shape, shape, left)] = own
        return row

    def predicts(self, samples: Sequence[int], rows: np.ndarray) -> bool:
        """Whether a feed would serve `rows` for these samples."""
        shape = tuple(self._shapes[samples].max(0).tolist())
        left = self._sides[0]
        if self._padded is None:
            return same_values(rows, np.stack([self._with_pad(sample, shape, left, self._pad) for sample in samples]))
        return same_values(rows, self._padded[(np.array(samples), *region(shape, self._largest, left))])

    def stored(self, dtype: torch.dtype, batch_dim: int) -> tuple[Leaf, Column]:
        count = len(self._shapes)
        is_ragged = self._padded is None and self._pad is not None
        pads_left = tuple(dim in self._sides[0] for dim in self._varying)
        lengths = self._shapes[:, self._varying].astype(np.int32)
        leaf = Leaf(dtype, batch_dim, self._largest, tuple(self._varying), lengths, pads_left, is_ragged)
        if self._padded is not None:
            return leaf, Column(self._padded.reshape(-1), dtype, count, self._largest)
        if self._pad is None:
            return leaf, Column(self._values, dtype, count, self._largest)
        [dim] = self._varying
        item = self._largest[:dim] + self._largest[dim + 1 :]
        for sample in range(count) if pads_left[0] or math.prod(self._largest[:dim]) > 1 else ():
            own = self.alone(sample)
            own.reshape(-1)[:] = np.moveaxis(own, dim, 0)[:: -1 if pads_left[0] else 1].flatten()
        return leaf, Column(self._values, dtype, count, item, offsets_of(lengths[:, 0]), pad=self._pad.item())
