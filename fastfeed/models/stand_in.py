"""Objects that take the place of a tensor or a module inside one forward, so that the model itself never changes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]

BINARY = ("add", "sub", "mul", "truediv", "matmul", "pow", "and", "or")
OTHERS = ("getitem", "setitem", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge")


class StandIn:
    """Takes a tensor's place, and computes that tensor only if it must.

    Every use, as a method, an operator or an argument of a torch function, arrives at `use`. It is not a Tensor
    subclass: torch dispatches to any object with `__torch_function__`, and Dynamo can trace a plain one.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def value(self) -> torch.Tensor:
        """Returns the real tensor, for a use that the stand-in does not understand."""
        raise NotImplementedError

    def use(self, name: str, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*real(args), **real(kwargs))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(cls, function: Function, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, cls):
                return argument.use(function.__name__, function, args, kwargs)
        return function(*real(args), **real(kwargs))  # the stand-in is inside a list

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        if not callable(getattr(torch.Tensor, name)):
            return getattr(self.value(), name)

        def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            return getattr(tensor, name)(*args, **kwargs)

        return lambda *args, **kwargs: self.use(name, method, (self, *args), kwargs)


def real(item: Any, value_of: Function = lambda stand_in: stand_in.value()) -> Any:
    """Returns `item` with each stand-in in it replaced by its tensor."""
    if isinstance(item, StandIn):
        return value_of(item)
    if type(item) in (tuple, list):
        return type(item)([real(each, value_of) for each in item])
    if type(item) is dict:
        return {name: real(each, value_of) for name, each in item.items()}
    return item


def _operator(name: str, function: Function, reflected: bool = False) -> Function:
    def method(self: StandIn, *others: Any) -> Any:
        return self.use(name, function, (*others, self) if reflected else (self, *others), {})

    return method


for _name in (*BINARY, *(f"i{name}" for name in BINARY), *OTHERS):
    setattr(StandIn, f"__{_name}__", _operator(_name, getattr(operator, f"__{_name}__")))
for _name in BINARY:
    setattr(StandIn, f"__r{_name}__", _operator(_name, getattr(operator, f"__{_name}__"), reflected=True))


def view(module: torch.nn.Module, **attributes: Any) -> Any:
    """Returns a second object that shares `module`'s state, except for `attributes`.

    Other threads and hooks still find the real attributes on `module`. Anything stored on the view lands on `module`.
    """
    second: Any = object.__new__(_with_slots(type(module), *attributes))  # type: ignore[arg-type]
    object.__setattr__(second, "__dict__", module.__dict__)
    for name, value in attributes.items():
        object.__setattr__(second, name, value)
    return second


@functools.cache
def _with_slots(kind: type, *names: str) -> type:
    """A slot is found ahead of the shared `__dict__`. The class keeps its name, by which transformers looks it up."""
    members = {"__slots__": names, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), members)
