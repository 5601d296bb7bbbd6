"""A feed's place, and where its next pass begins."""

from dataclasses import dataclass, replace

from fastfeed.feed.schedule import Schedule
from fastfeed.notices import notice


@dataclass(slots=True)
class Cursor:
    """Each pass moves a cursor of its own, so two passes at once cannot disturb each other."""

    epoch: int = 0
    position: int = 0
    started: bool = False  # by a pass; the next pass starts the epoch after
    requested: bool = False  # by set_epoch; the next pass serves this epoch, even if nothing of it is left
    skipped_from: int | None = None  # the epoch in which `skip` began to move it
    idles: bool = False  # whether the next pass is of an epoch that `skip` has passed over, and so serves nothing

    def following(self, schedule: Schedule) -> "Cursor":
        """That of the next pass."""
        if self.started or not (self.requested or schedule.steps(self.position)):
            return Cursor(self.epoch + 1)
        return self

    def for_epoch(self, epoch: int, samples: int) -> "Cursor":
        if not self.started and epoch == self.epoch:
            return replace(self, requested=True, idles=False)
        if not self.started and self.skipped_from is not None:
            if self.skipped_from <= epoch < self.epoch:
                return replace(self, idles=True)
            if self.position < samples or epoch != self.epoch + 1:
                notice(f"set_epoch({epoch}) undoes the skip in epoch {self.epoch}; call skip() after set_epoch()")
        return Cursor(epoch, requested=True)

    def skipping(self, steps: int, schedule: Schedule) -> "Cursor":
        if self.started and schedule.steps(self.position):
            notice(
                f"skip() moves the next pass, which starts epoch {self.epoch + 1}. To skip from where the last pass "
                "was left, first call feed.load_state_dict(feed.state_dict())"
            )
        start = self.following(schedule)
        epoch = start.epoch
        position = start.position
        if (beyond := steps - schedule.steps(position)) > 0:
            epochs, last_step = divmod(beyond - 1, schedule.steps())
            epoch += epochs + 1
            position = 0
            steps = last_step + 1
        position = min(position + steps * schedule.stride, schedule.samples)
        unstarted = start if self.started else self
        skipped_from = unstarted.epoch if unstarted.skipped_from is None else unstarted.skipped_from
        idles = start.idles or (start.requested and epoch > start.epoch)
        return Cursor(epoch, position, False, start.requested and not idles, skipped_from, idles)
