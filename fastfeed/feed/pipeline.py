"""What the token pipeline and the column pipeline have in common: each holds data, orders it and gathers it."""

import collections
import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fastfeed.backends.operands import Block
from fastfeed.feed.mixing import Mixing
from fastfeed.feed.order import Order
from fastfeed.feed.residency import Placement
from fastfeed.feed.schedule import Tail
from fastfeed.hints import Hint
from fastfeed.source.slices import offsets_of

Origin = collections.namedtuple("Origin", ["source", "index"])
Shape = tuple[int, ...]


class Filled(NamedTuple):
    """The buffers that hold a block's batches, before they are split into views."""

    block: Block
    buffers: dict[Any, torch.Tensor]  # one for each column. Tokens have a single buffer, under None
    hint: Hint | None = None
    shapes: dict[Any, list[Shape]] | None = None  # each batch's shape, for the buffers in which that varies


class Pipeline(ABC):
    """`fill` does the device's work, and may run ahead on another stream. `split` only makes views."""

    count: int  # the number of samples
    fingerprint: dict[str, Any]  # what a saved state must match
    tail: Tail  # what becomes of a short last step, unless it is dropped
    placement: Placement
    order: Order
    row_bytes: int  # the most memory that one row of a batch takes

    @property
    @abstractmethod
    def tensors(self) -> list[torch.Tensor]:
        """All the stored data that `fill` reads."""

    @abstractmethod
    def fill(self, block: Block) -> Filled:
        """Gather a block's batches into new buffers."""

    @abstractmethod
    def split(self, filled: Filled) -> Iterable[Any]:
        """Return the batches in those buffers."""

    @abstractmethod
    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        """Return facts for `repr` about an epoch that leaves out the `dropped` samples and adds `filler` rows."""

    @abstractmethod
    def _numbers(self, source: int, sample: int, in_source: int) -> list[int]:
        """Return the user's numbers for a sample's row or documents. `in_source` is its index within its source."""

    def reseeded(self, seed: int) -> Self:
        """Return the pipeline that a feed with this seed would have."""
        return self.remixed(replace(self.order.mixing, seed=seed)) if self.order.mixing else self

    def remixed(self, mixing: Mixing) -> Self:
        """Return a pipeline that serves the same data in another mixture's order."""
        other = copy.copy(self)
        other.order = Order(self.placement, mixing, self.order.lengths)
        return other

    def origins(self, sample: int) -> list[Origin]:
        mixing = self.order.mixing
        if mixing is None:
            return [Origin(0, number) for number in self._numbers(0, sample, sample)]
        firsts = offsets_of(mixing.sizes)
        at = int(firsts.searchsorted(sample, "right")) - 1
        return [Origin(mixing.names[at], number) for number in self._numbers(at, sample, sample - int(firsts[at]))]
