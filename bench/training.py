"""A model on the device under test, and one optimizer step on it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from bench import models
from bench.machine import DEVICE, PRECISION, autocast, sized
from fastfeed import AdamW

VOCAB = sized(49_152, 1001)  # ids that every model here has
TOY = {"vocab_size": VOCAB, "hidden_size": 72, "num_hidden_layers": 1}
TOY_PARTS = {
    models.MIXTURE: {"moe_intermediate_size": 8, "num_experts": 8},
    models.HYBRID: {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
    },
    models.GEMMA4: {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": VOCAB},
}
TOY_HEADS = {models.LLAMA_1B: {"num_attention_heads": 4, "num_key_value_heads": 2}}  # its own do not divide that


def model(name: str = models.GPT2) -> Any:
    with DEVICE:
        return models.build(name, **sized({}, TOY | TOY_HEADS.get(name, {})))


def updater(model: Any, is_ours: bool, scaler: Any = None) -> Callable[[], None]:
    """Clipping and AdamW: fastfeed's, or else torch's fused one. It also drops the gradients."""
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = AdamW(trained, 1e-5, max_grad_norm=1.0) if is_ours else torch.optim.AdamW(trained, 1e-5, fused=True)
    scaler = scaler or torch.amp.GradScaler(enabled=False)

    def update() -> None:
        if not is_ours:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return update


def warm_updater(model: Any, is_ours: bool) -> Callable[[], None]:
    """With its state made already, as in every step but the first."""
    update = updater(model, is_ours)
    give_gradients(model)
    update()
    return update


def give_gradients(model: Any) -> None:
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None


def stepper(model: Any, is_ours: bool) -> Callable[[Mapping[str, Any]], None]:
    scaler = torch.amp.GradScaler(DEVICE.type, enabled=torch.float16 == PRECISION)
    update = updater(model, is_ours, scaler)

    def step(batch: Mapping[str, Any]) -> None:
        with autocast():
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        update()

    return step
