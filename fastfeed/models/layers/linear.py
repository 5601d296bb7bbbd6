"""Read the linear layers that a rewritten forward calls, and hand them to the one function that computes them.

They stay in the model, as do peft's layers around them. Their weights and settings are read in each call, so that
replacing a weight, or switching, scaling or merging an adapter, takes effect.
"""

import functools
from enum import Enum
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fastfeed.models.layers.binding import bound, count
from fastfeed.models.layers.patterns import Part
from fastfeed.models.linear import function
from fastfeed.models.linear.adapters import Adapter
from fastfeed.models.linear.function import Layer
from fastfeed.models.ops.running import FLOATS, PLAIN, autocast_dtype
from fastfeed.models.traits import KEPT_FUNCTIONS, LIBRARIES, is_written_in
from fastfeed.upstream.torch import CHILDREN, PARAMETERS, has_saved_tensors_hooks, is_in_selective_checkpoint, parameter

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
DENSE: tuple[Kind | None, ...] = Kind.LINEAR, Kind.CONV1D
IN_FP8 = "_in_fp8"  # a layer's attribute, with the quantized weights of all that it is computed with


class Together(NamedTuple):
    """Linear layers that one function can compute, and the dtype that it would do so in."""

    layers: list[Layer]
    dtype: torch.dtype

    def run(self, x: torch.Tensor, splits: bool = False) -> Any:
        """Returns each layer's output, or without `splits` one tensor that has them side by side."""
        layers = self.layers
        if (in_fp8 := layers[0].in_fp8) and (in_fp8.count != len(layers) or self.dtype != torch.bfloat16):
            layers = [layer._replace(in_fp8=None) for layer in layers]
        elif in_fp8:
            count(Part.FP8)
        if len(layers) > 1:
            count(Part.MERGED)
        for layer in layers:
            if layer.adapter:
                count(Part.LORA)
        outputs = function.project(x, layers, self.dtype, splits)
        return outputs if splits else outputs[0]


def project(module: Any, x: Any, shared: torch.Tensor | None = None, allows_strides: bool = False) -> Any:
    """Returns `module(x)`. `shared` is that result, if `project_together` has computed it."""
    if shared is not None:
        return shared if allows_strides else shared.contiguous()
    if _gains_alone(module) and (layer := _read(module)) and (dtype := _matmul_dtype(layer, x)):
        return Together([layer], dtype).run(x)
    return module(x)


def project_together(x: Any, *modules: Any) -> Any:
    """Returns the output of each module, or only Nones if each has to go by itself."""
    together = read_together(x, modules)
    return together.run(x, splits=True) if together else [None] * len(modules)


def read_together(x: Any, modules: tuple[Any, ...]) -> Together | None:
    """Returns None if each module has to go by itself."""
    layers, forms, settings = [], set(), set()
    for module in modules:
        if not (layer := _read(module)) or layer.is_transposed:
            return None
        layers.append(layer)
        forms.add((layer.dtype, layer.weight.dtype, layer.weight.device, layer.in_fp8))
        if layer.adapter:
            settings.add((layer.adapter.scale, layer.adapter.dropout, _matmul_dtype(layer, x)))
    if len(forms) > 1 or len(settings) > 1:
        return None
    dtype = settings.pop()[-1] if settings else _matmul_dtype(layers[0], x)
    return Together(layers, dtype) if dtype else None


def project_without_bias(module: Any, x: Any) -> tuple[Any, torch.Tensor | None]:
    """Returns `module(x)` and a bias that it still lacks, if any. The kernel that adds it also sums its gradient."""
    if not (layer := _read(module)) or not (dtype := _matmul_dtype(layer, x)):
        return module(x), None
    if _gains_alone(module):
        return Together([layer._replace(bias=None)], dtype).run(x), layer.bias
    return x @ layer.weight if layer.is_transposed else F.linear(x, layer.weight), layer.bias


