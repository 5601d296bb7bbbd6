"""Prepare a model's linear weights for their matmuls, when the model changes and not in each call."""

from collections.abc import Iterator
from typing import Any

import torch

from fastfeed.models.layers import steps
from fastfeed.models.layers.linear import DENSE, IN_FP8, Kind, kind_by_name
from fastfeed.models.linear import fp8, merged
from fastfeed.models.ops import running
from fastfeed.upstream.torch import edits_of

COPIES = "_fp8_copies"  # the attribute of a model and its backbones with their `Fp8Copies`, under fp8=True

Group = list[Any]  # linear layers that are computed together, without peft's layers around them


def merge(model: torch.nn.Module) -> None:
    """Moves the weights that are multiplied together into one buffer. On a CPU, layers run their own code."""
    for group in _groups(model):
        is_linear = all(kind_by_name(layer) is Kind.LINEAR and _is_plain(layer.weight) for layer in group)
        if len(group) > 1 and is_linear and running.suits(group[0].weight.device):
            merged.merge([layer.weight for layer in group])


def separate(model: torch.nn.Module) -> None:
    for weight in filter(_is_plain, model.parameters()):
        merged.separate(weight)


def _is_plain(weight: Any) -> bool:
    return type(weight) is torch.nn.Parameter and weight.ndim == 2 and not weight.is_sparse and weight.is_contiguous()


def _groups(model: torch.nn.Module) -> Iterator[Group]:
    """Yields the linear layers that rewritten forwards call, each in one group."""
    for module in model.modules():
        if hasattr(module, "_unswapped") and (rewriting := steps.rewriting_of(module)):
            layers = {name: getattr(child, "base_layer", child) for name, child in module.named_children()}
            linear = {name: layer for name, layer in layers.items() if kind_by_name(layer) in DENSE}
            if rewriting.together and linear.keys() >= set(rewriting.together):
                yield [linear.pop(name) for name in dict.fromkeys(rewriting.together)]
            yield from ([layer] for layer in linear.values())


class Fp8Copies:
    """Keeps a copy in fp8 of each frozen weight of a LoRA model that is large enough to gain."""

    def __init__(self) -> None:
        self._layers: list[Any] = []
        self._adapted: list[Any] = []
        self._parents: list[torch.nn.Module] = []  # of the linear layers, where peft adds and removes its own
        self._state: Any = None  # of the weights when they were quantized

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model quantizes its own weights."""
        return Fp8Copies, ()

    def refresh(self, model: Any) -> None:
        """Runs before each training step, and quantizes again if a weight has changed."""
        if self._state != self._read_state():
            self._quantize(model)
        weight = self._layers[0].weight
        if (running.autocast_dtype(weight) or weight.dtype) != torch.bfloat16:
            raise ValueError("fp8=True computes in bf16; load the model in bf16, or train under bf16 autocast")

    def forget_if_changed(self, _: Any) -> None:
        if self._state != self._read_state():
            self.drop()

    def drop(self) -> None:
        for layer in self._layers:
            vars(layer).pop(IN_FP8, None)
        self._layers, self._adapted, self._parents, self._state = [], [], [], None

    def _read_state(self) -> Any:
        """peft merges an adapter through `.data`, which torch does not count as an edit. It may be gone by now."""
        weights = [layer.weight for layer in self._layers]
        edits = [(weight.data_ptr(), edits_of(weight), weight.requires_grad) for weight in weights]
        children = [list(parent.children()) for parent in self._parents]
        return edits, children, [tuple(layer.merged_adapters) for layer in self._adapted]

    def _quantize(self, model: Any) -> None:
        self.drop()
        check_gpu(model.device)
        groups = list(_groups(model))
        adapted = [module for module in model.modules() if kind_by_name(module) is Kind.LORA]
        if not adapted:
            raise ValueError("fp8=True is for the frozen weights of a LoRA model; call get_peft_model before training")
        is_sharded = any(type(layer.weight) is not torch.nn.Parameter for group in groups for layer in group)
        if not groups or is_sharded:
            raise ValueError(
                f"fp8=True finds no linear layer that it can take over in this {type(model).__name__}. They must be "
                "transformers' own, and neither quantized nor sharded; pass fp8=False"
            )
        for group in groups:
            weights = [each.weight.T if kind_by_name(each) is Kind.CONV1D else each.weight for each in group]
            is_frozen = not any(layer.weight.requires_grad for layer in group)
            if is_frozen and fp8.gains(sum(map(len, weights)), weights[0].shape[1]):
                quantized = fp8.Quantized(weights)
                for layer in group:
                    setattr(layer, IN_FP8, quantized)
        self._layers, self._adapted = [layer for group in groups for layer in group], adapted
        linear = {*self._layers, *adapted}
        self._parents = [module for module in model.modules() if module not in linear and linear & {*module.children()}]
        self._state = self._read_state()


def check_gpu(device: torch.device) -> None:
    if not (fp8.suits(device) and running.suits(device)):
        found = torch.cuda.get_device_name(device) if device.type == "cuda" else device
        raise ValueError(
            "fp8=True needs fastfeed's Triton kernels on an NVIDIA GPU of compute capability 8.9 or more (RTX 40, L4, "
            f"H100 or later), and the model is on {found}; pass fp8=False"
        )
