"""Read and edit a batch for Trainer, with no wait for the device."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

from fastfeed.constants import IGNORE_INDEX
from fastfeed.models.head import targets

PACKING_KEYS = ("position_ids", "use_cache")  # never dropped: documents would see each other, and nothing would tell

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


def targets_within_rows(batch: Batch) -> Batch:
    """A loss that shifts `labels` by itself cannot see a target in the next row, so that one must not be counted."""
    return batch | {"shift_labels": torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)}


def following_labels(warn: Callable[[str], None], batch: Batch) -> Batch:
    """A subclass's edit of `labels` takes effect, as it does by itself in a fused model."""
    labels = batch.get("labels")
    shift_labels = batch.get("shift_labels")
    if labels is None or shift_labels is None:
        return batch
    if targets.is_known_to_be_edited(labels, shift_labels):
        warn(targets.EDITED)
    return batch | {"shift_labels": targets.of(labels, shift_labels, batch.get("input_ids"), IGNORE_INDEX)}


def for_model(model: torch.nn.Module, label_names: Collection[str], remove_unused: bool) -> list[Edit]:
    """Name and drop columns as Trainer does, but keep those that may take effect through `**kwargs`."""
    edits: list[Edit] = [] if "label_ids" in _parameters(model) else [_name_labels]
    if remove_unused and (used := used_columns(model, label_names)):
        edits.append(functools.partial(only, used))
    return edits


def used_columns(model: torch.nn.Module, label_names: Collection[str]) -> set[str] | None:
    """None if any column may be used."""
    parameters = _parameters(model)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any and not type(model).forward.__module__.startswith("transformers."):
        return None
    used = {*parameters, *label_names, "labels", *PACKING_KEYS}
    return used | {"shift_labels"} if takes_any else used


def check_left_out(model: torch.nn.Module, left_out: Collection[str]) -> None:
    """Without its images, a vision-language model trains on the text alone, and nothing fails."""
    if lost := [name for name in _parameters(model) if name in left_out]:
        raise ValueError(
            f"the feed took its data for a causal language model's, so its batches lack the columns {lost}, which "
            f"{type(model).__name__} takes; build it on as_columns(data), or give the feed your collate_fn"
        )


def _parameters(model: torch.nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(type(model).forward).parameters  # accelerate wraps the instance's


def _name_labels(batch: Batch) -> Batch:
    return {"labels" if name == "label_ids" else name: value for name, value in batch.items()}


def only(names: Collection[str], batch: Mapping[str, Any]) -> Batch:
    return {name: value for name, value in batch.items() if name in names}


def without_targets(batch: Batch) -> Batch:
    return {name: value for name, value in batch.items() if name != "shift_labels"}


def in_single_precision(model: torch.nn.Module) -> list[Edit]:
    """Collators turn a dataset's Python floats into float32, where a feed keeps them as float64."""
    if any(parameter.dtype == torch.float64 for parameter in model.parameters()):
        return []
    return [_without_doubles]


def _without_doubles(batch: Batch) -> Batch:
    return {name: value.float() if value.dtype == torch.float64 else value for name, value in batch.items()}
