"""Run the linear layers that a rewritten forward calls, with or without peft's LoRA.

Layers that read one input come to `project_together`, the one place where they can share a matmul. peft's layers stay
in the model, and their settings are read in each call, so that switching, scaling or merging an adapter takes effect.
"""

import functools
from enum import Enum
from typing import Any

import torch
import torch.nn.functional as F

from fastfeed.models.layers.binding import bound, count
from fastfeed.models.layers.patterns import Part
from fastfeed.models.ops import lora
from fastfeed.models.ops.lora import Adapted
from fastfeed.models.ops.running import FLOATS, PLAIN, autocast_dtype
from fastfeed.models.traits import KEPT_FUNCTIONS, LIBRARIES, is_written_in
from fastfeed.upstream.torch import CHILDREN

Kind = Enum("Kind", "LINEAR CONV1D FOUR_BIT LORA DROPOUT IDENTITY")

KINDS = {  # by name, since peft and bitsandbytes need not be installed
    "torch.nn.modules.linear.Linear": Kind.LINEAR,
    "torch.nn.modules.linear.Identity": Kind.IDENTITY,
    "torch.nn.modules.dropout.Dropout": Kind.DROPOUT,
    "transformers.pytorch_utils.Conv1D": Kind.CONV1D,  # a linear layer whose weight is [in, out]
    "bitsandbytes.nn.modules.Linear4bit": Kind.FOUR_BIT,
    "peft.tuners.lora.layer.Linear": Kind.LORA,
    "peft.tuners.lora.bnb.Linear4bit": Kind.LORA,
}
DENSE = Kind.LINEAR, Kind.CONV1D


def project(layer: Any, x: Any, shared: torch.Tensor | None = None) -> Any:
    """Returns `layer(x)`. `shared` is that result, if `project_together` has computed it."""
    if shared is None and _is_lora(layer.__class__):
        [shared] = project_together(x, layer)
    return layer(x) if shared is None else shared


def project_together(x: Any, *layers: Any) -> list[torch.Tensor | None]:
    """Returns the output of each LoRA layer among these, and None for each layer that has to be called."""
    outputs: list[torch.Tensor | None] = [None] * len(layers)
    groups: dict[tuple[torch.dtype, float, float], dict[int, Adapted]] = {}
    for at, layer in enumerate(layers):
        if (adapted := _read_lora(layer)) and (dtype := _matmul_dtype(layer, adapted, x)):
            groups.setdefault((dtype, adapted.scale, adapted.dropout), {})[at] = adapted
    for (dtype, _, _), members in groups.items():
        for at, output in zip(members, lora.project(x, list(members.values()), dtype), strict=True):
            outputs[at] = output
            count(Part.LORA)
    return outputs


def project_without_bias(layer: Any, x: Any) -> tuple[Any, torch.Tensor | None]:
    """Returns `layer(x)` and a bias that it still lacks, if any. The kernel that adds it also sums its gradient."""
    kind = bound(_kind_of, layer)
    if kind not in DENSE or (bias := layer.bias) is None or type(weight := layer.weight) not in PLAIN:
        return project(layer, x), None
    return x @ weight if kind is Kind.CONV1D else F.linear(x, weight), bias


def only_multiplies(layer: Any) -> bool:
    """Whether the layer's input goes into matmuls alone, which autocast would cast it for."""
    return type(layer.weight) in PLAIN if bound(_kind_of, layer) in DENSE else _read_lora(layer) is not None


def dropout_rate(layer: Any) -> float | None:
    """Returns the share of values that the layer drops now, or None if it is no plain dropout or drops them all."""
    kind = bound(_kind_of, layer)
    if kind is not Kind.DROPOUT:
        return 0.0 if kind is Kind.IDENTITY else None
    rate = layer.p if layer.training else 0.0
    return rate if rate < 1 else None


def _kind_of(module: Any) -> Kind | None:
    cls: Any = type(module)
    return _kind_of_class(cls, cls.forward)


@functools.lru_cache(KEPT_FUNCTIONS)
def _kind_of_class(cls: type, forward: Any) -> Kind | None:
    is_unpatched = is_written_in((*LIBRARIES, "peft.", "bitsandbytes."), forward)
    return KINDS.get(f"{cls.__module__}.{cls.__name__}") if is_unpatched else None


@functools.cache
def _is_lora(cls: Any) -> bool:
    """A first test by the class alone, which spares every other layer the check for hooks."""
    return KINDS.get(f"{cls.__module__}.{cls.__name__}") is Kind.LORA


def _read_lora(layer: Any) -> Adapted | None:
    """Returns None unless one plain adapter is active over a frozen base, with no hook or patch in the layer."""
    if not _is_lora(layer.__class__) or bound(_kind_of, layer) is None or layer.disable_adapters or layer.merged:
        return None
    parts = layer.__dict__[CHILDREN]
    downs = parts["lora_A"].__dict__[CHILDREN]
    names = [name for name in layer.active_adapters if name in downs]
    if len(names) != 1 or names[0] in getattr(layer, "lora_variant", names):  # such as DoRA
        return None
    [name] = names
    a, b = _adapter_weight(downs[name]), _adapter_weight(parts["lora_B"][name])
    scale, dropout = layer.scaling[name], dropout_rate(parts["lora_dropout"][name])
    weight, quant_state = _base_weight(parts["base_layer"])
    if a is None or b is None or dropout is None or type(scale) not in (int, float):
        return None
    if weight is None or weight.requires_grad:
        return None
    return Adapted(weight, parts["base_layer"].bias, a, b, scale, dropout, quant_state)


def _adapter_weight(layer: Any) -> torch.Tensor | None:
    if bound(_kind_of, layer) is not Kind.LINEAR or layer.bias is not None:
        return None
    weight = layer.weight
    return weight if type(weight) in PLAIN and weight.dtype in FLOATS else None


def _base_weight(layer: Any) -> tuple[torch.Tensor | None, Any]:
    """Returns the weight as [out, in], or its packed 4-bit values with the state that dequantises them."""
    kind = bound(_kind_of, layer)
    if kind is Kind.FOUR_BIT:
        state = getattr(layer.weight, "quant_state", None)
        is_usual = state is not None and not getattr(state, "packing_format_for_cpu", False)
        return (layer.weight, state) if is_usual else (None, None)
    if kind not in DENSE or type(weight := layer.weight) not in PLAIN or weight.dtype not in FLOATS:
        return None, None
    return weight.T if kind is Kind.CONV1D else weight, None


def _matmul_dtype(layer: Any, adapted: Adapted, x: Any) -> torch.dtype | None:
    """Returns the dtype that the base layer would compute in, or None if peft's own code has to take this input."""
    if type(x) not in PLAIN or x.dtype not in FLOATS or x.ndim < 2 or not x.numel():
        return None
    if not x.device == adapted.weight.device == adapted.a.device == adapted.b.device:
        return None
    if dtype := autocast_dtype(x):
        return dtype
    if x.dtype == torch.float16 != adapted.a.dtype:  # there is no GradScaler, and A's gradient would underflow
        return None
    own = adapted.weight.dtype if adapted.quant_state is None else layer.base_layer.compute_dtype or x.dtype
    return own if own == x.dtype else None
