"""What the token pipeline and the column pipeline have in common: an order, and then a gather."""

import collections
import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch

from fastfeed.backends.operands import Block
from fastfeed.feed.mixing import Mixed, Mixing
from fastfeed.feed.order import Order, Selection, Shuffled
from fastfeed.feed.residency import Placement
from fastfeed.feed.schedule import Tail
from fastfeed.hints import Hint
from fastfeed.source.values.flat import offsets_of

Origin = collections.namedtuple("Origin", ["source", "index"])


class Filled(NamedTuple):
    """A block's batches, still together."""

    block: Block
    buffers: dict[Any, torch.Tensor]  # by the column that each holds; tokens have one, under None
    widths: dict[Any, list[int]] | None = None  # for each ragged buffer, the longest row of each batch
    hint: Hint | None = None
    shapes: dict[Any, list[list[int]]] | None = None  # of each batch, in a buffer that was rearranged for a collator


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
    mixing: Mixing | None = None
    by_length = False
    is_collated = False
    mask_probability: float | None = None

    def fill(self, block: Block) -> Filled:
        return self.gather.fill(Selection(self.order, block, self.placement))

    def reseeded(self, seed: int) -> Self:
        """The pipeline that a feed with this seed would have."""
        return self.remixed(replace(self.mixing, seed=seed)) if self.mixing else self

    def remixed(self, mixing: Mixing) -> Self:
        """The same data, in another mixture's order."""
        other = copy.copy(self)
        other.mixing = mixing
        other.order = other._new_order()
        return other

    def origins(self, sample: int) -> list[Origin]:
        if self.mixing is None:
            return [Origin(0, number) for number in self._numbers(0, sample, sample)]
        firsts = offsets_of(self.mixing.sizes)
        at = int(firsts.searchsorted(sample, "right")) - 1
        return [Origin(self.mixing.names[at], number) for number in self._numbers(at, sample, sample - int(firsts[at]))]

    def _new_order(self) -> Order:
        return Mixed(self.mixing, self.placement) if self.mixing else Shuffled()

    @abstractmethod
    def _numbers(self, source: int, sample: int, in_source: int) -> list[int]:
        """The documents or the row in a sample, as the user counts them. `in_source` is its index within its source."""

    @abstractmethod
    def summary(self, dropped: np.ndarray, filler: int) -> list[str]:
        """Facts for `repr`, about an epoch that leaves out the `dropped` samples and adds `filler` rows."""
