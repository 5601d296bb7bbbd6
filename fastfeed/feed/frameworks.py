"""What a feed learns from a framework that takes it for a plain iterable, and so tells it nothing.

Neither framework is imported here: one that the program has not imported is not running.
"""

import inspect
import sys
from typing import Any

from fastfeed.notices import notice

LIGHTNING_TRAINERS = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def ranks_a_batch() -> int:
    """How many consecutive ranks need the same batch, because tensor or context parallelism splits its work."""
    if trainer := _lightning_trainer():
        mesh = getattr(trainer.strategy, "device_mesh", None)
        if mesh is not None and "tensor_parallel" in (mesh.mesh_dim_names or ()):
            return mesh["tensor_parallel"].size()
    accelerate = sys.modules.get("accelerate.state")
    if accelerate is None or not accelerate.is_initialized():
        return 1
    state = accelerate.AcceleratorState()
    if deepspeed := state.deepspeed_plugin:
        return deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size") or 1
    layout = getattr(state, "parallelism_config", None)
    return layout.tp_size * layout.cp_size if layout else 1


def before_lightning_epoch(epoch: int, shuffle: bool) -> None:
    """For `set_epoch`, the one call that Lightning makes before each pass. It does nothing for any other caller."""
    trainer = _lightning_trainer()
    if trainer is None:
        return
    if trainer.training:
        # Lightning loads a checkpoint's loader states while it sets the loaders up. `estimated_stepping_batches` does
        # that before the checkpoint is read, and they are then left lying. There is no public way to ask for them.
        trainer.fit_loop._load_combined_loader_states()
    if shuffle and trainer.training and trainer.overfit_batches and epoch == 0:
        notice("overfit_batches cannot turn a feed's shuffling off, so each epoch has other rows; pass shuffle=False")


def _lightning_trainer() -> Any:
    """The one whose `fit`, `validate`, `test` or `predict` led to this call, or None."""
    if not any(name in sys.modules for name in LIGHTNING_TRAINERS):
        return None
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") in LIGHTNING_TRAINERS and "self" in frame.f_locals:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
