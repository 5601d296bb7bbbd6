"""fastfeed's function in transformers' interface for experts, which takes the place of its grouped matmuls.

A layer looks that function up by the name in its config. The real config keeps its name, since other models may share
it. Only the one call of a layer that was recognised is shown ours.
"""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, ExpertsInterface

from fastfeed.backends.operands import Activation
from fastfeed.models.layers import recognition
from fastfeed.models.layers.binding import bound, count
from fastfeed.models.layers.patterns import Part
from fastfeed.models.ops import experts
from fastfeed.models.traits import KEPT_FUNCTIONS, TRANSFORMERS, is_written_in, unmodified_forward
from fastfeed.upstream.transformers import EXPERTS_IMPLEMENTATION, has_default_gate

NAME = "fastfeed"
REPLACED = ("auto", "grouped_mm")  # the defaults. Any other implementation was the user's choice
PLAIN_FLAGS = {"has_gate", "is_concatenated"}  # any other flag, such as `has_bias`, asks for more than we compute


class Renamed:
    """A proxy for a layer of experts, whose config names fastfeed."""

    config = SimpleNamespace(**{EXPERTS_IMPLEMENTATION: NAME})

    def __init__(self, layer: torch.nn.Module, activation: Activation) -> None:
        self.layer = layer
        self.activation = activation

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)


@functools.lru_cache(KEPT_FUNCTIONS)
def uses_interface(forward: Any) -> bool:
    """True for the forward from `use_experts_implementation`. Experts in fp8 have their own interface."""
    if not is_written_in((ExpertsInterface.__module__,), forward):
        return False
    return any(each is ALL_EXPERTS_FUNCTIONS for each in inspect.getclosurevars(forward).nonlocals.values())


def _function_of(layer: Any) -> Any:
    """Returns transformers' own function for this layer, if that is one which ours replaces."""
    name = getattr(layer.config, EXPERTS_IMPLEMENTATION)
    function = ALL_EXPERTS_FUNCTIONS[name] if name in REPLACED else None
    return function if is_written_in(TRANSFORMERS, function) else None


def activation_of(layer: Any) -> Activation | None:
    """Returns the activation of experts that compute `down(activation(gate(x)) * up(x))`. None for any other layer."""
    if not (uses_interface(unmodified_forward(layer)) and _function_of(layer) and has_default_gate(layer)):
        return None
    flags = {name for name, value in vars(layer).items() if name.startswith(("has_", "is_")) and value}
    is_plain = flags == PLAIN_FLAGS and isinstance(layer.act_fn, torch.nn.Module)
    return bound(recognition.activation_kind, layer.act_fn) if is_plain else None


def forward(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the `original` forward, which finds our function if the layer is recognised."""
    activation = bound(activation_of, layer)
    return original(Renamed(layer, activation) if activation else layer, *args, **kwargs)


def grouped(self: Renamed, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> torch.Tensor:
    matrices = self.gate_up_proj, self.down_proj  # with LoRA, each read adds the adapter
    if top_k_index.shape != top_k_weights.shape or not experts.fits(hidden_states, top_k_weights, *matrices):
        return _function_of(self.layer)(self.layer, hidden_states, top_k_index, top_k_weights)
    count(Part.EXPERTS)
    return experts.experts(self.activation, hidden_states, top_k_index, top_k_weights, *matrices)


ExpertsInterface.register(NAME, grouped)
