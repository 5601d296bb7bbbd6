"""Edit a feed's batches into those that Trainer would give the model. No edit synchronizes with the GPU."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from fastfeed.constants import IGNORE_INDEX

PACKING_KEYS = ("position_ids", "use_cache")  # never dropped: without them, documents would silently see each other

Batch = dict[str, Any]
Edit = Callable[[Batch], Batch]


def edited(edits: Iterable[Edit], batch: Any) -> Any:
    """Applies the edits to a dict. A tuple is left as it is, since only a Trainer subclass can use one."""
    if isinstance(batch, dict):
        for edit in edits:
            batch = edit(batch)
    return batch


def real_tokens(batch: Batch, pad_id: int) -> torch.Tensor:
    """Returns a language-model batch's attention mask. Its padding is the unlearnt run of `pad_id` at a row's end."""
    is_token = (batch["input_ids"] != pad_id) | (batch["labels"] != IGNORE_INDEX)
    return is_token.flip(1).cumsum(1).flip(1) > 0


# Targets


def with_targets_within_rows(batch: Batch) -> Batch:
    """Makes `shift_labels` from `labels`, as a loss that shifts by itself would. So no target lies in the next row."""
    return batch | {"shift_labels": F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)}


def without_targets(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name != "shift_labels"}


# Columns


def forward_parameters(model: torch.nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(type(model).forward).parameters  # accelerate wraps the instance's forward


def takes_any_keyword(model: torch.nn.Module) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in forward_parameters(model).values())


def column_edits(model: torch.nn.Module, label_names: Collection[str], removes_unused: bool) -> list[Edit]:
    """Returns the edits that rename `label_ids` and drop unused columns, as Trainer does."""
    edits: list[Edit] = [] if "label_ids" in forward_parameters(model) else [_with_labels_renamed]
    used = {*forward_parameters(model), *label_names, "labels", *PACKING_KEYS}
    if takes_any_keyword(model):
        if not type(model).forward.__module__.startswith("transformers."):
            return edits  # the user's own model may read any column from its `**kwargs`
        used.add("shift_labels")
    return [*edits, functools.partial(_only, used)] if removes_unused else edits


def _only(names: Collection[str], batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name in names}


def _with_labels_renamed(batch: Batch) -> Batch:
    return {"labels" if name == "label_ids" else name: value for name, value in batch.items()}


def without_doubles(batch: Batch) -> Batch:
    """Casts float64 to float32. A collator makes float32 of Python's floats, where a feed keeps float64."""
    return {name: value.float() if value.dtype == torch.float64 else value for name, value in batch.items()}
