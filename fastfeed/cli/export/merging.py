"""Turns a run into one plain model on the CPU, with any adapters added into the weights of their base."""

import math
from typing import Any

import torch
from transformers import PreTrainedModel

from fastfeed.backends.devices import CPU
from fastfeed.cli.run import formats
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.terminal import say
from fastfeed.notices import notice

HARMLESS_ROUNDING = 0.05  # of the norm of what the adapters add
MOST_IN_FP32 = 2 * 10**9  # weights, which then take 8 GB


def plain_model(run: SavedModel) -> PreTrainedModel:
    """Each sum is taken in fp32 and rounded once, a layer at a time, so the base is in memory only once."""
    if not run.has_adapters:
        return run.load("auto", CPU)
    adapted = run.with_adapters(_dequantized_base(run, "auto"))
    if not (run.path / formats.BASE).exists():
        say(f"the run has no checksum of {run.base}, so that is taken to be unchanged")
    error = _rounding_error(adapted)
    if error > HARMLESS_ROUNDING and adapted.dtype != torch.float32:
        damage = f"rounding to {name_of(adapted.dtype)} changes what the adapters add by {error:.0%}"
        if adapted.num_parameters() > MOST_IN_FP32:
            notice(f"{damage}, so replies can differ; train for longer or with a higher --lr, to outgrow the rounding")
        else:
            say(f"{damage}, so the model is saved in float32")
            del adapted
            adapted = run.with_adapters(_dequantized_base(run, torch.float32))
    if run.settings and run.settings.four_bit:
        say("the adapters were trained over 4 bits and are merged into the full base, so replies can differ a little")
    return adapted.merge_and_unload()


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _dequantized_base(run: SavedModel, dtype: torch.dtype | str) -> PreTrainedModel:
    model = run.load_base(dtype, CPU)
    if not getattr(model, "is_quantized", False):
        return model
    try:
        model = model.dequantize()
    except NotImplementedError as error:
        raise ValueError(
            f"adapters cannot be merged into the quantized weights of {run.base}; train on its 16-bit form, with --4bit"
        ) from error
    # transformers 5.17 cannot save a model that it has dequantized, so the weights go into a new one.
    plain = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict(), dtype=model.dtype)
    plain.generation_config = model.generation_config
    return plain


@torch.no_grad()
def _rounding_error(adapted: Any) -> float:
    """Returns the norm of what merging would round away, over the norm of what the adapters add."""
    import peft

    lost = added = 0.0
    for layer in adapted.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            weight, delta = layer.get_base_layer().weight, layer.get_delta_weight(adapted.active_adapter)
            exact = weight.float() + delta
            lost += float((exact.to(weight.dtype) - exact).square().sum())
            added += float(delta.square().sum())
    return math.sqrt(lost / added) if added else 0.0
