"""Turns a run into one plain model of its base's class, on the CPU, with any adapters added into the weights."""

import gc
import math
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedModel

from fastfeed import pretrained
from fastfeed.backends.devices import CPU
from fastfeed.cli import weights
from fastfeed.cli.run import formats
from fastfeed.cli.run.opening import SavedModel
from fastfeed.cli.terminal import say

HARMLESS_ROUNDING = 0.05  # of the norm of what the adapters add
MOST_IN_FP32 = 2 * 10**9  # weights, which then take 8 GB
IN_16_BITS = {str(dtype): dtype for dtype in (torch.bfloat16, torch.float16)}


def plain_model(run: SavedModel, base_name: str, dtype: torch.dtype | None) -> PreTrainedModel:
    """Without a `dtype`, the weights keep their own, unless that would round the adapters away."""
    if run.has_adapters and not (run.path / formats.BASE).exists():
        say(f"the run has no checksum of {run.base}, so that is taken to be unchanged")
    model = _merged(run, dtype) if run.has_adapters else run.load("auto", CPU)
    dtype = dtype or model.dtype
    model = _with_other_modalities(model, base_name)
    return model if model.dtype == dtype else model.to(dtype)


def loading_options(run: SavedModel, dtype: torch.dtype | None) -> tuple[torch.dtype | str, torch.device, bool]:
    """Returns the arguments of `SavedModel.load` that give the weights which were trained, for an export in `dtype`."""
    four_bit = bool(run.settings and run.settings.four_bit)
    if run.settings and four_bit and run.settings.first_precision in IN_16_BITS:
        return IN_16_BITS[run.settings.first_precision], CPU, True  # the base was rounded before it was quantized
    stored = (run.config().dtype or torch.float32) if four_bit else "auto"
    return torch.float32 if dtype == torch.float32 else stored, CPU, four_bit


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _merged(run: SavedModel, dtype: torch.dtype | None) -> PreTrainedModel:
    """Each sum is taken in fp32 and then rounded, a layer at a time, so the base is in memory only once.

    Adapters that were trained over 4 bits have learnt to make up for that rounding, so the base gets it again.
    """
    base = _dequantized(run.load_base(*loading_options(run, dtype)), run.base)
    if dtype and torch.finfo(dtype).eps < torch.finfo(base.dtype).eps:
        base.to(dtype)
    adapted = run.with_adapters(base)
    may_widen = dtype is None and base.dtype != torch.float32 and base.num_parameters() <= MOST_IN_FP32
    if not may_widen or (error := _rounding_error(adapted)) <= HARMLESS_ROUNDING:
        return weights.merged(adapted)
    damage = f"rounding to {name_of(base.dtype)} changes what the adapters add by {error:.0%}"
    say(f"{damage}, so the model is saved in float32")
    del base, adapted
    gc.collect()
    return _merged(run, torch.float32)


def _dequantized(model: PreTrainedModel, name: str) -> PreTrainedModel:
    if not getattr(model, "is_quantized", False):
        return model
    try:
        model = model.dequantize()
    except NotImplementedError as error:
        raise ValueError(
            f"adapters cannot be merged into the quantized weights of {name}; train on its 16-bit form, with --4bit"
        ) from error
    # transformers 5.17 cannot save a model that it has dequantized, so the weights go into a new one.
    plain = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict(), dtype=model.dtype)
    plain.generation_config = model.generation_config
    return plain


def _with_other_modalities(model: PreTrainedModel, base_name: str) -> PreTrainedModel:
    """Puts a model back into its multimodal base, if only the language model of that was loaded for training."""
    config = pretrained.load(AutoConfig, base_name)
    if type(config) is type(model.config):
        return model
    whole_class = getattr(transformers, config.architectures[0])
    # The base's files are mapped, so its own language model is never read.
    whole = _dequantized(pretrained.model(whole_class, base_name, dtype="auto", device_map={"": CPU}), base_name)
    whole.get_decoder().load_state_dict(model.get_decoder().state_dict(), assign=True)
    whole.get_output_embeddings().load_state_dict(model.get_output_embeddings().state_dict(), assign=True)
    whole.generation_config = model.generation_config
    return whole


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
