"""Deal the windows' rows into steps, as if they were the rows of one epoch.

A step takes consecutive rows, across a window's edge too. So only the stream's last step can be short, and the steps
depend only on `batch_size * world_size`.
"""

from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import torch

from fastfeed import hints
from fastfeed.backends.operands import Block
from fastfeed.constants import UNSHUFFLED
from fastfeed.feed.pipeline import Filled, Pipeline
from fastfeed.feed.prefetch import Inline
from fastfeed.feed.schedule import Epoch, Schedule, Tail
from fastfeed.feed.stream.state import Identity, Place
from fastfeed.feed.tokens.hint import JoinedHint


class Placed(NamedTuple):
    """A window that is ready to serve."""

    identity: Identity
    order: Epoch
    prefetch: Inline
    position: int  # the rows that were served before a state was saved


class Step(NamedTuple):
    batch: Any
    place: Place  # the stream's place after this step
    rows: int  # the number of rows over all ranks, without filler


class Rows(NamedTuple):
    """Consecutive positions in a window's order."""

    window: Placed
    start: int
    stop: int

    def batch(self, filler: int) -> Any:
        number, key, salt = self.window.order
        rows = self.stop - self.start + filler
        block = Block(key, self.window.prefetch.pipeline.count, self.start, 1, rows, rows, self.stop, salt, number)
        [batch] = self.window.prefetch.batches([block])
        return batch


def deal(windows: Iterable[Placed], schedule: Schedule) -> Generator[Step]:
    """Yield this rank's steps. The schedule's `samples` do not count, and PADDED adds filler instead of repeats."""
    stride = schedule.stride
    waiting: list[Rows] = []  # rows that are still too few for a step
    for window in windows:
        count = window.prefetch.pipeline.count
        position = window.position
        if waiting:
            position = min(stride - _count(waiting), count)
            waiting.append(Rows(window, 0, position))
            if _count(waiting) == stride:
                yield _step_of(waiting, schedule)
                waiting = []
        full_steps = schedule._replace(samples=count, tail=Tail.DROPPED)
        blocks = full_steps.blocks(window.order, position, window.prefetch.steps_per_block(schedule.batch_size))
        for batch in window.prefetch.batches(blocks):
            position += stride
            yield Step(batch, Place(window.identity, position), stride)
        if position < count:
            waiting.append(Rows(window, position, count))
    if waiting and schedule.tail is not Tail.DROPPED:
        yield _step_of(waiting, schedule)


def _step_of(waiting: list[Rows], schedule: Schedule) -> Step:
    """Return this rank's share of one step's rows."""
    count = _count(waiting)
    last = waiting[-1]
    [own] = schedule._replace(samples=count).blocks(last.window.order, 0, 1)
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
    return Step(_join(batches, last.window.prefetch.pipeline), Place(last.window.identity, last.stop), count)


def _join(parts: list[Any], pipeline: Pipeline) -> Any:
    """Join batches from several windows into one, with a hint. Each part must be the only batch of its block."""
    if len(parts) == 1:
        return parts[0]
    named = [part if isinstance(part, dict) else {"input_ids": part[0], "shift_labels": part[1]} for part in parts]
    hint = JoinedHint([getattr(part["input_ids"].untyped_storage(), hints.ATTRIBUTE) for part in named])
    block = Block(UNSHUFFLED, hint.rows, 0, 1, hint.rows, hint.rows, hint.rows)
    with torch.inference_mode(False):
        buffer = torch.cat([part[key] for key in hint.keys for part in named])
        [batch] = pipeline.split(Filled(block, {None: buffer}, hint))
    return batch


def _count(parts: list[Rows]) -> int:
    return sum(part.stop - part.start for part in parts)


def marking_the_last(steps: Generator[Step]) -> Generator[tuple[Step, bool]]:
    """Pair each step with whether it is the last. An error in drawing ahead is raised only once its step is due."""
    ahead = next(steps, None)
    while (step := ahead) is not None:
        try:
            ahead = next(steps, None)
        except Exception:
            yield step, False
            raise
        yield step, ahead is None
