"""Deal the windows' rows into steps, as if they were the rows of one epoch.

A step takes consecutive rows, across a window's edge too. So only the stream's last step can be short, and the steps
depend only on `batch_size * world_size`.
"""

from collections.abc import Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastfeed.backends.operands import Block
from fastfeed.feed.pipeline import Pipeline
from fastfeed.feed.prefetch import Inline
from fastfeed.feed.schedule import Epoch, Schedule, Tail
from fastfeed.feed.stream.joining import join
from fastfeed.feed.stream.state import Identity, Place


class Placed(NamedTuple):
    """A window that is ready to serve."""

    identity: Identity
    order: Epoch
    pipeline: Pipeline
    prefetch: Inline


class Step(NamedTuple):
    batch: Any
    place: Place  # after it
    rows: int  # over all ranks, without filler


class Rows(NamedTuple):
    """Consecutive positions in a window's order."""

    window: Placed
    start: int
    stop: int

    def batch(self, filler: int) -> Any:
        number, key, salt = self.window.order
        rows = self.stop - self.start + filler
        block = Block(key, self.window.pipeline.count, self.start, 1, rows, rows, self.stop, salt, number)
        [batch] = self.window.prefetch.batches([block])
        return batch


@dataclass(frozen=True)
class Dealer:
    batch_size: int
    rank: int
    world_size: int
    tail: Tail  # PADDED adds filler here, and no repeats

    def steps(self, windows: Iterable[Placed], position: int) -> Generator[Step]:
        """`position` is in the first window."""
        stride = self.batch_size * self.world_size
        waiting: list[Rows] = []  # too few for a step
        for window in windows:
            count = window.pipeline.count
            if waiting:
                position = min(stride - _count(waiting), count)
                waiting.append(Rows(window, 0, position))
                if _count(waiting) == stride:
                    yield self._step_of(waiting)
                    waiting = []
            blocks = self._schedule(count, Tail.DROPPED).blocks(
                window.order, position, window.prefetch.steps_per_block(self.batch_size)
            )
            for batch in window.prefetch.batches(blocks):
                position += stride
                yield Step(batch, Place(window.identity, position), stride)
            if position < count:
                waiting.append(Rows(window, position, count))
            position = 0
        if waiting and self.tail is not Tail.DROPPED:
            yield self._step_of(waiting)

    def _step_of(self, waiting: list[Rows]) -> Step:
        """This rank's share of one step's rows."""
        count = _count(waiting)
        last = waiting[-1]
        tail = Tail.PADDED if self.tail is Tail.PADDED else Tail.FILLED
        [own] = self._schedule(count, tail).blocks(last.window.order, 0, 1)
        low = own.first
        high = min(own.first + own.rows, own.end)
        parts = []
        for window, start, stop in waiting:
            share = Rows(window, start + max(low, 0), min(start + high, stop))
            if share.start < share.stop:
                parts.append(share)
            low -= stop - start
            high -= stop - start
        *others, final = parts or [Rows(last.window, 0, 0)]
        batches = [*(part.batch(filler=0) for part in others), final.batch(filler=own.rows - _count(parts))]
        return Step(join(batches, last.window.pipeline.gather), Place(last.window.identity, last.stop), count)

    def _schedule(self, rows: int, tail: Tail) -> Schedule:
        return Schedule(rows, self.batch_size, self.rank, self.world_size, tail)


def _count(parts: list[Rows]) -> int:
    return sum(part.stop - part.start for part in parts)


def marking_the_last(steps: Generator[Step]) -> Generator[tuple[Step, bool]]:
    """It draws one step ahead. An error there is raised only after the step before it has been served."""
    ahead = next(steps, None)
    while (step := ahead) is not None:
        try:
            ahead = next(steps, None)
        except Exception:
            yield step, False
            raise
        yield step, ahead is None