def _gains_alone(module: Any) -> bool:
    """False for a plain layer with no gradient to add to. torch runs the same matmuls in half the host's time.

    A checkpoint, which has hooks for saved tensors, must save the same ones again when the gradients have changed.
    """
    kind = _kind_by_name(module.__class__)
    if kind not in DENSE:
        return kind is not None
    state = module.__dict__
    weight = state[PARAMETERS].get("weight")
    is_summed = weight is not None and weight.is_leaf and (weight.grad is not None or weight.grad_dtype != weight.dtype)
    return is_summed or state.get(IN_FP8) is not None or has_saved_tensors_hooks()


def only_multiplies(module: Any) -> bool:
    """Whether the module's input goes into matmuls alone, which autocast would cast it for."""
    return type(parameter(module, "weight")) in PLAIN if bound(_kind_of, module) in DENSE else _read(module) is not None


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


def kind_by_name(module: Any) -> Kind | None:
    """A first test by the class alone, which spares every other module the check for hooks."""
    return _kind_by_name(module.__class__)


@functools.cache
def _kind_by_name(cls: Any) -> Kind | None:
    return KINDS.get(f"{cls.__module__}.{cls.__name__}")


def _read(module: Any) -> Layer | None:
    """Returns None if the module is no linear layer, or has a hook, a patch or a weight that only it can multiply."""
    kind = _kind_by_name(module.__class__) and bound(_kind_of, module)
    if kind is Kind.LORA:
        adapter = _read_adapter(module)
        base = adapter and _read(module.__dict__[CHILDREN]["base_layer"])
        return Layer(*base[:-1], adapter) if base and not base.adapter else None
    if kind not in DENSE and kind is not Kind.FOUR_BIT:
        return None
    weight, bias = parameter(module, "weight"), parameter(module, "bias")
    if bias is not None and type(bias) not in PLAIN:
        return None
    if kind is Kind.FOUR_BIT:
        packing = getattr(weight, "quant_state", None)
        if packing is None or getattr(packing, "packing_format_for_cpu", False):
            return None
        return Layer(weight, bias, module.out_features, module.compute_dtype, False, packing)
    if type(weight) not in PLAIN or weight.dtype not in FLOATS or weight.ndim != 2 or weight.is_sparse:
        return None
    is_transposed = kind is Kind.CONV1D
    return Layer(weight, bias, weight.shape[is_transposed], weight.dtype, is_transposed, None, vars(module).get(IN_FP8))


def _read_adapter(layer: Any) -> Adapter | None:
    """Returns None unless one plain adapter is active, with no hook or patch in it."""
    if layer.disable_adapters or layer.merged:
        return None
    parts = layer.__dict__[CHILDREN]
    downs = parts["lora_A"].__dict__[CHILDREN]
    names = [name for name in layer.active_adapters if name in downs]
    if len(names) != 1 or names[0] in getattr(layer, "lora_variant", names):  # such as DoRA
        return None
    [name] = names
    a, b = _adapter_weight(downs[name]), _adapter_weight(parts["lora_B"][name])
    scale, dropout = layer.scaling[name], dropout_rate(parts["lora_dropout"][name])
    if a is None or b is None or dropout is None or type(scale) not in (int, float):
        return None
    return Adapter(a, b, scale, dropout)


def _adapter_weight(module: Any) -> torch.Tensor | None:
    if bound(_kind_of, module) is not Kind.LINEAR or parameter(module, "bias") is not None:
        return None
    weight = parameter(module, "weight")
    return weight if type(weight) in PLAIN and weight.dtype in FLOATS else None


def _matmul_dtype(layer: Layer, x: Any) -> torch.dtype | None:
    """Returns the dtype that the layer would compute in, or None if its own code has to take this input."""
    if type(x) not in PLAIN or x.dtype not in FLOATS or x.ndim < 2 or not x.numel() or x.device != layer.weight.device:
        return None
    if is_in_selective_checkpoint():  # its policy is written for the layer's own ops
        return None
    adapter = layer.adapter
    if adapter and not x.device == adapter.a.device == adapter.b.device:
        return None
    if dtype := autocast_dtype(x):
        return dtype
    if adapter and x.dtype == torch.float16 != adapter.a.dtype:  # with no GradScaler, A's gradient would underflow
        return None
    return x.dtype if layer.dtype in (None, x.dtype) else None
