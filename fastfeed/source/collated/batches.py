"""Call a collator as DataLoader does, take its nested batch apart into tensors, and describe how to rebuild one."""

import copy
import reprlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from fastfeed.source.arrays import to_numpy
from fastfeed.source.collated.trial import Unstorable, is_flat_list
from fastfeed.upstream.torch import pytree

Tensors = dict[str, torch.Tensor]
Builder = Callable[[Tensors], Any]

CONSTANTS = (type(None), bool, int, float, str, bytes, np.generic, torch.dtype)
ROUNDING = 4  # units in the last place: vectorized code may round a value otherwise at another position


@dataclass(frozen=True)
class Structure:
    """All of a batch but its tensors' values."""

    leaves: dict[str, tuple[type, Any] | None]  # by name: a constant with its type, or None for a tensor
    build: Builder = field(compare=False)  # makes a batch of this structure from tensors by name

    def difference(self, other: "Structure") -> str:
        """Say where two unequal structures differ."""
        name = next(
            name for name in self.leaves | other.leaves if self.leaves.get(name, ()) != other.leaves.get(name, ())
        )
        return f"`{name}` is {self._describe(name)} in one batch and {other._describe(name)} in another"

    def _describe(self, name: str) -> str:
        if name not in self.leaves:
            return "missing"
        return reprlib.repr(leaf[1]) if (leaf := self.leaves[name]) else "a tensor"


def take_apart(batch: Any) -> tuple[Structure, Tensors]:
    tensors: Tensors = {}
    leaves: dict[str, tuple[type, Any] | None] = {}

    def of_container(container: Any, above: tuple[Any, ...]) -> Builder:
        members, spec = pytree.tree_flatten_with_path(container)
        builders = [of_leaf(member, above + path) for path, member in members]
        if type(container) is dict and (names := list(container)) == list(tensors) == list(leaves):
            return lambda given: {name: given[name] for name in names}  # the usual batch, built with the least work
        return lambda given: spec.unflatten([build(given) for build in builders])

    def of_leaf(leaf: Any, path: tuple[Any, ...]) -> Builder:
        if isinstance(leaf, Mapping | list | tuple):  # a class that pytree does not know, such as BatchEncoding
            kind, build = type(leaf), of_container(dict(leaf) if isinstance(leaf, Mapping) else list(leaf), path)
            return lambda given: kind(build(given))  # type: ignore[call-arg]
        name = _name_of(path)
        if isinstance(leaf, CONSTANTS):
            leaves[name] = type(leaf), leaf  # with its type, so that True differs from 1
            return lambda _: leaf
        tensors[name], leaves[name] = _checked(name, leaf), None
        return lambda given: given[name]

    return Structure(leaves, of_container(batch, ())), tensors


def _name_of(path: tuple[Any, ...]) -> str:
    """Name a flat dict's tensors by their keys, as a table's columns are, and any others by their path."""
    keys = [getattr(step, "key", getattr(step, "idx", getattr(step, "name", None))) for step in path]
    is_flat = len(path) == 1 and isinstance(getattr(path[0], "key", None), str)
    return str(keys[0]) if is_flat else "batch" + "".join(f"[{key!r}]" for key in keys)


def _checked(name: str, part: Any) -> torch.Tensor:
    if not isinstance(part, torch.Tensor):
        raise Unstorable(f"`{name}` is a {type(part).__name__}, and no tensor")
    if part.requires_grad or part.is_nested or part.layout is not torch.strided:
        raise Unstorable(f"`{name}` is sparse, is nested or needs a gradient")
    return part


class Batch(NamedTuple):
    structure: Structure
    arrays: dict[str, np.ndarray]
    dtypes: dict[str, torch.dtype]  # kept beside the arrays, since numpy lacks some


def same_values(one: np.ndarray, other: np.ndarray) -> bool:
    if one.shape != other.shape:
        return False
    if one.tobytes() == other.tobytes():
        return True
    return one.dtype.kind in "fc" and np.allclose(one, other, ROUNDING * np.finfo(one.dtype).eps, 0, equal_nan=True)


@dataclass(frozen=True)
class Collation:
    """A dataset and its collator. Calling it with the numbers of samples gives their batch."""

    dataset: Any
    collate_fn: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, samples: Sequence[int]) -> Batch:
        fetch_all = getattr(self.dataset, "__getitems__", None)
        items = fetch_all(list(samples)) if fetch_all else [self.dataset[sample] for sample in samples]
        structure, tensors = take_apart(self.collate_fn(_copied(items)))
        arrays = {name: to_numpy(tensor).copy() for name, tensor in tensors.items()}  # it may reuse its buffers
        return Batch(structure, arrays, {name: tensor.dtype for name, tensor in tensors.items()})

    def alone(self, sample: int) -> dict[str, np.ndarray]:
        return self([sample]).arrays


def _copied(items: Any) -> Any:
    """Copy samples, since collators edit them. `deepcopy` would copy the whole storage behind each view of a tensor."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.clone()
        if isinstance(leaf, MutableMapping):  # a class that pytree does not know, such as BatchEncoding
            leaf = copy.copy(leaf)
            leaf.update(_copied(dict(leaf)))
        return leaf.copy() if isinstance(leaf, np.ndarray | list) else leaf

    return pytree.tree_map(of_leaf, items, is_leaf=is_flat_list)


@dataclass(frozen=True, eq=False)
class Leaf:
    """One tensor of a batch. A *row* is one sample's share of it, and dimensions are counted within a row.

    In each dimension that varies, a batch is as long as its longest row. The column holds the rows in one of two ways:
    - ragged, if one dimension varies and one value pads it. That dimension comes first, reversed if it pads on the left
    - else dense, each row as the collator pads it to the `largest` shape, to be cut back for each batch
    """

    dtype: torch.dtype
    batch_dim: int  # the tensor's dimension that counts samples: 1 where time comes first
    largest: tuple[int, ...]
    varying: tuple[int, ...]
    lengths: np.ndarray  # [samples, varying]
    pads_left: tuple[bool, ...]  # one for each of `varying`
    is_ragged: bool

    @property
    def is_empty(self) -> bool:
        """Whether it has a shape and no values, and so no column."""
        return 0 in self.largest

    @property
    def is_served_as_stored(self) -> bool:
        is_plainly_ragged = self.is_ragged and self.varying == (0,) and not self.pads_left[0]
        return self.batch_dim == 0 and not self.is_empty and (is_plainly_ragged or not self.varying)

    def row_shapes(self, samples: np.ndarray) -> list[list[int]]:
        """Return the padded shape of a row, for each batch in `samples`: [batches, rows]."""
        shapes = np.tile(np.array(self.largest, np.int64), (len(samples), 1))
        if self.varying:
            shapes[:, list(self.varying)] = self.lengths[samples].max(1)
        return shapes.tolist()


@dataclass(frozen=True)
class CollatedFormat:
    """How a collator's batch is put together from the columns that were stored for it."""

    structure: Structure
    leaves: dict[str, Leaf]


def region(shape: tuple[int, ...] | list[int], within: tuple[int, ...], left: list[int]) -> tuple[Any, ...]:
    """Return where a row of `shape` lies once it is padded to `within`, on the left in the dimensions `left`."""
    return tuple(slice(within[dim] - size, None) if dim in left else slice(size) for dim, size in enumerate(shape))
