"""What a builder returns."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.tables.table import Table
from fastfeed.source.values.flat import Tokens

Builder = TypeVar("Builder", bound=Callable[..., Any])


class Description(ABC):
    """Says how data is to be served. The feed that is given it reads it, with that feed's tokenizer and ids."""

    @abstractmethod
    def read(self, options: ReadOptions, reading: Reading) -> Tokens | Table: ...


class Call(NamedTuple):
    """A builder, with all its arguments but the data."""

    builder: Callable[..., Any]
    arguments: dict[str, Any]

    def on(self, data: Any) -> Any:
        return self.builder(data, **self.arguments)

    def is_same(self, other: "Call") -> bool:
        return self.builder is other.builder and all(
            _is_same(value, other.arguments[name]) for name, value in self.arguments.items()
        )


def _is_same(one: Any, other: Any) -> bool:
    """Arrays and tokenizers count as the same only if they are one object."""
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    return one is other or (isinstance(one, str | int | float) and one == other)


class Composite(ABC):
    """A mixture, or one side of a split. A builder around it goes inside: `masked(mix(a, b))` masks a and b."""

    @abstractmethod
    def through(self, call: Call) -> "Composite": ...


def nesting(builder: Builder) -> Builder:
    """Lets a builder take a Composite as its first argument."""
    signature = inspect.signature(builder)

    @functools.wraps(builder)
    def nested(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        (_, data), *others = bound.arguments.items()
        return data.through(Call(nested, dict(others))) if isinstance(data, Composite) else builder(*args, **kwargs)

    return cast(Builder, nested)
