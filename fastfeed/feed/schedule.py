"""Deal an epoch's positions into steps, ranks and blocks.

A *pass* is one loop over a feed. A *block* is the steps of one rank that a single launch gathers.
"""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from fastfeed.backends.operands import Block


class Tail(Enum):
    """Says what becomes of the samples that are too few for a last full step."""

    DROPPED = "dropped"
    FILLED = "filled"  # shared out evenly, with a filler row for each rank that gets one less
    UNEVEN = "uneven"  # shared out evenly, or dropped if some rank would get none
    PADDED = "padded"  # repeats make a full step of it, as accelerate's gather_for_metrics expects


class Epoch(NamedTuple):
    """The keys that decide all that is random in one epoch."""

    number: int
    key: int  # keys the shuffle, or is UNSHUFFLED
    salt: int  # keys the masking of tokens


class Schedule(NamedTuple):
    """A step takes consecutive positions, so the steps depend only on `batch_size * world_size`.

    With 7 samples and 2 ranks of 2 rows, the first step gives rank 0 positions 0 and 1, and rank 1 positions 2 and 3.
    The tail gives rank 0 positions 4 and 5, and rank 1 position 6.
    """

    samples: int
    batch_size: int
    rank: int
    world_size: int
    tail: Tail

    @property
    def stride(self) -> int:
        """The samples that one full step takes."""
        return self.batch_size * self.world_size

    def left_out(self, position: int = 0) -> int:
        """Count the samples that an epoch never reaches, if it goes on from `position`."""
        rest = (self.samples - position) % self.stride
        too_few = self.tail is Tail.UNEVEN and rest < self.world_size
        return rest if self.tail is Tail.DROPPED or too_few else 0

    def steps(self, position: int = 0) -> int:
        """Count the steps that are left in an epoch after `position` samples."""
        return -(-(self.samples - position - self.left_out(position)) // self.stride)

    def filler(self) -> int:
        """Count the filler rows of a whole epoch, over all ranks."""
        return -(self.samples % self.stride) % self.world_size if self.tail is Tail.FILLED else 0

    def blocks(self, epoch: Epoch, position: int, steps_per_block: int) -> Iterator[Block]:
        number, key, salt = epoch
        full_steps, rest = divmod(self.samples - position, self.stride)
        if rest and self.tail is Tail.PADDED:
            full_steps += 1
        stride = self.stride
        end = position + full_steps * stride
        own_first = position + self.rank * self.batch_size
        for step in range(0, full_steps, steps_per_block):
            steps = min(steps_per_block, full_steps - step)
            yield Block(key, self.samples, own_first + step * stride, steps, self.batch_size, stride, end, salt, number)
        if self.steps(position) > full_steps:
            yield self._short_step(epoch, rest)

    def _short_step(self, epoch: Epoch, rest: int) -> Block:
        share, extra = divmod(rest, self.world_size)  # the first `extra` ranks get one more
        first = self.samples - rest + self.rank * share + min(self.rank, extra)
        own_rows = share + (self.rank < extra)
        rows = share + (extra > 0) if self.tail is Tail.FILLED else own_rows
        return Block(epoch.key, self.samples, first, 1, rows, self.stride, first + own_rows, epoch.salt, epoch.number)

    def dropped(self, epoch: Epoch) -> Block:
        """Return the positions that a whole epoch does not reach."""
        count = self.left_out()
        return Block(
            epoch.key, self.samples, self.samples - count, 1, count, stride=0, end=self.samples, epoch=epoch.number
        )
