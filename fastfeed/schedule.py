"""Deal an epoch's positions into steps, each step among the ranks, and one rank's steps into blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

from fastfeed.order import Block


class Tail(Enum):
    """What becomes of the samples that are too few for a last full step."""

    DROPPED = "dropped"
    FILLED = "filled"  # shared out evenly, with a filler row for each rank that gets one less
    UNEVEN = "uneven"  # shared out evenly, or dropped if some rank would get none
    PADDED = "padded"  # repeats make a full step of it, as accelerate's gather_for_metrics expects


@dataclass(frozen=True)
class Schedule:
    """A step takes consecutive positions, so the steps depend only on `batch_size * world_size`."""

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
        rest = (self.samples - position) % self.stride
        return rest if self.tail is Tail.DROPPED or (self.tail is Tail.UNEVEN and rest < self.world_size) else 0

    def steps(self, position: int = 0) -> int:
        """The steps left in an epoch, after `position` samples."""
        return -(-(self.samples - position - self.left_out(position)) // self.stride)

    def filler(self) -> int:
        """The filler rows of a whole epoch, over all ranks."""
        return -(self.samples % self.stride) % self.world_size if self.tail is Tail.FILLED else 0

    def blocks(self, key: int, salt: int, position: int, steps_a_block: int) -> Iterator[Block]:
        full, rest = divmod(self.samples - position, self.stride)
        even = full + (rest > 0 and self.tail is Tail.PADDED)
        end = position + even * self.stride
        for step in range(0, even, steps_a_block):
            first = position + step * self.stride + self.rank * self.batch_size
            yield Block(
                key, self.samples, first, min(steps_a_block, even - step), self.batch_size, self.stride, end, salt
            )
        if self.steps(position) > even:
            share, extra = divmod(rest, self.world_size)
            first, mine = self.samples - rest + self.rank * share + min(self.rank, extra), share + (self.rank < extra)
            rows = share + (extra > 0) if self.tail is Tail.FILLED else mine
            yield Block(key, self.samples, first, 1, rows, self.stride, first + mine, salt)

    def dropped(self, key: int) -> Block:
        """The positions that a whole epoch does not reach."""
        return Block(key, self.samples, self.samples - self.left_out(), 1, self.left_out(), 0, self.samples)
