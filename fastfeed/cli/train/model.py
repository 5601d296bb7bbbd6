"""The command's model: any causal one, fused where its loss can be, and packed where its documents stay apart."""

import contextlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from fastfeed import cross_entropy, fuse, pretrained, unfuse
from fastfeed.backends.devices import precision_for
from fastfeed.cli.train import lora, quantized
from fastfeed.cli.train.settings import Settings
from fastfeed.constants import IGNORE_INDEX
from fastfeed.models import inside_peft, is_fused
from fastfeed.models.context import context_in
from fastfeed.models.packing import probe
from fastfeed.notices import notice

Batch = dict[str, Any]


def open_model(name: str, dtype: torch.dtype, device: torch.device, four_bit: bool = False) -> PreTrainedModel:
    """A model, or a run's adapters together with their base."""
    options = quantized.load_options(config_by_name(name), four_bit, dtype, device)
    if not options:
        is_adapted = lora.holds_adapters(name)
        whole = lora.merged(name, dtype) if is_adapted else pretrained.model(AutoModelForCausalLM, name, dtype=dtype)
        return whole.to(device)
    base = pretrained.model(AutoModelForCausalLM, lora.base_of(name), dtype=dtype, **options)
    quantized.keep_layout(base)
    return lora.beside(base, name) if lora.holds_adapters(name) else base


def save_model(model: PreTrainedModel | lora.Adapters, folder: Path, shard_size: int | str) -> None:
    """`save_pretrained` refuses generation configs that load well, such as one with a temperature and no sampling."""
    if isinstance(model, lora.Adapters):
        model.save_pretrained(folder)
        return
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder, max_shard_size=shard_size)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / lora.GENERATION_CONFIG)


def config_by_name(name: str) -> PreTrainedConfig:
    """It reads no weights."""
    return pretrained.load(AutoConfig, lora.base_of(name))


def context_by_name(name: str) -> int | None:
    return context_in(config_by_name(name))


def load_model(
    settings: Settings, device: torch.device, rows_to_train: Callable[[PreTrainedModel], list[int]] = lambda _: []
) -> PreTrainedModel:
    """With `--lora` it is inside peft's wrapper, which passes attributes through.

    `rows_to_train` then names the tokens whose rows in the output layer are not frozen.
    """
    name = settings.model
    model = open_model(name, settings.weights_dtype(precision_for(device)), device, settings.four_bit)
    if getattr(model, "is_quantized", False) and not settings.lora:
        raise quantized.needs_adapters(name)
    if probe.sees_the_future(model, device):
        raise ValueError(f"{name} looks at later tokens, so it cannot learn to predict them; pass a causal --model")
    with contextlib.suppress(TypeError):
        fuse(model, graphs=settings.graphs)
    if is_fused(model) and not _follows_the_feed(model):
        unfuse(model)
    if settings.graphs and not is_fused(model):
        notice(f"--graphs has no effect, since {name} cannot be fused")
    return lora.add_adapters(model, settings.lora, settings.seed, rows_to_train(model)) if settings.lora else model


@torch.no_grad()
def _follows_the_feed(model: PreTrainedModel) -> bool:
    """Whether its own loss takes both `shift_labels` and `num_items_in_batch`."""
    ids = torch.arange(3, 11, device=model.device)[None]
    with warnings.catch_warnings(action="ignore"):
        usual, retargeted, halved = (
            model(input_ids=ids, labels=ids, shift_labels=targets, num_items_in_batch=items, skip_logits=True).loss
            for targets, items in ((ids, 1), (ids.flip(1), 1), (ids, 2))
        )
    return bool(usual != retargeted) and bool(usual != halved)


def save_memory(model: PreTrainedModel) -> None:
    """Gradient checkpointing: the same result from a fraction of the memory, in a third more time."""
    inner: Any = inside_peft(model)
    if inner.supports_gradient_checkpointing:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # transformers 5.17 lacks its new name
            inner.gradient_checkpointing_enable({"use_reentrant": False})


def keeps_documents_apart(model: PreTrainedModel) -> bool:
    if not is_fused(inside_peft(model)):
        return False
    positions = torch.arange(8, device=model.device)[None] % 4
    try:
        with torch.no_grad():
            model(input_ids=positions + 3, position_ids=positions, use_cache=False)
    except ValueError:
        return False
    return True


def vocab_size_of(model: PreTrainedModel) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


def count_targets(batch: Batch) -> torch.Tensor:
    return (batch["shift_labels"] != IGNORE_INDEX).sum()


def count_served(batch: Batch) -> torch.Tensor:
    """Each row's tokens up to its last target. That counts prompts, and leaves out padding."""
    return (batch["shift_labels"] != IGNORE_INDEX).flip(1).cumsum(1).count_nonzero()


def batch_loss(model: PreTrainedModel, forward: Any, batch: Batch, items: torch.Tensor | int) -> torch.Tensor:
    """The sum over a batch's targets, divided by `items`. `forward` is the model, perhaps under DDP or compiled.

    A model adds its other losses, such as a router's, whole to every batch's. So the batch's mean is taken and then
    weighted by its share of `items`, and they count once a step. A validation leaves the router's out.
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
