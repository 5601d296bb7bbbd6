"""Turn a block of positions into batches."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch

from fastfeed.order import Block


class Filled(NamedTuple):
    block: Block
    buffers: list[torch.Tensor]
    lengths: Any = None  # of each batch's rows, where the gather needs them to split the buffers


class Gather(Protocol):
    """Filling is device work, which may run ahead on another stream. Splitting only makes views."""

    @property
    def row_bytes(self) -> int:
        """The most that one row of a batch takes."""

    @property
    def tensors(self) -> list[torch.Tensor]:
        """Everything that `fill` reads on the device."""

    def fill(self, block: Block) -> Filled:
        """New buffers that hold a block's batches."""

    def split(self, filled: Filled) -> Iterable[Any]:
        """The batches in those buffers."""
