"""Find the Lightning Trainer that runs a loader, and reach the private parts of its training loop.

Lightning is not imported here: if the program has not imported it, it is not running.
"""

import inspect
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def calling_trainer() -> Any:
    """Returns the Trainer whose `fit`, `validate`, `test` or `predict` led to this call, or None."""
    return _trainer_above([inspect.currentframe()])


def running_trainer() -> Any:
    """Returns the calling Trainer, or else one that runs in another thread, or None."""
    return calling_trainer() or _trainer_above(sys._current_frames().values())


def _trainer_above(frames: Iterable[FrameType | None]) -> Any:
    """Walks up the stacks. It looks only for the public class, so Lightning may rename its modules and methods."""
    classes = tuple(sys.modules[name].Trainer for name in PACKAGES if hasattr(sys.modules.get(name), "Trainer"))
    for frame in frames if classes else ():
        while frame is not None:
            is_lightnings = str(frame.f_globals.get("__name__")).startswith(PACKAGES)
            if is_lightnings and isinstance(frame.f_locals.get("self"), classes):
                return frame.f_locals["self"]
            frame = frame.f_back
    return None


def load_pending_loader_states(trainer: Any) -> None:
    """Gives the training loaders their states from the checkpoint, unless they have had them.

    Lightning does so while it sets the loaders up. `estimated_stepping_batches` sets them up before the checkpoint is
    read, and the states are then never loaded.
    """
    trainer.fit_loop._load_combined_loader_states()


def caller_draws_ahead() -> bool:
    """Returns whether Lightning is drawing this batch a step early, as it does from a loader with no length."""
    frame = inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(PACKAGES):
            fetcher: Any = frame.f_locals.get("self")
            if type(fetcher).__name__ == "_PrefetchDataFetcher":
                return fetcher.length is None
        frame = frame.f_back
    return False


def restart_pass() -> None:
    """Makes the calling Trainer drop the training batch that it has drawn ahead, and begin another pass."""
    iter(calling_trainer().fit_loop._data_fetcher)
