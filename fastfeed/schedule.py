"""Deal an epoch's positions into steps, and the steps into blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

from fastfeed.order import Block


@dataclass(frozen=True)
class Schedule:
    samples: int
    batch_size: int
    drop_last: bool

    @property
    def stride(self) -> int:
        """The samples that one full step takes."""
        return self.batch_size

    def steps(self, position: int = 0) -> int:
        """The steps left in an epoch, after `position` samples."""
        full, tail = divmod(self.samples - position, self.stride)
        return full + (tail > 0 and not self.drop_last)

    def blocks(self, key: int, position: int, steps_a_block: int) -> Iterator[Block]:
        full, tail = divmod(self.samples - position, self.stride)
        for step in range(0, full, steps_a_block):
            steps, first = min(steps_a_block, full - step), position + step * self.stride
            yield Block(key, self.samples, first, steps, self.batch_size, self.stride, self.samples)
        if self.steps(position) > full:
            yield Block(key, self.samples, self.samples - tail, 1, tail, self.stride, self.samples)

    def dropped(self, key: int) -> Block:
        """The positions that a whole epoch does not reach."""
        served = min(self.steps() * self.stride, self.samples)
        return Block(key, self.samples, served, 1, self.samples - served, 0, self.samples)
