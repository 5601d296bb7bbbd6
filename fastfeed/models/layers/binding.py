"""Decide, once in each call of a layer, which of its submodules a kernel may stand in for.

What a module computes is recognised once for its code and settings, and cached. Each call then only checks that the
module has no hook or patch, and looks that result up. Weights are never bound: a step reads them as it runs.

Gradient checkpointing's second forward gets the decisions of the first. Hooks may come or go before backward, and
another path would save other tensors and draw other dropout masks.
"""

import collections
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fastfeed.models.fusion import this_thread
from fastfeed.models.layers.patterns import Part
from fastfeed.upstream.torch import calls_only_forward, is_in_backward
from fastfeed.upstream.transformers import HUB_FUNCTIONS, has_hub_function

Found = TypeVar("Found")
Decisions = dict[tuple[Callable[..., Any], int], Any]  # the results of `bound`, by its function and the module's id

KEPT_CALLS = 256  # of one layer: far more than are ever pending before one backward


class _History:
    """The decisions of a layer's latest calls, by the address of the input, which a checkpoint keeps alive."""

    def __init__(self) -> None:
        self.calls: collections.deque[tuple[int, Decisions]] = collections.deque(maxlen=KEPT_CALLS)
        self.since_backward = 0
        self.was_repeated = False

    def add(self, address: int, decisions: Decisions) -> None:
        self.since_backward = 1 if self.was_repeated else self.since_backward + 1
        self.was_repeated = False
        self.calls.append((address, decisions))

    def find(self, address: int) -> Decisions:
        self.was_repeated = True
        for known, decisions in reversed(self.calls):
            if known == address:
                return decisions

        # The input was offloaded or recomputed. It may be that of any call since the last backward, so all must agree.
        agreed: Decisions = {}
        for _, decisions in list(self.calls)[-self.since_backward :]:
            if any(agreed.setdefault(key, found) != found for key, found in decisions.items()):
                raise RuntimeError(
                    "a fused layer's hooks changed between two forwards, and gradient checkpointing does not show "
                    "which of them it is repeating; add the hooks before both, or call backward() after each. The "
                    "first call with output_hidden_states=True adds hooks, so make one such call before you train"
                )
        return agreed


class _Thread(threading.local):
    decisions: Decisions | None = None  # None outside a rewritten forward


_thread = _Thread()
_histories: weakref.WeakKeyDictionary[torch.nn.Module, _History] = weakref.WeakKeyDictionary()


def is_inside_a_layer() -> bool:
    return _thread.decisions is not None


def call(forward: Callable[..., Any], layer: torch.nn.Module, first_input: torch.Tensor, args: Any, kwargs: Any) -> Any:
    """Runs `forward(layer, *args, **kwargs)`. A layer inside another shares that one's decisions."""
    outer = _thread.decisions
    history = _histories.get(layer) or _histories.setdefault(layer, _History())
    if not is_in_backward():
        decisions = {} if outer is None else outer
        history.add(first_input.data_ptr(), decisions)
    else:
        decisions = history.find(first_input.data_ptr()) if outer is None else outer
    _thread.decisions = decisions
    try:
        return forward(layer, *args, **kwargs)
    finally:
        _thread.decisions = outer


def bound(recognise: Callable[[Any], Found], module: Any) -> Found | None:
    """Returns `recognise(module)`, or None if the module has a hook or a patch, and so has to be called.

    The result outlives the call, so it must hold no tensor or module.
    """
    if torch.compiler.is_dynamo_compiling():  # after a graph break, Dynamo may trace a step by itself
        return None
    decisions = {} if _thread.decisions is None else _thread.decisions
    key = recognise, id(module)
    if key not in decisions:
        is_bare = calls_only_forward(module) and not (HUB_FUNCTIONS in module.__dict__ and has_hub_function(module))
        decisions[key] = recognise(module) if is_bare else None
    return decisions[key]


def count(part: Part) -> None:
    """Notes for `print(model)` that a kernel ran. A checkpoint's second forward is outside the model's call."""
    if (model_call := this_thread.call) is not None:
        model_call.kernels.append(part)
