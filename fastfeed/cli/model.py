"""The command's model: any causal one, fused where its loss can be, and packed where its documents stay apart."""

import contextlib
import warnings
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from fastfeed import cross_entropy, fuse, pretrained, unfuse
from fastfeed.models import is_fused
from fastfeed.models.packing import probe

Batch = dict[str, Any]


def load_model(name: str, device: torch.device) -> Any:
    model = pretrained.load(AutoModelForCausalLM, name, dtype=torch.float32).to(device)
    if probe.sees_the_future(model, device):
        raise ValueError(f"{name} looks at later tokens, so it cannot learn to predict them; pass a causal --model")
    with contextlib.suppress(TypeError):
        fuse(model)
    return model if is_fused(model) and _follows_the_feed(model) else unfuse(model)


@torch.no_grad()
def _follows_the_feed(model: Any) -> bool:
    """Whether its own loss takes both `shift_labels` and `num_items_in_batch`."""
    ids = torch.arange(3, 11, device=model.device)[None]
    with warnings.catch_warnings(action="ignore"):
        usual, retargeted, halved = (
            model(input_ids=ids, labels=ids, shift_labels=targets, num_items_in_batch=items, skip_logits=True).loss
            for targets, items in ((ids, 1), (ids.flip(1), 1), (ids, 2))
        )
    return bool(usual != retargeted) and bool(usual != halved)


def keeps_documents_apart(model: Any) -> bool:
    if not is_fused(model):
        return False
    positions = torch.arange(8, device=model.device)[None] % 4
    try:
        with torch.no_grad():
            model(input_ids=positions + 3, position_ids=positions, use_cache=False)
    except ValueError:
        return False
    return True


def vocab_size_of(model: Any) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


def batch_loss(model: Any, forward: Any, batch: Batch, items: torch.Tensor | int) -> torch.Tensor:
    """The sum over a batch's targets, divided by `items`. `forward` is the model, perhaps under DDP or compiled."""
    if is_fused(model):
        return forward(**batch, num_items_in_batch=items, skip_logits=True).loss
    logits = forward(input_ids=batch["input_ids"]).logits
    return cross_entropy(logits, batch["shift_labels"], reduction="sum") / items
