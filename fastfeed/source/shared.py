"""Read data once, however many feeds share it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fastfeed.source.options import ROW_OPTIONS, Reading, ReadOptions, Trait
from fastfeed.source.text.tokenizing import identity

Found = TypeVar("Found")


@dataclass(frozen=True)
class _Result(Generic[Found]):
    found: Found
    options: tuple[Any, ...]  # those that mattered
    used_options: set[str]
    traits: set[Trait]
    left_out: set[str]


class SharedRead(Generic[Found]):
    """Keeps what was read, and reads again only for a feed whose arguments could change it."""

    def __init__(self) -> None:
        self._results: list[_Result[Found]] = []

    def get(self, options: ReadOptions, reading: Reading, read: Callable[[ReadOptions, Reading], Found]) -> Found:
        matching = (each for each in self._results if each.options == _relevant(options, each.used_options))
        if (result := next(matching, None)) is None:
            own = Reading()
            found = read(options, own)
            relevant = _relevant(options, own.used_options)
            result = _Result(found, relevant, own.used_options, own.traits, own.left_out)
            self._results.append(result)
            reading.unused_fields += own.unused_fields
        reading.used_options |= result.used_options
        reading.traits |= result.traits
        reading.left_out |= result.left_out
        return result.found


def _relevant(options: ReadOptions, used: set[str]) -> tuple[Any, ...]:
    """A tokenizer that is given by name is a new object for each feed, so it is compared by what it holds."""
    tokenizer = options.tokenizer
    skipped = {"tokenizer", *(ROW_OPTIONS - used)}
    values = tuple(str(value) for name, value in vars(options).items() if name not in skipped)
    if not hasattr(tokenizer, "name_or_path"):
        return *values, id(tokenizer)
    return *values, identity(tokenizer), len(tokenizer), tokenizer.chat_template, tokenizer.special_tokens_map
