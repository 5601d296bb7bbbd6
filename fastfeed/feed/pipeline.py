"""What the token pipeline and the column pipeline have in common: an order, and then a gather."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch

from fastfeed.backends.operands import Block
from fastfeed.feed.order import Order, Selection
from fastfeed.feed.residency import Placement
from fastfeed.feed.schedule import Tail
from fastfeed.hints import Hint


class Filled(NamedTuple):
    """A block's batches, still together."""

    block: Block
    buffers: dict[Any, torch.Tensor]  # by the column that each holds; tokens have one, under None
    widths: dict[Any, list[int]] | None = None  # for each ragged buffer, the longest row of each batch
    hint: Hint | None = None


class Gather(Protocol):
    """Filling is device work, which may run ahead on another stream. Splitting only makes views."""

    @property
    def row_bytes(self) -> int:
        """The most that one row of a batch takes."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        """Everything on the device that a fill reads."""

    def fill(self, selection: Selection) -> Filled:
        """New buffers that hold a block's batches."""

    def split(self, filled: Filled) -> Iterable[Any]:
        """The batches in those buffers."""


class Pipeline(ABC):
    count: int  # of samples
    fingerprint: dict[str, Any]  # what a saved state must match
    tail: Tail  # unless the last step is dropped
    placement: Placement
    order: Order
    gather: Gather

    def fill(self, block: Block) -> Filled:
        return self.gather.fill(Selection(self.order, block, self.placement))

    def reseeded(self, seed: int) -> Self:
        """The pipeline that a feed with this seed would have."""
        return self

    @abstractmethod
    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        """Facts for `repr`, about an epoch that leaves out the `dropped` samples and adds `filler` rows."""
