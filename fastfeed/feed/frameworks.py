"""Ask Lightning and accelerate for their epoch and parallelism. They treat a feed as an iterable, and do not tell it.

Neither framework is imported here: one that the program has not imported is not running.
"""

import functools
import sys
from typing import Any

from fastfeed import launcher
from fastfeed.notices import notice
from fastfeed.upstream import lightning

CURE = "pass the data-parallel rank and world_size to the feed"

_last_run_ranks_per_batch = 1  # a model stays sharded after Lightning's run has ended
_notice_once = functools.cache(notice)  # the ranks are looked up several times for each pass


def ranks_per_batch(warn: bool) -> int:
    """Return how many consecutive ranks need the same batch, because tensor or context parallelism splits its work.

    With `warn`, it warns where there seems to be such a split but its size is unknown.
    """
    return _under_lightning(warn) or _under_accelerate() or 1


def _under_lightning(warn: bool) -> int | None:
    global _last_run_ranks_per_batch
    # Until the process group has started, a Trainer in another thread has no mesh.
    trainer = lightning.running_trainer() if launcher.process_group() else lightning.calling_trainer()
    if trainer is None:
        if warn and _last_run_ranks_per_batch > 1:
            _notice_once(
                f"Lightning's last run was tensor parallel over {_last_run_ranks_per_batch} ranks, but outside a "
                f"run a feed gives each rank its own rows; {CURE}"
            )
        return None
    mesh: Any = getattr(trainer.strategy, "device_mesh", None)
    names = getattr(mesh, "mesh_dim_names", None) or ()
    size = mesh["tensor_parallel"].size() if "tensor_parallel" in names else None
    if warn and size is None and len(names) > 1:
        _notice_once(f"the strategy's mesh {names} has no 'tensor_parallel', so each rank gets its own rows; {CURE}")
    _last_run_ranks_per_batch = size or 1
    return size


def _under_accelerate() -> int | None:
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None or not accelerate.is_initialized():
        return None
    state = accelerate.AcceleratorState()
    if deepspeed := state.deepspeed_plugin:
        return deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size")
    layout = getattr(state, "parallelism_config", None)  # accelerate has had it since 1.10
    return layout.tp_size * layout.cp_size if layout else None


def is_under_lightning() -> bool:
    return lightning.calling_trainer() is not None


def lightning_needs_order() -> bool:
    """Whether the caller is a Lightning run that predicts, or that overfits the same few batches in each epoch."""
    trainer = lightning.calling_trainer()
    return trainer is not None and bool(trainer.predicting or trainer.overfit_batches)


def lightning_epoch() -> int | None:
    """Return the epoch of the Lightning Trainer whose training loop is the caller, if there is one."""
    trainer = lightning.calling_trainer()
    return trainer.current_epoch if trainer is not None and trainer.training else None


def before_lightning_epoch() -> None:
    """Load a pending checkpoint state, if Lightning is the caller. `set_epoch` is its one call before each pass."""
    if lightning_epoch() is not None:
        lightning.load_pending_loader_states(lightning.calling_trainer())
