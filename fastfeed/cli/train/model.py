"""Loads any causal model for training, fused where its loss allows, and computes that loss."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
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

    A model that is to be sharded stays on the host.
    """
    saved = SavedModel(settings.model)
    dtype = settings.weights_dtype(precision_for(device))
    model = saved.load_base(dtype, CPU if settings.shard else device, settings.four_bit, like)
    if getattr(model, "is_quantized", False) and not settings.lora:
        raise weights.needs_adapters(settings.model)
    if saved.has_adapters:  # of another kind than LoRA
        model = weights.merged(saved.with_adapters(model)).requires_grad_()
    return model


def fuse_and_shard(model: Any, settings: Settings, device: torch.device, may_fuse: bool = True) -> bool:
    """Fuses a causal model, unless its loss would then not be the feed's, and shards it if the settings say so.

    Only running the model can tell, and a sharded one cannot be unfused. If it would have to be, this returns False,
    and the caller starts again with a new model and `may_fuse=False`.
    """
    if may_fuse:
        with contextlib.suppress(TypeError):
            fuse(model, graphs=settings.graphs)
    if settings.shard:
        sharding.shard(model, settings, device)
    with _probing(model, settings):
        if probe.sees_the_future(model, device):
            cure = "pass a causal --model"
            raise ValueError(f"{settings.model} looks at later tokens, so it cannot learn to predict them; {cure}")
        if is_fused(inside_peft(model)) and not _loss_follows_the_feed(model):
            if settings.shard:
                return False
            unfuse(model)
    if settings.graphs and not is_fused(inside_peft(model)):
        notice(f"--graphs has no effect, since {settings.model} cannot be fused")
    return True


def autocast_for(settings: Settings, device: torch.device, precision: torch.dtype) -> torch.autocast:
    """A sharded model gets no cache of casts, which would collect a copy of every weight that FSDP2 gathers."""
    return torch.autocast(device.type, precision, precision != torch.float32, cache_enabled=not settings.shard)


@contextlib.contextmanager
def _probing(model: PreTrainedModel, settings: Settings) -> Iterator[None]:
    """Runs without dropout or gradients. A sharded model needs autocast, since it may gather its blocks in 16 bits."""
    model.eval()
    precision = precision_for(model.device) if settings.shard else torch.float32
    with torch.no_grad(), autocast_for(settings, model.device, precision):
        yield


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


def keeps_documents_apart(model: PreTrainedModel, settings: Settings) -> bool:
    """Tries a packed row, which a fused model refuses if its documents would see each other."""
    if not is_fused(inside_peft(model)):
        return False
    positions = torch.arange(8, device=model.device)[None] % 4
    with _probing(model, settings):
        try:
            model(input_ids=positions + 3, position_ids=positions, use_cache=False)
        except ValueError:
            model(input_ids=positions + 3, use_cache=False)  # FSDP2 frees gathered weights only when a call returns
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
    # In fp32, the sums would drift once they pass 2^24 tokens. MPS has no float64.
    totals = torch.zeros(2, dtype=torch.float32 if model.device.type == "mps" else torch.float64, device=model.device)
    for batch in batches:
        with autocast:
            totals[0] += batch_loss(model, model, batch, 1)
        totals[1] += count_targets(batch)
    model.train()
    loss_sum, targets = ranks.sum(totals).tolist()
    return loss_sum / targets if targets else None
