"""Map positions to samples, for tokens and columns alike.

An order is a pure function of the position and the epoch's key. It runs on the device for the gather, and again on the
host wherever the host needs to know a batch's samples without synchronizing with the GPU. Only a sampler's
indices are made on the host alone, and are sent up with their block.
"""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from fastfeed.backends.devices import CPU
from fastfeed.backends.operands import Block
from fastfeed.constants import FILLER, UNSHUFFLED
from fastfeed.feed.mixing import INTERLEAVE, Mixing
from fastfeed.feed.permutation import SHUFFLE
from fastfeed.feed.residency import HOST, Placement

# These bound the number of samples that are sorted by length together. Saved states depend on them.
LONGEST_RUN = 1024
SHORTEST_RUN = 64
FEWEST_RUNS = 8

ROW_BITS = 24  # enough to number the rows of one batch


@dataclass(frozen=True, eq=False)
class Lengths:
    """The length of each row of a ragged column."""

    on_host: torch.Tensor
    on_device: torch.Tensor

    @staticmethod
    def of(offsets: np.ndarray, device: torch.device) -> "Lengths":
        lengths = torch.from_numpy(np.diff(offsets).astype(np.int32))
        return Lengths(lengths, lengths.to(device))


class Chosen(Block):
    """A block whose samples are given, and follow from no key."""

    indices: torch.Tensor  # int64 [steps, rows], on the host

    @staticmethod
    def of(indices: np.ndarray, first: int = 0, stride: int = 1, salt: int = 0) -> "Chosen":
        """Its batches are number `first`, `first + stride` and so on. That gives each row a position, for masking."""
        steps, rows = indices.shape
        end = (first + steps * stride) << ROW_BITS
        block = Chosen(UNSHUFFLED, end, first << ROW_BITS, steps, rows, stride << ROW_BITS, end, salt)
        block.indices = torch.from_numpy(indices)
        return block


class Order:
    """An epoch's shuffle, or a mixture's interleaving.

    With `lengths`, it is then cut into runs that are each sorted by length, so that a batch needs little padding.
    Runs go down and up in turn, so that a batch which straddles two is still even. The epoch enters the sorted order
    at a random place and wraps around, so that `drop_last` drops no length more often than another.
    """

    def __init__(self, placement: Placement, mixing: Mixing | None = None, lengths: Lengths | None = None) -> None:
        placement.check(SHUFFLE)
        if mixing:
            placement.check(INTERLEAVE)
        self.mixing = mixing
        self.lengths = lengths
        self._blend = mixing.blend.to(placement.device) if mixing else None
        self.tensors = self._blend.tensors if self._blend else []  # the tables on the device that only it reads

    def samples(self, block: Block, placement: Placement) -> torch.Tensor:
        """Return the sample in each of a block's rows, or FILLER: int64 [steps, rows]."""
        if isinstance(block, Chosen):
            is_gpu = placement.device.type == "cuda"
            return (block.indices.pin_memory() if is_gpu else block.indices).to(placement.device, non_blocking=is_gpu)
        if self.lengths is None or block.key == UNSHUFFLED or block.rows == 0:
            return self._unsorted(block, placement)
        lengths = self.lengths.on_host if placement.device == CPU else self.lengths.on_device
        low = (block.first + block.key) % block.samples
        high = low + (block.steps - 1) * block.stride + block.rows
        stretches = [self._sorted(block, low, min(high, block.samples), lengths, placement)]
        if high > block.samples:
            stretches.append(self._sorted(block, 0, high - block.samples, lengths, placement))
        return torch.cat(stretches).unfold(0, block.rows, block.stride).clone(memory_format=torch.contiguous_format)

    def _unsorted(self, block: Block, placement: Placement) -> torch.Tensor:
        if self.mixing is None:
            return placement.run(SHUFFLE, block, placement.device)
        return placement.run(INTERLEAVE, block, self.mixing.blend if placement.device == CPU else self._blend)

    def _sorted(self, block: Block, low: int, high: int, lengths: torch.Tensor, placement: Placement) -> torch.Tensor:
        """Return places `low` to `high` of the sorted order."""
        size = min(LONGEST_RUN, max(block.samples // FEWEST_RUNS, SHORTEST_RUN))
        first_run = low // size
        end_run = -(-high // size)
        start = first_run * size
        whole_runs = block._replace(first=start, steps=end_run - first_run, rows=size, stride=size, end=block.samples)
        runs = self._unsorted(whole_runs, placement)

        direction = torch.arange(first_run, end_run, device=placement.device)[:, None] % 2 * 2 - 1
        keys = (lengths[runs] * direction).masked_fill(runs == FILLER, 1 << 62)  # filler goes last
        return runs.gather(1, keys.argsort(dim=1, stable=True)).flatten()[low - start : high - start]


class Selection:
    """The samples that an order chooses for one block."""

    def __init__(self, order: Order, block: Block, placement: Placement) -> None:
        self._order = order
        self.block = block
        self.samples = order.samples(block, placement)  # int64 [steps, rows], where the data is

    @functools.cached_property
    def on_host(self) -> np.ndarray:
        """The same samples, found without synchronizing with the GPU."""
        return (self.samples if self.samples.is_cpu else self._order.samples(self.block, HOST)).numpy()
