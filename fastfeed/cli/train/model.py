"""Loads any causal model for training, fused where its loss allows, and computes that loss."""

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel

from fastfeed import cross_entropy, fuse, unfuse
from fastfeed.backends.devices import precision_for
from fastfeed.cli import weights
from fastfeed.cli.distributed import Ranks
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.settings import Settings
from fastfeed.constants import IGNORE_INDEX
from fastfeed.models import inside_peft, is_fused
from fastfeed.models.packing import probe
from fastfeed.notices import notice

Batch = dict[str, Any]


def load_model(settings: Settings, device: torch.device, resumed: SavedModel | None = None) -> PreTrainedModel:
    """Returns the model that --model names, with any saved adapters merged in, and with no new ones yet."""
    name = settings.model
    saved = SavedModel(name)
    model = saved.load_base(settings.weights_dtype(precision_for(device)), device, settings.four_bit, resumed)
    if getattr(model, "is_quantized", False) and not settings.lora:
        raise weights.needs_adapters(name)
    if saved.has_adapters:
        model = weights.merged(saved.with_adapters(model)).requires_grad_()
    if resumed and settings.lora:
        resumed.check_base()
    if probe.sees_the_future(model, device):
        raise ValueError(f"{name} looks at later tokens, so it cannot learn to predict them; pass a causal --model")
    with contextlib.suppress(TypeError):
        fuse(model, graphs=settings.graphs)
    if is_fused(model) and not _loss_follows_the_feed(model):
        unfuse(model)
    if settings.graphs and not is_fused(model):
        notice(f"--graphs has no effect, since {name} cannot be fused")
    return model


@torch.no_grad()
def _loss_follows_the_feed(model: PreTrainedModel) -> bool:
    """Whether the model's own loss honours both `shift_labels` and `num_items_in_batch`."""
    ids = torch.arange(3, 11, device=model.device)[None]
    with warnings.catch_warnings(action="ignore"):
        usual, retargeted, halved = (
            model(input_ids=ids, labels=ids, shift_labels=targets, num_items_in_batch=items, skip_logits=True).loss
            for targets, items in ((ids, 1), (ids.flip(1), 1), (ids, 2))
        )
    return bool(usual != retargeted) and bool(usual != halved)


def enable_checkpointing(model: PreTrainedModel) -> None:
    inner: Any = inside_peft(model)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # transformers 5.17 lacks its new name
        inner.gradient_checkpointing_enable({"use_reentrant": False})


@torch.no_grad()
def keeps_documents_apart(model: PreTrainedModel) -> bool:
    """Tries a packed row, which a fused model refuses if its documents would see each other."""
    if not is_fused(inside_peft(model)):
        return False
    positions = torch.arange(8, device=model.device)[None] % 4
    try:
        model(input_ids=positions + 3, position_ids=positions, use_cache=False)
    except ValueError:
        return False
    return True


def count_targets(batch: Batch) -> torch.Tensor:
    return (batch["shift_labels"] != IGNORE_INDEX).sum()


def batch_loss(model: PreTrainedModel, forward: Any, batch: Batch, items: torch.Tensor | int) -> torch.Tensor:
    """Returns the loss summed over a batch's targets, over `items`. `forward` is the model, under any DDP or compile.

    A model adds its other losses, such as a router's, whole to every batch's. So the batch's mean is taken and then
    weighted by its share of `items`, and they count once a step. A validation leaves the router's loss out.
    """
    if not is_fused(inside_peft(model)):
        logits = forward(input_ids=batch["input_ids"]).logits
        return cross_entropy(logits, batch["shift_labels"], reduction="sum") / items
    if not model.training:
        has_router_loss = getattr(model.config.get_text_config(decoder=True), "output_router_logits", False)
        options = {"output_router_logits": False} if has_router_loss else {}
        return forward(**batch, **options, num_items_in_batch=items, skip_logits=True).loss
    targets = count_targets(batch)
    return forward(**batch, num_items_in_batch=targets.clamp(min=1), skip_logits=True).loss * (targets / items)


@torch.no_grad()
def mean_loss(model: PreTrainedModel, batches: Iterable[Batch], autocast: torch.autocast, ranks: Ranks) -> float | None:
    """Returns the mean loss over the targets of all ranks, without dropout, or None if there is no target."""
    model.eval()
    totals = torch.zeros(2, device=model.device)
    for batch in batches:
        with autocast:
            totals[0] += batch_loss(model, model, batch, 1)
        totals[1] += count_targets(batch)
    model.train()
    loss_sum, targets = ranks.sum(totals).tolist()
    return loss_sum / targets if targets else None
