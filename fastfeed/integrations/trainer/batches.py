"""Edit a feed's batches into those that Trainer would give the model. No edit synchronizes with the GPU."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F

from fastfeed.backends import toolchain
from fastfeed.constants import IGNORE_INDEX
from fastfeed.models import is_fused
from fastfeed.models.attention import varlen
from fastfeed.models.packing import probe, verdict
from fastfeed.notices import notice
from fastfeed.upstream.transformers import implementation_of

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


def _takes_any_keyword(model: torch.nn.Module) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in forward_parameters(model).values())


def used_columns(model: torch.nn.Module, label_names: Collection[str]) -> set[str] | None:
    """Returns the columns that the model takes, or None if it is the user's own and takes `**kwargs`."""
    used = {*forward_parameters(model), *label_names, "labels", *PACKING_KEYS}
    if not _takes_any_keyword(model):
        return used
    return used | {"shift_labels"} if type(model).forward.__module__.startswith("transformers.") else None


def column_edits(model: torch.nn.Module, used: Collection[str] | None) -> list[Edit]:
    """Returns the edits that rename `label_ids` and drop unused columns, as Trainer does."""
    edits: list[Edit] = [] if "label_ids" in forward_parameters(model) else [_with_labels_renamed]
    return [*edits, functools.partial(only, used)] if used else edits


def only(names: Collection[str], batch: Mapping[str, Any]) -> Batch:
    return {name: value for name, value in batch.items() if name in names}


def _with_labels_renamed(batch: Batch) -> Batch:
    return {"labels" if name == "label_ids" else name: value for name, value in batch.items()}


def without_doubles(batch: Batch) -> Batch:
    """Casts float64 to float32. A collator makes float32 of Python's floats, where a feed keeps float64."""
    return {name: value.float() if value.dtype == torch.float64 else value for name, value in batch.items()}


# Packed documents


class KeepDocumentsApart:
    """Gives flash attention a packed batch's offsets, and refuses a model that would mix its documents.

    The first batch probes the model, which by then is sharded and on its device. A fused model does all this by itself.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._passed: tuple[int, str | None] | None = None  # the model and the attention that passed the probe

    def __call__(self, batch: Batch) -> Batch:
        if is_fused(inner := self._trainer._bare_model):
            return batch
        model = self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)
        config = getattr(inner, "config", None)
        subject = id(inner), implementation_of(config)
        if obstacle := verdict.too_long(config, batch["position_ids"].shape[1]):
            raise ValueError(obstacle)
        if subject != self._passed:
            self._probe(self._trainer.model if self._trainer.is_fsdp_enabled else model, inner)
            self._passed = subject
        return batch | varlen.flash_arguments(batch["position_ids"]) if varlen.is_flash(config) else batch

    def _probe(self, model: Any, inner: torch.nn.Module) -> None:
        if "position_ids" not in forward_parameters(inner) and not _takes_any_keyword(inner):
            raise ValueError(probe.refusal(inner, "takes no position_ids, by which packed documents are told apart"))
        try:
            with self._trainer.accelerator.autocast():
                fault = probe.fault_of_unmodified(model, self._trainer.args.device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the user's own model may need other arguments, or return no logits
            notice(
                f"fastfeed could not check that this {type(inner).__name__} keeps packed documents apart "
                f"({toolchain.describe(error)}); see that it attends by `position_ids`, or pass pack=False"
            )
            return
        if fault:
            raise ValueError(probe.refusal(inner, fault))
