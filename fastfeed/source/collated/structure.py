"""Take a nested batch apart into its tensors, and put it together again."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

Path = tuple[Any, ...]  # the keys and positions that lead to a part of a batch

CONSTANTS = (type(None), bool, int, float, str, bytes, np.generic, torch.dtype)


@dataclass(frozen=True)
class Slot:
    """Where a tensor goes."""

    name: str

    def build(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        return tensors[self.name]


@dataclass(frozen=True)
class Constant:
    kind: type  # so that True differs from 1
    value: Any

    def build(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        return self.value


@dataclass(frozen=True)
class Container:
    kind: type
    members: dict[Any, "Structure"]  # by key, or by position

    def build(self, tensors: Mapping[str, torch.Tensor]) -> Any:
        members = {key: member.build(tensors) for key, member in self.members.items()}
        if self.kind is dict:
            return members
        if not issubclass(self.kind, list | tuple):
            return self.kind(members)  # type: ignore[call-arg]
        return self.kind(*members.values()) if hasattr(self.kind, "_fields") else self.kind(members.values())


Structure = Slot | Constant | Container


def name_of(path: Path) -> str:
    """A flat dict's tensors go by their keys, as a table's columns do."""
    if len(path) == 1 and isinstance(path[0], str):
        return path[0]
    return "batch" + "".join(f"[{key!r}]" for key in path)


def take_apart(batch: Any) -> tuple[Structure, dict[str, torch.Tensor]]:
    tensors: dict[str, torch.Tensor] = {}
    return _walk(batch, (), tensors), tensors


def _walk(part: Any, path: Path, tensors: dict[str, torch.Tensor]) -> Structure:
    if isinstance(part, CONSTANTS):
        return Constant(type(part), part)
    if isinstance(part, Mapping | list | tuple):
        members = part.items() if isinstance(part, Mapping) else enumerate(part)
        return Container(type(part), {key: _walk(member, (*path, key), tensors) for key, member in members})
    name = name_of(path)
    if not isinstance(part, torch.Tensor):
        raise ValueError(
            f"collate_fn gives `{name}` as a {type(part).__name__}, which a feed cannot keep on the device; "
            "return torch tensors, in dicts, tuples or lists"
        )
    if part.requires_grad or part.is_nested or part.layout is not torch.strided:
        raise ValueError(
            f"collate_fn gives `{name}` as a tensor that is sparse, is nested or needs a gradient, which a feed cannot "
            "store; return a plain tensor, and do that step in the loop"
        )
    tensors[name] = part
    return Slot(name)


def difference(one: Structure, other: Structure, path: Path = ()) -> str:
    """Where two unequal structures differ, in words."""
    if isinstance(one, Container) and isinstance(other, Container) and one.members.keys() == other.members.keys():
        for key, member in one.members.items():
            if member != other.members[key]:
                return difference(member, other.members[key], (*path, key))
    return f"`{name_of(path)}` is {_in_words(one)} in one batch and {_in_words(other)} in another"


def _in_words(part: Structure) -> str:
    if isinstance(part, Slot):
        return "a tensor"
    if isinstance(part, Constant):
        return reprlib.repr(part.value)
    return f"a {part.kind.__name__} of {list(part.members) if issubclass(part.kind, Mapping) else len(part.members)}"
