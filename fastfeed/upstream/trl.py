"""The private names of TRL that fastfeed uses. tests/upstream/test_trl.py fails when one moves.

Nothing here imports TRL. Its trainers give a model a *head*: a `forward` on the instance, which calls the backbone and
scores the labels by itself if it is passed `fused_lm_head=True`, and else calls the forward that it replaced.
"""

import inspect
from collections.abc import Mapping
from types import CellType
from typing import Any

HEAD = "add_fused_lm_head.<locals>._fused_forward"
REPLACED_FORWARD = "original_forward"  # in the head's closure


def is_head(function: Any) -> bool:
    """Recognises TRL's head by its code object, since it copies the name and attributes of what it replaces."""
    return getattr(getattr(function, "__code__", None), "co_qualname", None) == HEAD


def below_head(model: Any) -> CellType | None:
    """Returns the cell in which the head keeps the model's earlier forward, or None if the model has no head.

    accelerate may have wrapped the head, and each further trainer adds one more. The cell is the innermost head's.
    """
    cell = None
    forward = vars(model).get("forward")
    while is_head(head := inspect.unwrap(getattr(forward, "__func__", forward), stop=is_head)):
        cell = head.__closure__[head.__code__.co_freevars.index(REPLACED_FORWARD)]
        forward = cell.cell_contents
    return cell


def record_batch(trainer: Any, mode: str, metrics: Mapping[str, float], trained_tokens: int) -> None:
    """Records a batch's metrics as `SFTTrainer.compute_loss` does. Its `log` gives their means over the batches."""
    for name, value in metrics.items():
        trainer._metrics[mode][name].append(value)
    trainer._total_train_tokens += trained_tokens
    trainer._metrics[mode]["num_tokens"] = [trainer._total_train_tokens]
