"""What builders such as `by_length` and `split` return: descriptions of data, which a feed reads with its options."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from fastfeed.source.options import ROW_OPTIONS, Reading, ReadOptions, Trait
from fastfeed.source.table import Table
from fastfeed.source.text.tokenizing import identity
from fastfeed.source.tokens import Tokens

Found = TypeVar("Found")
Builder = TypeVar("Builder", bound=Callable[..., Any])
Call = functools.partial[Any]  # a builder, with all its arguments but the data


class Description(ABC):
    """Says how data is to be served. The feed that is given it reads it, with that feed's tokenizer and ids."""

    @abstractmethod
    def read(self, options: ReadOptions, reading: Reading) -> Tokens | Table: ...


class Composite(ABC):
    """A mixture, or one side of a split. A builder around it goes inside: `masked(mix(a, b))` masks a and b."""

    @abstractmethod
    def through(self, call: Call) -> "Composite": ...


def nesting(builder: Builder) -> Builder:
    """Let a builder take a Composite as its first argument."""
    signature = inspect.signature(builder)

    @functools.wraps(builder)
    def nested(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        (_, data), *others = bound.arguments.items()
        if isinstance(data, Composite):
            return data.through(functools.partial(nested, **dict(others)))
        return builder(*args, **kwargs)

    return cast(Builder, nested)


@dataclass(frozen=True)
class _Result(Generic[Found]):
    found: Found
    options: tuple[Any, ...]  # those that decided it
    used_options: set[str]
    traits: set[Trait]
    left_out: set[str]


class SharedRead(Generic[Found]):
    """Reads data once however many feeds share it, and again only for a feed whose arguments could change it."""

    def __init__(self, read: Callable[[ReadOptions, Reading], Found]) -> None:
        self._read = read
        self._results: list[_Result[Found]] = []

    def __call__(self, options: ReadOptions, reading: Reading) -> Found:
        matching = (each for each in self._results if each.options == _relevant(options, each.used_options))
        if (result := next(matching, None)) is None:
            own = Reading()
            found = self._read(options, own)
            result = _Result(found, _relevant(options, own.used_options), own.used_options, own.traits, own.left_out)
            self._results.append(result)
            reading.unused_fields += own.unused_fields
            reading.bad_examples += own.bad_examples
        reading.used_options |= result.used_options
        reading.traits |= result.traits
        reading.left_out |= result.left_out
        return result.found


def _relevant(options: ReadOptions, used: set[str]) -> tuple[Any, ...]:
    """Return the options that decide a reading. Each feed loads a tokenizer anew, so it counts by its contents."""
    tokenizer = options.tokenizer
    skipped = {"tokenizer", *(ROW_OPTIONS - used)}
    values = tuple(str(value) for name, value in vars(options).items() if name not in skipped)
    if not hasattr(tokenizer, "name_or_path"):
        return *values, id(tokenizer)
    return *values, identity(tokenizer), len(tokenizer), tokenizer.chat_template, tokenizer.special_tokens_map
