"""The targets of a call, and their count, `num_items_in_batch`.

A feed's batch keeps its `labels` and `shift_labels` in step, but a plain copy of it cannot. So they are compared again
here, by their values and on the device.
"""

from typing import Any

import torch

from fastfeed import hints
from fastfeed.backends import Backend
from fastfeed.backends.fast_paths import Function, Kernel
from fastfeed.constants import IGNORE_INDEX
from fastfeed.labels import reconciled
from fastfeed.models.fusion import input_name
from fastfeed.models.ops import running
from fastfeed.notices import notice

COUNT = "num_items_in_batch"


def following_labels(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of a causal model, with any edit of `labels` carried over to `shift_labels`."""
    labels = kwargs.get("labels")
    shift_labels = kwargs.get("shift_labels")
    if labels is None or shift_labels is None or labels.ndim != 2 or labels.numel() == 0:
        return kwargs
    if labels.shape != shift_labels.shape:
        name = input_name(kwargs)
        if name is None or labels.shape != kwargs[name].shape[:2]:
            return kwargs
        return {key: value for key, value in kwargs.items() if key != "shift_labels"}  # it was not cut or lengthened
    positions = kwargs.get("position_ids")
    positions = positions if positions is not None and positions.shape == labels.shape else None
    options = kwargs.get("ignore_index", IGNORE_INDEX), labels is kwargs.get("input_ids")
    merged = _traced if torch.compiler.is_compiling() else _merged
    return {**kwargs, "shift_labels": merged(labels, shift_labels, positions, *options)}


def _merged(
    labels: torch.Tensor, shift_labels: torch.Tensor, positions: torch.Tensor | None, ignore_index: int, are_ids: bool
) -> torch.Tensor:
    """`labels=input_ids` beside targets that no feed has served only asks for a loss, as in the unmodified model."""
    if are_ids and not hints.served(shift_labels):
        return shift_labels.clone(memory_format=torch.contiguous_format)
    device = shift_labels.device
    operands = labels.to(device, shift_labels.dtype), shift_labels, None if positions is None else positions.to(device)
    if type(labels) is type(shift_labels) is torch.Tensor and running.is_eager() and running.suits(device):
        return MERGE.run(Backend.AUTO, device, *operands, ignore_index)
    return reconciled(*operands, ignore_index)


_traced = torch.library.custom_op("fastfeed::targets", _merged, mutates_args=())
_traced.register_fake(lambda labels, shift_labels, *_: shift_labels.new_empty(shift_labels.shape))


def _trial(merge: Function, device: torch.device) -> list[torch.Tensor]:
    """Merges labels that are unedited, masked and a placeholder, over more than one tile."""
    tokens = (torch.arange(3 * 801).view(3, 801) % 97).to(device)
    ids = tokens[:, :-1]  # they restart, so they can stand for positions too
    shift_labels = tokens[:, 1:]
    edits = ids, ids.masked_fill(ids == 9, -1), shift_labels
    return [merge(labels, shift_labels, positions, -1) for labels in edits for positions in (None, ids)]


MERGE = Kernel("targets", "fastfeed.kernels.targets:merge", reconciled, _trial)


def divisor(items: Any) -> Any:
    """Returns the count with 1 in place of 0, so that a step with no target has a loss and gradients of 0.

    It is not clamped, since a mean over ranks may be 0.5.
    """
    if not isinstance(items, torch.Tensor):
        return items or 1
    if items.dtype in (torch.bfloat16, torch.float16):
        notice(
            f"{COUNT} reached the model as {items.dtype}, which rounds it, as mixed precision does to float inputs; "
            "pass an integer tensor, such as the sum over ranks, and multiply the loss by the world size"
        )
    return items.masked_fill(items == 0, 1)


def hush(model: Any) -> None:
    """Silences the warning that a model ignores the count. With one batch a step, its loss is right all the same."""
    model._fusion.warned.add(COUNT)


class HiddenCount:
    """Carries a float count past FSDP2's first hook, which casts float inputs: 1,001 would become 1,000 in bf16."""

    def __init__(self, items: torch.Tensor) -> None:
        self.items = items


def hide_count_from_fsdp(subclass: Any) -> None:
    """`fully_shard` gives a model a subclass, whose `__call__` is the only code that runs before FSDP2's hook."""
    if not any(base.__name__ == "FSDPModule" for base in subclass.__bases__):
        return
    call = subclass.__call__

    def call_with_hidden_count(self: Any, *args: Any, **kwargs: Any) -> Any:
        items = kwargs.get(COUNT)
        if isinstance(items, torch.Tensor) and items.is_floating_point():
            kwargs[COUNT] = HiddenCount(items)
        return call(self, *args, **kwargs)

    subclass.__call__ = call_with_hidden_count
