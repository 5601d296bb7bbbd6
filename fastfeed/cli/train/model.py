"""Loads any causal model for training, fused where its loss allows, and computes that loss."""

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel

from fastfeed import cross_entropy, fuse, unfuse
from fastfeed.backends.devices import CPU, precision_for
from fastfeed.cli import lora, sharding, weights
from fastfeed.cli.distributed import Ranks
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.settings import Settings
from fastfeed.constants import IGNORE_INDEX
from fastfeed.models import inside_peft, is_fused
from fastfeed.models.packing import probe
from fastfeed.notices import notice

Batch = dict[str, Any]


def load_model(settings: Settings, device: torch.device, like: SavedModel | None = None) -> PreTrainedModel:
    """Returns the model that is trained, or the base of the adapters that are. `like` is as for `load_base`.

    A model that is to be sharded stays on the host, unfused.
    """
    saved = SavedModel(settings.model)
    dtype = settings.weights_dtype(precision_for(device))
    model = saved.load_base(dtype, CPU if settings.shard else device, settings.four_bit, like)
    if getattr(model, "is_quantized", False) and not settings.lora:
        raise weights.needs_adapters(settings.model)
    if saved.has_adapters:  # of another kind than LoRA
        model = weights.merged(saved.with_adapters(model)).requires_grad_()
    if not settings.shard:
        fuse_if_exact(model, settings.model, device, settings.graphs)
    return model


def fuse_if_exact(model: Any, name: str, device: torch.device, graphs: bool | None) -> None:
    """Fuses a causal model, unless its loss would then not be the feed's. Refuses any other model."""
    inner: Any = inside_peft(model)
    _check_causal(inner, name, device)
    with contextlib.suppress(TypeError):
        fuse(model, graphs=graphs)
    if is_fused(inner) and not _loss_follows_the_feed(model):
        unfuse(model)
    if graphs and not is_fused(inner):
        notice(f"--graphs has no effect, since {name} cannot be fused")


def shard_if_exact(model: Any, settings: Settings, device: torch.device, fused: bool) -> bool:
    """Shards a model, and only then probes it as `fuse_if_exact` does. Returns False if it must not be fused."""
    if fused:
        with contextlib.suppress(TypeError):
            fuse(model, graphs=settings.graphs)
    sharding.shard(model, settings, device)
    _check_causal(model, settings.model, device)
    return not is_fused(inside_peft(model)) or _loss_follows_the_feed(model)


def _check_causal(model: Any, name: str, device: torch.device) -> None:
    if probe.sees_the_future(model, device):
        raise ValueError(f"{name} looks at later tokens, so it cannot learn to predict them; pass a causal --model")


def with_trained_adapters(base: PreTrainedModel, first: SavedModel, config: Any, token_ids: list[int]) -> Any:
    """Opens adapters to train them on. They gain the output rows of any of `token_ids` that they lack."""
    model = lora.in_fp32(first.with_adapters(base, config))
    rows = lora.trained_rows(config)
    if new := [each for each in token_ids if each not in rows]:
        before = weights.Adapters(model).state_dict()
        model = lora.add(model.unload(), config, token_ids=rows + new)
        state = weights.Adapters(model).state_dict()
        for name in state.keys() & before.keys():
            state[name][: len(before[name])] = before[name]
        weights.Adapters(model).load_state_dict(state)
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


@torch.no_grad()
def enable_fp8(model: PreTrainedModel, settings: Settings) -> None:
    """Quantizes now, so that a model that cannot take it is refused before the run begins. Validations stay in bf16."""
    if not is_fused(inside_peft(model)):
        raise ValueError(f"--fp8 needs a fused model, and {settings.model} cannot be fused; pass --no-fp8")
    fuse(model, graphs=settings.graphs, fp8=True)
    try:
        with torch.autocast(model.device.type, torch.bfloat16):
            model.train()(input_ids=torch.arange(3, 11, device=model.device)[None], use_cache=False)
    except ValueError as error:
        raise ValueError(str(error).replace("fp8=True", "--fp8").replace("fp8=False", "--no-fp8")) from error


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
        model(input_ids=positions + 3, use_cache=False)  # FSDP2 takes back gathered weights only when a call returns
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
