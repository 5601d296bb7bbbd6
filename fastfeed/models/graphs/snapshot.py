"""Notices when a model changes in any way that a graph would miss. It is asked in every step, so it must be quick."""

import inspect
import itertools
import operator
import sys
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from fastfeed.models.traits import words_in
from fastfeed.upstream.torch import global_hooks
from fastfeed.upstream.transformers import implementation_of

SET_BY_SAVING = ("architectures", "dtype", "transformers_version")  # settings of a config that no forward reads
FACTS = (torch.Tensor.data_ptr, torch.Tensor.size, torch.Tensor.stride, operator.attrgetter("requires_grad"))


class Snapshot:
    """Records a module's settings, hooks, code and tensors' addresses. A replay reads the tensors' values afresh.

    It lists each dict, list and set in the tree of modules beside a shallow copy. One `==` then compares them all,
    and runs no Python while their items are the same objects.
    """

    def __init__(self, model: Any) -> None:
        self.tensors: list[torch.Tensor] = []
        self._seen = {id(model)}
        self._modules: list[torch.nn.Module] = []
        self._configs: list[PreTrainedConfig] = []
        self._empty: list[Any] = []
        self._filled: list[Any] = []
        self._copies: list[Any] = []  # of those that are filled
        self._of_tensors: list[dict[str, Any]] = []  # such as a module's parameters, which are compared by their ids
        self._of_root = self._copy_of(_attributes(model))
        self._with_memory = list(filter(owns_storage, self.tensors))
        places = [place for kind in {type(module) for module in model.modules()} for place in _code_of(kind)]
        self._owners, self._names = zip(*dict.fromkeys(places), strict=True)
        self.code = self._code(model)
        self._facts = self._facts_of(model)

    def matches(self, model: Any) -> bool:
        try:
            is_same = not any(self._empty) and self._copies == self._filled and self._of_root == _attributes(model)
            return is_same and self._facts == self._facts_of(model) and self.code == self._code(model)
        except (AttributeError, RuntimeError, ValueError):  # something is gone, or an array has replaced a number
            return False

    def _code(self, model: Any) -> list[Any]:
        attention = ALL_ATTENTION_FUNCTIONS.get(implementation_of(model.config))
        return [*map(getattr, self._owners, self._names), attention, *global_hooks()]

    def _facts_of(self, model: Any) -> list[Any]:
        of_tensors = [list(map(fact, self._with_memory)) for fact in FACTS]
        names = list(itertools.chain.from_iterable(self._of_tensors))
        ids = list(map(id, itertools.chain.from_iterable(map(dict.values, self._of_tensors))))
        kinds = [type(model), *map(type, self._modules)]
        return [kinds, list(map(_settings, self._configs)), of_tensors, list(map(len, self._of_tensors)), names, ids]

    def _copy_of(self, container: Any) -> Any:
        if isinstance(container, dict):
            return {key: self._noted(item) for key, item in container.items()}
        return set(container) if isinstance(container, set) else type(container)(map(self._noted, container))

    def _noted(self, value: Any) -> Any:
        """Records all that is inside `value`, and returns what stands for it in its container's copy."""
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return _Same(value)  # a tensor's own `==` compares its values
        if id(value) in self._seen:
            return value
        if isinstance(value, torch.nn.Module):
            self._seen.add(id(value))
            self._modules.append(value)
            self._noted(vars(value))
        elif isinstance(value, PreTrainedConfig):
            self._seen.add(id(value))
            self._configs.append(value)
            self._copy_of(_settings(value))
        elif type(value) is tuple:
            return self._copy_of(value)
        elif (
            isinstance(value, dict) and value and all(isinstance(each, torch.Tensor | None) for each in value.values())
        ):
            self._copy_of(value)
            self._of_tensors.append(value)
        elif isinstance(value, dict | set) or type(value) is list:
            if value:
                copy = self._copy_of(value)
                self._copies.append(copy)
            (self._filled if value else self._empty).append(value)
        return value


class _Same:
    """Equals only the object that it was made from."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is self.value


def _attributes(model: Any) -> dict[str, Any]:
    """Leaves out what refers back to the snapshot, so that a dropped model frees its graphs at once."""
    return {name: value for name, value in vars(model).items() if name != "_fusion"}


def _settings(config: object) -> dict[str, Any]:
    return {name: value for name, value in vars(config).items() if name not in SET_BY_SAVING}


def owns_storage(tensor: torch.Tensor) -> bool:
    """True if the tensor owns its storage, as a 4-bit Parameter does. A DTensor only wraps another tensor."""
    return (type(tensor) is torch.Tensor or issubclass(type(tensor), torch.nn.Parameter)) and not tensor.is_sparse


def _code_of(kind: type) -> list[tuple[Any, str]]:
    """Returns (owner, name) for each forward of a class, and for each method and function that such a forward calls."""
    places: list[tuple[Any, str]] = [(kind, "forward"), (kind, "__call__")]
    for base in kind.__mro__:
        if "forward" in vars(base):
            owners = base, sys.modules.get(base.__module__)
            named = [(owner, word) for owner in owners for word in words_in(base) | {"forward"}]
            places += [(owner, word) for owner, word in named if _is_code(getattr(owner, word, None))]
    return places


def _is_code(value: Any) -> bool:
    return inspect.isfunction(value) or isinstance(value, torch.nn.Module)  # some functions are kept as modules
