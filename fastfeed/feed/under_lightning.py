"""Ask Lightning what it wants of a feed. It treats a feed as an iterable, and does not tell it."""

from fastfeed.upstream import lightning


def is_running() -> bool:
    return lightning.calling_trainer() is not None


def needs_order() -> bool:
    """Whether the caller is a Lightning run that predicts, or that overfits the same few batches in each epoch."""
    trainer = lightning.calling_trainer()
    return trainer is not None and bool(trainer.predicting or trainer.overfit_batches)


def training_epoch() -> int | None:
    """Return the epoch of the Lightning Trainer whose training loop is the caller, if there is one."""
    trainer = lightning.calling_trainer()
    return trainer.current_epoch if trainer is not None and trainer.training else None


def begin_epoch() -> int | None:
    """Load a pending checkpoint state, and return `training_epoch()`. Lightning calls `set_epoch` before each pass."""
    if (epoch := training_epoch()) is not None:
        lightning.load_pending_loader_states(lightning.calling_trainer())
    return epoch
