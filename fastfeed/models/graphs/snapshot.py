"""All that a graph freezes of a model, in a form that is quick to compare with the model in each step.

The form is a *pattern*: nested dicts and lists that `==` finds equal to a module's `__dict__` until it changes.
"""

import inspect
import sys
import weakref
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastfeed.models.modules import words_in
from fastfeed.upstream.torch import global_hooks
from fastfeed.upstream.transformers import implementation_of

VALUES = (bool, int, float, str, torch.dtype, torch.device, type(None))
SET_BY_SAVING = ("architectures", "dtype", "transformers_version")  # in a config. No forward depends on them


class Snapshot:
    """Of a module's settings, hooks, code and tensors' addresses. A replay reads the tensors' values afresh."""

    def __init__(self, model: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self._seen: set[int] = set()
        self._pattern = self._pattern_of(model)
        places = [place for kind in {type(module) for module in model.modules()} for place in _code_of(kind)]
        self._owners, self._names = zip(*dict.fromkeys(places), strict=True)
        self.code = self._code(model)

    def matches(self, model: Any) -> bool:
        try:
            return self._pattern == model and self.code == self._code(model)
        except (AttributeError, RuntimeError, ValueError):  # something is gone, or an array has replaced a number
            return False

    def _code(self, model: Any) -> list[Any]:
        attention = ALL_ATTENTION_FUNCTIONS.get(implementation_of(model.config))
        return [*map(getattr, self._owners, self._names), attention, *global_hooks()]

    def _pattern_of(self, value: Any) -> Any:
        if isinstance(value, VALUES):
            return value
        if isinstance(value, dict):
            return {key: self._pattern_of(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._pattern_of, value))
        if isinstance(value, set):
            return set(value)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return _SameTensor(value) if has_own_memory(value) else _Same(value)
        if not isinstance(value, torch.nn.Module | PreTrainedConfig):
            return _Same(value)
        if id(value) in self._seen:
            return _Same(value)
        self._seen.add(id(value))
        if isinstance(value, PreTrainedConfig):
            return _SameConfig(type(value), self._pattern_of(_settings(value)))
        return _SameState(type(value), self._pattern_of(vars(value)))


def has_own_memory(tensor: torch.Tensor) -> bool:
    """A 4-bit weight has, as a subclass of Parameter. A DTensor only wraps another tensor."""
    return (type(tensor) is torch.Tensor or issubclass(type(tensor), torch.nn.Parameter)) and not tensor.is_sparse


def _code_of(kind: type) -> list[tuple[Any, str]]:
    """(class or module, name) for each forward, and for each method and function that one of transformers' calls."""
    places: list[tuple[Any, str]] = [(kind, "forward"), (kind, "__call__")]
    for base in kind.__mro__:
        if "forward" in vars(base):
            owners = base, sys.modules.get(base.__module__)
            named = [(owner, word) for owner in owners for word in words_in(base) | {"forward"}]
            places += [(owner, word) for owner, word in named if _is_code(getattr(owner, word, None))]
    return places


def _is_code(value: Any) -> bool:
    return inspect.isfunction(value) or isinstance(value, torch.nn.Module)  # as transformers keeps some functions


class _Same:
    """It keeps no model alive."""

    def __init__(self, value: Any) -> None:
        try:
            self.value: Any = weakref.ref(value)
        except TypeError:
            self.value = lambda: value

    def __eq__(self, other: object) -> bool:
        return other is self.value()


class _SameState:
    def __init__(self, kind: type, pattern: dict[str, Any]) -> None:
        self.kind = kind
        self.pattern = pattern

    def __eq__(self, other: object) -> bool:
        return type(other) is self.kind and self.pattern == other.__dict__


class _SameConfig(_SameState):
    def __eq__(self, other: object) -> bool:
        return type(other) is self.kind and self.pattern == _settings(other)


def _settings(config: object) -> dict[str, Any]:
    return {name: value for name, value in vars(config).items() if name not in SET_BY_SAVING}


class _SameTensor:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.facts = tensor.data_ptr(), tensor.requires_grad, tensor.shape, tensor.stride()

    def __eq__(self, other: object) -> bool:
        tensor = self.tensor
        return other is tensor and self.facts == (
            tensor.data_ptr(),
            tensor.requires_grad,
            tensor.shape,
            tensor.stride(),
        )
