"""Record the state that a dataset or a collator can reach, to see what changes it, and to put it back.

A feed runs the user's code to learn whether its results can be stored. If they cannot, DataLoader must find that code
as the user left it: no generator has moved, and no vocabulary has grown.
"""

import argparse
import collections
import contextlib
import dataclasses
import dis
import functools
import io
import itertools
import json
import operator
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from fastfeed.source.arrays import Array, to_numpy

MEMBERS = 256  # of one container are looked into. The others are only compared by identity
OBJECTS = 5000  # are looked into in all, the nearest first
ARRAY_BYTES = 8 << 20  # of arrays are summed, which covers labels and leaves out images
FAR_AHEAD = 1 << 20  # times as far as a counter has come

GLOBAL_GENERATORS: dict[str, Any] = {"torch": torch.default_generator, "numpy": np.random, "python": random}
LIBRARIES = {"datasets", "fastfeed", "numpy", "torch", "transformers", *sys.stdlib_module_names}  # wherever they lie
SCALARS = (type(None), bool, int, float, str, bytes)
MISSING: Any = object()


def is_generator(thing: Any) -> bool:
    kinds = torch.Generator, random.Random, np.random.RandomState, np.random.Generator
    return isinstance(thing, kinds) and not isinstance(thing, random.SystemRandom)


def state_of(generator: Any) -> str:
    """Return a random generator's state as text. The modules `random` and `numpy.random` count as generators."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.Generator):
        return json.dumps(generator.bit_generator.state, default=np.ndarray.tolist)
    state = generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)
    return json.dumps(state, default=np.ndarray.tolist)


def set_state(generator: Any, text: str) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = json.loads(text)
    elif hasattr(generator, "setstate"):
        version, words, gaussian = json.loads(text)
        generator.setstate((version, tuple(words), gaussian))
    else:
        generator.set_state(json.loads(text))


def global_states() -> list[str]:
    return list(map(state_of, GLOBAL_GENERATORS.values()))


@contextlib.contextmanager
def preserved_generators() -> Iterator[None]:
    """Restore Python's, numpy's and torch's global random generators after the block."""
    before = global_states()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        for generator, state in zip(GLOBAL_GENERATORS.values(), before, strict=True):
            set_state(generator, state)


