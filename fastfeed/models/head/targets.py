"""The targets of a call, and their count, `num_items_in_batch`.

Given both `labels` and `shift_labels`, transformers reads only the second. A feed's two agree wherever they overlap, so
a difference is someone's edit. It is found from the values, on the device.
"""

from typing import Any

import torch
import torch.nn.functional as F

from fastfeed import hints
from fastfeed.backends import Backend
from fastfeed.backends.fast_paths import Function, Kernel
from fastfeed.models.ops import running
from fastfeed.notices import notice

COUNT = "num_items_in_batch"
EDITED = (
    "`labels` was edited or replaced and `shift_labels` was not. The targets now follow `labels`, less the one that "
    "lies in the next row. But the edit cannot unmask a target, or mask the whole batch. To give `labels` the last "
    "word, remove `shift_labels` from the batch, and count num_items_in_batch without it"
)


def of(labels: torch.Tensor, shift_labels: torch.Tensor, ids: torch.Tensor | None, ignore_index: int) -> torch.Tensor:
    """Returns what a causal model learns: `shift_labels`, with any edit of `labels` applied to them."""
    if labels.shape != shift_labels.shape or labels.ndim != 2 or labels.numel() == 0:
        return shift_labels
    ids = ids if ids is not None and ids.shape == labels.shape else None
    return (_traced if torch.compiler.is_compiling() else _merged)(labels, shift_labels, ids, ignore_index)


def _merged(
    labels: torch.Tensor, shift_labels: torch.Tensor, ids: torch.Tensor | None, ignore_index: int
) -> torch.Tensor:
    device = shift_labels.device
    is_stale = is_known_to_be_edited(labels, shift_labels)
    operands = labels.to(device, shift_labels.dtype), shift_labels, None if ids is None else ids.to(device)
    if type(labels) is type(shift_labels) is torch.Tensor and running.is_eager() and running.suits(device):
        return MERGE.run(Backend.AUTO, device, *operands, ignore_index, is_stale)
    return _with_torch(*operands, ignore_index, is_stale).contiguous()


_traced = torch.library.custom_op("fastfeed::targets", _merged, mutates_args=())
_traced.register_fake(lambda labels, shift_labels, *_: shift_labels.new_empty(shift_labels.shape))


def _with_torch(
    labels: torch.Tensor, shift_labels: torch.Tensor, ids: torch.Tensor | None, ignore_index: int, is_stale: bool
) -> torch.Tensor:
    """The kernel's reference. Two labels *conflict* if they differ, and `shift_labels` is not the next id either.

    Then the caller has targets of its own, or has changed the ids and left `shift_labels` stale. The values cannot tell
    which. `is_stale` is the one result that a hint decides, since stale targets would teach nonsense.
    """
    targets = shift_labels[:, :-1]
    is_counted = targets != ignore_index
    edited = torch.where(is_counted, labels[:, 1:], targets)
    differs = edited != targets

    conflicts = (differs & (edited != ignore_index)).any()
    if ids is not None:
        conflicts = conflicts & (is_counted & (targets != ids[:, 1:])).any()
    is_placeholder = (labels == shift_labels).all() | (labels == labels[:1, :1]).all()
    holds_edit = differs.any() & (~conflicts | is_stale) & ~is_placeholder
    edited = torch.where(conflicts, labels[:, 1:], edited)
    return torch.where(holds_edit, F.pad(edited, (0, 1), value=ignore_index), shift_labels)


def _trial(merge: Function, device: torch.device) -> list[torch.Tensor]:
    """Merges labels that are unedited, masked, replaced and placeholders, over more than one tile."""
    tokens = (torch.arange(3 * 801).view(3, 801) % 97).to(device)
    ids = tokens[:, :-1]
    shift_labels = tokens[:, 1:].masked_fill(ids == 5, -1)
    edits = ids, ids.masked_fill(ids < 9, -1), ids + 1, shift_labels, torch.full_like(ids, -1)
    calls = (ids, False), (None, False), (None, True)
    return [merge(labels, shift_labels, given, -1, is_stale) for labels in edits for given, is_stale in calls]


MERGE = Kernel("targets", "fastfeed.kernels.targets:merge", _with_torch, _trial)


def is_known_to_be_edited(labels: torch.Tensor, shift_labels: torch.Tensor) -> bool:
    """True if a hint shows that `shift_labels` is as a feed served it, and `labels` is not."""
    served = hints.served(shift_labels)
    if not served or served.is_edited or "labels" not in served.hint.keys or labels.shape != shift_labels.shape:
        return False
    given = hints.served(labels)
    if given and given.hint is served.hint and given.key == "labels" and given.rows == served.rows:
        return given.is_edited
    return not (labels.is_cpu and shift_labels.is_cpu and torch.equal(labels[:, 1:], shift_labels[:, :-1]))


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
