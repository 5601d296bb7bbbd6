"""Serve epochs in the feed's own order, which depends only on the seed and the epoch, and keep the place in it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import torch

from fastfeed.arguments import integer
from fastfeed.backends.operands import Block
from fastfeed.feed import ranks
from fastfeed.feed.interface import NextPass
from fastfeed.feed.residency import HOST
from fastfeed.feed.schedule import Schedule, Tail
from fastfeed.feed.supply import Plan, Supply
from fastfeed.notices import notice


@dataclass(slots=True)
class Cursor:
    """A feed's place. Each pass moves a cursor of its own, so two passes at once cannot disturb each other."""

    epoch: int = 0
    position: int = 0
    started: bool = False  # whether a pass has begun here. If so, the next pass starts the next epoch
    requested: bool = False  # whether `set_epoch` chose this epoch. If so, it is served even if nothing is left
    skipped_from: int | None = None  # the epoch in which `skip` began to move it
    idles: bool = False  # whether the next pass serves nothing, because `skip` has passed over its epoch

    def following(self, schedule: Schedule) -> "Cursor":
        """Return the cursor of the next pass."""
        if self.started or not (self.requested or schedule.steps(self.position)):
            return Cursor(self.epoch + 1)
        return self


@dataclass
class OwnOrder:
    """A FastFeed has either this or a `SampledOrder`, and asks both the same questions."""

    sampler = None
    cursor: Cursor = field(default_factory=Cursor)
    restored: tuple[int, int] = (0, 0)  # the epoch and position of the last state that was loaded
    agreed: tuple[int, int] | None = None  # the last start of a pass that all ranks confirmed

    def __copy__(self) -> "OwnOrder":
        return replace(self, cursor=copy.copy(self.cursor))

    def restarted(self) -> "OwnOrder":
        return OwnOrder(restored=self.restored)

    def schedule(self, plan: Plan) -> Schedule:
        pipeline = plan.supply.pipeline
        batch_size = plan.sampling.batch_size
        tail = pipeline.tail if plan.tail is Tail.UNEVEN else plan.tail
        schedule = Schedule(pipeline.count, batch_size, plan.rank, plan.world_size, tail)
        if schedule.steps() == 0:
            raise ValueError(
                f"{schedule.samples} samples make no batch of {batch_size} on {schedule.world_size} rank(s); "
                "lower batch_size, unset drop_last or add data"
            )
        return schedule

    def steps(self, plan: Plan) -> int:
        return self.schedule(plan).steps()

    def batches(self, prepare: Callable[[], Plan], early: Supply | None) -> Iterator[Any]:
        """`prepare` is called when the first batch is due. With `early`, the workers' seed is drawn now."""
        return self._batches(prepare, early.given.workers.seeds() if early and early.fetcher else None)

    def _batches(self, prepare: Callable[[], Plan], seeds: torch.Generator | None) -> Iterator[Any]:
        plan = prepare()
        supply = plan.supply
        schedule = self.schedule(plan)
        if self.cursor.idles:
            self.cursor.idles = False
            return
        cursor = self.cursor.following(schedule)
        if schedule.world_size > 1 and self.agreed != (cursor.epoch, cursor.position):
            self._agree(plan, cursor)
        if schedule.tail is Tail.UNEVEN and (lost := schedule.left_out(cursor.position)):
            notice(
                f"each epoch leaves out its last {lost} sample(s), too few to give all {schedule.world_size} ranks one"
            )
        epoch = plan.epoch(cursor.epoch)
        mixing = supply.pipeline.order.mixing
        if mixing and epoch.number and not (plan.sampling.shuffle or mixing.serves_each_row_once):
            notice(
                "with shuffle=False, a mixture's sources still carry on from epoch to epoch, so each epoch has other "
                "rows; to validate, use the held-out side of split(mix(...)), or a feed for each source"
            )
        self.cursor = cursor
        cursor.started = True

        blocks = schedule.blocks(epoch, cursor.position, supply.prefetch.steps_per_block(schedule.batch_size))
        stride = schedule.stride
        samples = schedule.samples
        if supply.fetcher:
            batches = supply.fetcher.batches(blocks, seeds or supply.given.workers.seeds())
        else:
            batches = supply.prefetch.batches(blocks)
        for batch in batches:
            position = cursor.position + stride
            cursor.position = position if position < samples else samples  # min() would add a call to every batch
            yield batch

    def _agree(self, plan: Plan, start: Cursor) -> None:
        pipeline = plan.supply.pipeline
        facts = {
            "data": pipeline.fingerprint,
            "the weights": pipeline.order.mixing and pipeline.order.mixing.phases,
            **plan.sampling._asdict(),
            "the epoch and position": [start.epoch, start.position],
            "where the last pass ended": self.cursor.position if self.cursor.started else None,
        }
        ranks.agree(plan.rank, plan.world_size, facts)
        self.agreed = start.epoch, start.position

    def set_epoch(self, epoch: int, supply: Supply) -> None:
        cursor = self.cursor
        skipped_from = None if cursor.started else cursor.skipped_from
        if not cursor.started and epoch == cursor.epoch:
            self.cursor = replace(cursor, requested=True, idles=False)
        elif skipped_from is not None and skipped_from <= epoch < cursor.epoch:
            self.cursor = replace(cursor, idles=True)
        else:
            if skipped_from is not None and (cursor.position < supply.pipeline.count or epoch != cursor.epoch + 1):
                notice(f"set_epoch({epoch}) undoes the skip in epoch {cursor.epoch}; call skip() after set_epoch()")
            self.cursor = Cursor(epoch, requested=True)

    def skip(self, steps: int, plan: Plan) -> None:
        steps = integer("steps", steps, 0)
        schedule = self.schedule(plan)
        cursor = self.cursor
        if cursor.started and schedule.steps(cursor.position):
            notice(
                f"skip() moves the next pass, which starts epoch {cursor.epoch + 1}. To skip from where the last pass "
                "was left, first call feed.load_state_dict(feed.state_dict())"
            )
        start = cursor.following(schedule)
        epoch = start.epoch
        position = start.position
        if (beyond := steps - schedule.steps(position)) > 0:
            epochs, last_step = divmod(beyond - 1, schedule.steps())
            epoch += epochs + 1
            position = 0
            steps = last_step + 1
        position = min(position + steps * schedule.stride, schedule.samples)
        unstarted = start if cursor.started else cursor
        skipped_from = unstarted.epoch if unstarted.skipped_from is None else unstarted.skipped_from
        idles = start.idles or (start.requested and epoch > start.epoch)
        self.cursor = Cursor(epoch, position, False, start.requested and not idles, skipped_from, idles)

    def block_at(self, step: int, epoch: int, plan: Plan) -> Block:
        schedule = self.schedule(plan)
        step = integer("step", step, 0)
        epoch = integer("epoch", epoch, 0)
        if step >= schedule.steps():
            raise ValueError(
                f"step={step} is past an epoch's {schedule.steps()} steps; "
                "for a step of the whole run, use `epoch, step = divmod(step, len(feed))`"
            )
        restored_epoch, position = self.restored
        if epoch == restored_epoch and position % schedule.stride and position < schedule.samples:
            notice(
                f"epoch {epoch} was resumed with another number of rows a step, so its batches were cut elsewhere than "
                "batch_at and origins cut them; ask a feed with the batch size and ranks that the epoch began with"
            )
        return next(schedule.blocks(plan.epoch(epoch), step * schedule.stride, 1))

    def state(self, supply: Supply) -> dict[str, Any]:
        return {"epoch": self.cursor.epoch, "position": self.cursor.position, "data": supply.pipeline.fingerprint}

    def restore(self, state: Mapping[str, Any], plan: Plan) -> None:
        epoch = state["epoch"]
        position = integer("the state's position", state["position"], 0, plan.supply.pipeline.count)
        if (fetcher := plan.supply.fetcher) and position and self.schedule(plan).steps(position):
            fetcher.pipeline.check_can_resume()
        cursor = self.cursor
        has_skipped = cursor.skipped_from is not None and not cursor.started
        if has_skipped and (cursor.epoch, cursor.position) != (epoch, position):
            notice("load_state_dict undoes the skip() before it; load the state first, and then skip")
        self.cursor = Cursor(epoch, position)
        self.restored = epoch, position
        self.agreed = None

    def next_pass(self, plan: Plan) -> NextPass:
        schedule = self.schedule(plan)
        steps = 0 if self.cursor.idles else schedule.steps(self.cursor.following(schedule).position)
        samples = schedule.samples - schedule.left_out()
        return NextPass(steps, samples, schedule.stride, schedule.rank, schedule.world_size)

    def describe(self, plan: Plan) -> list[str]:
        """Account for every token of the next epoch."""
        pipeline = plan.supply.pipeline
        schedule = self.schedule(plan)
        unreached = schedule.dropped(plan.epoch(self.cursor.following(schedule).epoch))
        dropped = pipeline.order.samples(unreached, HOST).numpy().ravel()
        sharding = f" on {schedule.world_size} ranks" if schedule.world_size > 1 else ""
        steps = f"{schedule.steps():,} steps of {schedule.batch_size}{sharding}"
        of_mixture = [pipeline.order.mixing.summary()] if pipeline.order.mixing else []
        return [steps, *pipeline.summary(dropped, schedule.filler()), *of_mixture]

    def record(self, supply: Supply) -> dict[str, Any]:
        """Return this order's part of a pickle."""
        return {"cursor": astuple(self.cursor), "history": (self.restored, self.agreed)}
