"""Read and edit a batch for Trainer, with no wait for the device."""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from fastfeed.constants import IGNORE_INDEX

Batch = dict[str, Any]
Edit = Callable[[Batch], Batch]


def edited(edits: Iterable[Edit], batch: Any) -> Any:
    """Tuples are left as they are: only a Trainer subclass can use them."""
    if isinstance(batch, dict):
        for edit in edits:
            batch = edit(batch)
    return batch


def real_tokens(batch: Batch, pad_id: int) -> torch.Tensor:
    """The attention mask that a language-model batch goes without: padding is the unlearnt `pad_id` at a row's end."""
    token = (batch["input_ids"] != pad_id) | (batch["labels"] != IGNORE_INDEX)
    return token.flip(1).cumsum(1).flip(1) > 0


def name_labels(batch: Batch) -> Batch:
    """As transformers' collators do."""
    return {"labels" if name == "label_ids" else name: value for name, value in batch.items()}


def targets_within_rows(batch: Batch) -> Batch:
    """A loss that shifts `labels` by itself cannot see a target in the next row, so that one must not be counted."""
    return batch | {"shift_labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)}


def without_unused(model: torch.nn.Module, label_names: Collection[str]) -> list[Edit]:
    """Drops what `remove_unused_columns` does, except for keys that may take effect through `**kwargs`."""
    forward = type(model).forward  # accelerate wraps the instance's
    parameters = inspect.signature(forward).parameters
    used = {*parameters, *label_names, "labels"}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        if not forward.__module__.startswith("transformers."):
            return []
        used.add("shift_labels")
    used |= {"position_ids", "use_cache"}  # without them packed documents would see each other, and nothing would tell
    return [lambda batch: {name: value for name, value in batch.items() if name in used}]
