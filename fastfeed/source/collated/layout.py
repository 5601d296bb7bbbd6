"""How a collator's batch is put together from the columns that were stored for it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastfeed.source.collated.structure import Structure


@dataclass(frozen=True, eq=False)
class Leaf:
    """One tensor of a batch. A *row* is one sample's share of it, and dimensions are counted within a row.

    In each dimension that varies, a batch is as long as its longest row. The column holds the rows in one of two ways:
    - ragged, if one dimension varies and one value pads it. That dimension comes first, reversed if it pads on the left
    - else dense, each row as the collator pads it to the `largest` shape, to be cut back for each batch
    """

    dtype: torch.dtype
    batch_dim: int  # of the tensor: 1 where time comes first
    largest: tuple[int, ...]
    varying: tuple[int, ...]
    lengths: np.ndarray  # [samples, varying]
    pads_left: tuple[bool, ...]  # for each of `varying`
    is_ragged: bool

    @property
    def is_empty(self) -> bool:
        """Whether it has a shape and no values, and so no column."""
        return 0 in self.largest

    @property
    def is_served_as_stored(self) -> bool:
        is_plainly_ragged = self.is_ragged and self.varying == (0,) and not self.pads_left[0]
        return self.batch_dim == 0 and not self.is_empty and (is_plainly_ragged or not self.varying)

    def row_shapes(self, samples: np.ndarray) -> list[list[int]]:
        """For each of the batches in `samples`: [batches, rows]."""
        shapes = np.tile(np.array(self.largest, np.int64), (len(samples), 1))
        if self.varying:
            shapes[:, list(self.varying)] = self.lengths[samples].max(1)
        return shapes.tolist()


@dataclass(frozen=True)
class Layout:
    structure: Structure
    leaves: dict[str, Leaf]


def region(shape: tuple[int, ...] | list[int], within: tuple[int, ...], left: list[int]) -> tuple[Any, ...]:
    """Where a row of `shape` lies once it is padded to `within`, on the left in the dimensions `left`."""
    return tuple(slice(within[dim] - size, None) if dim in left else slice(size) for dim, size in enumerate(shape))