class Part(NamedTuple):
    """One variable, container, array or generator, and the value that it had."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], Any] | None  # None for what cannot be put back, as an array from its checksum
    saved: Any
    is_generator: bool = False

    def has_changed(self) -> bool:
        now = self.read()
        if type(now) is not _Members:
            return not _is_same(now, self.saved)
        return len(now) != len(self.saved) or not (
            all(map(operator.is_, now, self.saved)) or all(map(_is_same, now, self.saved))
        )

    def restore(self) -> None:
        if self.write and self.has_changed():
            self.write(self.saved)


class _Members(list[Any]):
    """What a container holds. For a dict, that is its keys and then its values."""


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and isinstance(one, SCALARS) and one == other)


class Snapshot:
    """Follows attributes, containers, closures, and the classes and globals of the user's own code."""

    def __init__(self, *roots: Any) -> None:
        self.parts: list[Part] = []
        self.iterator: str | None = None  # the name of one that it found. Nothing can put an iterator back
        self._array_bytes = ARRAY_BYTES
        self._long_lists: list[tuple[str, Iterable[Any]]] = []
        self._queue = collections.deque((type(root).__name__, root) for root in roots)
        self._roots = set(map(id, roots))
        seen: dict[int, Any] = {}
        while self._queue and len(seen) < OBJECTS:
            name, thing = self._queue.popleft()
            if not isinstance(thing, SCALARS) and id(thing) not in seen:
                seen[id(thing)] = thing
                self._visit(name, thing)
        self._queue.clear()

    def changed(self) -> list[Part]:
        return [part for part in self.parts if part.has_changed()]

    def restore(self) -> None:
        for part in self.parts:
            part.restore()

    def add_all_records(self) -> None:
        """Also record the fields of each dict in a long list, as its labels. Comparing those takes a pass over it."""
        for name, members in self._long_lists:
            self._add(name, functools.partial(_fields_of, members), None)

    def advance_counters(self) -> None:
        """Move each number that has changed much further the same way, as a long run would."""
        for part in self.changed():
            now = part.read()
            if part.write and type(now) is type(part.saved) and type(now) in (int, float):
                part.write(now + (now - part.saved) * FAR_AHEAD)

    def _visit(self, name: str, thing: Any) -> None:
        if is_generator(thing):
            read = functools.partial(state_of, thing)
            self.parts.append(Part(name, read, functools.partial(set_state, thing), read(), is_generator=True))
        elif isinstance(thing, Array):
            self._visit_array(name, thing)
        elif isinstance(thing, dict):
            self._visit_dict(name, thing)
        elif isinstance(thing, list | set | collections.deque | tuple):
            if not isinstance(thing, tuple):
                self._add(name, lambda: _Members(thing), functools.partial(_refill, thing))
            if len(thing) > MEMBERS and isinstance(next(iter(thing)), dict):
                self._long_lists.append((name, thing))
            self._follow(name, itertools.islice(thing, MEMBERS))
        elif isinstance(thing, types.FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod | property):
            self._follow(name, [getattr(thing, each, None) for each in ("__self__", "__func__", "fget")])
        elif isinstance(thing, functools.partial):
            self._follow(name, [thing.func, thing.args, thing.keywords])
        elif isinstance(thing, type):
            for kind in filter(_is_users, thing.__mro__):
                self._follow(name, [member for member in vars(kind).values() if callable(member)])
                self._add_attributes(kind, [key for key in vars(kind) if not key.startswith(("__", "_abc"))])
        elif isinstance(thing, Iterator) and not isinstance(thing, io.IOBase) and not hasattr(thing, "__dict__"):
            self.iterator = name
        elif id(thing) in self._roots or _may_be_run(thing):
            self._visit_object(name, thing)

    def _visit_array(self, name: str, array: Array) -> None:
        is_plain = isinstance(array, np.ndarray) or (array.is_cpu and array.layout is torch.strided)
        if is_plain and not getattr(array, "is_nested", False) and array.nbytes <= self._array_bytes:
            self._array_bytes -= array.nbytes
            self._add(name, lambda: zlib.crc32(to_numpy(array).tobytes()), None)

    def _visit_dict(self, name: str, members: dict[Any, Any]) -> None:
        self._add(name, lambda: _Members([*members, *members.values()]), functools.partial(_refill, members))
        self._add_items(members, list(itertools.islice(members, MEMBERS)))

    def _visit_function(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._add_attributes(cell, ["cell_contents"], name)
        if _is_users(function):
            self._follow(function.__name__, [function.__defaults__, function.__kwdefaults__, vars(function)])
            self._add_items(function.__globals__, set(_global_names(function.__code__)) & function.__globals__.keys())

    def _visit_object(self, name: str, thing: Any) -> None:
        attributes = getattr(thing, "__dict__", None)
        attributes = attributes if isinstance(attributes, dict) else {}  # an alias such as list[int] shows its class's
        self._follow(name, [type(thing)])
        if any(isinstance(value, io.IOBase) for value in attributes.values()):  # they may mirror the file's position
            self._follow(name, attributes.values())
        else:
            self._visit_dict(name, attributes)
            self._add_attributes(thing, [slot for slot in getattr(thing, "__slots__", ()) if slot[:2] != "__"])

    def _add_items(self, members: dict[Any, Any], keys: Iterable[Any]) -> None:
        for key in keys:
            self._add(str(key), functools.partial(members.get, key), functools.partial(members.__setitem__, key))
            self._follow(str(key), [members[key]])

    def _add_attributes(self, owner: Any, keys: list[str], name: str | None = None) -> None:
        for key in keys:
            if (value := _attribute(owner, key)) is not MISSING:
                read = functools.partial(_attribute, owner, key)
                self._add(name or key, read, functools.partial(setattr, owner, key))
                self._follow(name or key, [value])

    def _add(self, name: str, read: Callable[[], Any], write: Callable[[Any], Any] | None) -> None:
        self.parts.append(Part(name, read, write, read()))

    def _follow(self, name: str, things: Iterable[Any]) -> None:
        self._queue.extend((name, thing) for thing in things if not isinstance(thing, SCALARS))


def _attribute(owner: Any, key: str) -> Any:
    """Read a class's attribute without binding it. An empty slot or closure cell gives MISSING."""
    try:
        return vars(owner)[key] if isinstance(owner, type) else getattr(owner, key)
    except (KeyError, AttributeError, ValueError):
        return MISSING


def _fields_of(members: Iterable[Any]) -> _Members:
    return _Members(itertools.chain.from_iterable(each.values() for each in members if isinstance(each, dict)))


def _refill(container: Any, members: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(members, members[len(members) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(members)


def _may_be_run(thing: Any) -> bool:
    """Whether to look into an object: the user's, a transform, or settings, but no DataFrame, module or model."""
    is_model = isinstance(thing, torch.nn.Module) and next(thing.parameters(), None) is not None
    if is_model or isinstance(thing, types.ModuleType):
        return False
    is_settings = isinstance(thing, types.SimpleNamespace | argparse.Namespace) or dataclasses.is_dataclass(thing)
    return is_settings or callable(thing) or isinstance(thing, Dataset) or _is_users(type(thing))


def _is_users(code: Any) -> bool:
    """Whether a function or a class is no part of Python or of an installed package."""
    module = str(code.__module__)
    if module.partition(".")[0] in LIBRARIES:
        return False
    return "-packages" not in str(getattr(sys.modules.get(module), "__file__", ""))


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if "GLOBAL" in each.opname)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _global_names(inner)
