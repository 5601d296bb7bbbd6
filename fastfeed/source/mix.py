"""`mix`: several sources with a weight each, which are read and laid end to end. The feed decides their order."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Generic, TypeVar

import torch

from fastfeed.notices import tentatively
from fastfeed.source.description import Call, Composite, SharedRead
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.read import read_part, warn_of_unused
from fastfeed.source.slices import joined_offsets, offsets_of
from fastfeed.source.table import Table, join_tables
from fastfeed.source.tokens import Tokens, join_shards

Name = int | str
Data = TypeVar("Data")


def mix(sources: Any, weights: Any) -> Any:
    """Rows from several sources, each of which gives its weight's share of them at every point of the epoch.

    `sources` is a list, or a mapping by name. `weights` is a list in the same order, or a mapping with the same names;
    they count rows, and need not add up to 1. An epoch has as many rows as the sources together. Each source runs
    through reshuffled passes of its own, which carry on across epochs. A feed's state loads under other weights.
    """
    if not isinstance(sources, Mapping | list | tuple):
        raise TypeError(f"sources is a {type(sources).__name__}; pass a list of sources, or a dict of them by name")
    named = dict(sources) if isinstance(sources, Mapping) else dict(enumerate(sources))
    if not named:
        raise ValueError("sources is empty; pass at least one")
    if odd := [name for name in named if not isinstance(name, str | int)]:
        raise TypeError(f"the source name {odd[0]!r} is not text; name the sources with strings")
    shares = _checked(weights, list(named))
    leaves = {}
    for name, data in named.items():
        for full_name, leaf, share in _leaves(name, data):
            if full_name in leaves:
                raise ValueError(f"two sources are named {full_name!r}; rename one")
            leaves[full_name] = leaf, share * shares[name]
    names = sorted(leaves, key=lambda name: (isinstance(name, str), name))  # so that a dict's order does not count
    return Mix({name: leaves[name][0] for name in names}, tuple(leaves[name][1] for name in names))


def _checked(weights: Any, names: list[Name]) -> dict[Name, float]:
    if hasattr(weights, "tolist"):
        weights = weights.tolist()
    if not isinstance(weights, Mapping | Sequence):
        raise TypeError(f"weights is a {type(weights).__name__}; pass a list with a number for each source")
    if isinstance(weights, Mapping) and set(weights) != set(names):
        raise ValueError(f"weights names {list(weights)}, and the sources are {names}; give each source one weight")
    if len(weights) != len(names):
        raise ValueError(f"there are {len(weights)} weights for {len(names)} sources; give each source one weight")
    named = dict(weights) if isinstance(weights, Mapping) else dict(zip(names, weights, strict=True))
    for name, weight in named.items():
        if isinstance(weight, bool) or not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ValueError(f"the weight of source {name!r} is {weight!r}; weights are finite numbers, 0 or more")
    if not any(named.values()):
        raise ValueError("the weights are all 0, so no row could be served; raise one")
    return {name: float(weight) for name, weight in named.items()}


def _leaves(name: Name, data: Any) -> list[tuple[Name, Any, float]]:
    """Flatten a mixture inside another into its own sources, named "outer/inner", each with its share."""
    if not isinstance(data, Mix):
        return [(name, data, 1.0)]
    if data.weights is None:
        raise ValueError(f"source {name!r} is a mixture's held-out side, which has no weights; split each source first")
    pairs = zip(data.sources.items(), data.weights, strict=True)
    return [(f"{name}/{inner}", leaf, weight / sum(data.weights)) for (inner, leaf), weight in pairs]


@dataclass(frozen=True)
class Mixture(Generic[Data]):
    """Sources that have been read."""

    sources: dict[Name, Data]
    weights: tuple[float, ...] | None  # None gives each its own size, so that an epoch serves each row once


@dataclass(frozen=True, eq=False)
class Mix(Composite):
    """Sources that have not been read yet."""

    sources: dict[Name, Any] = field(repr=False)
    weights: tuple[float, ...] | None

    @functools.cached_property
    def _readers(self) -> dict[Name, SharedRead[Tokens | Table]]:
        return {name: SharedRead(functools.partial(read_part, data)) for name, data in self.sources.items()}

    def through(self, call: Call) -> "Mix":
        built = {}
        for name, data in self.sources.items():
            with naming(name):
                built[name] = call(data)
        return Mix(built, self.weights)

    def read(self, options: ReadOptions, reading: Reading) -> Mixture[Any]:
        """Read the sources, which must be all Tokens or all Tables."""
        found = {}
        with tentatively():
            for name, read in self._readers.items():
                with naming(name):
                    found[name] = read(options, reading)
            warn_of_unused(options, reading)
        _check_alike(found)
        return Mixture(found, self.weights)


@contextlib.contextmanager
def naming(name: Name) -> Iterator[None]:
    """Put the source's name before each error and warning of the block."""
    try:
        with tentatively(prefix=f"source {name!r}: "):
            yield
    except (ValueError, TypeError) as error:
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"source {name!r}: {error}") from error


def _check_alike(found: dict[Name, Tokens | Table]) -> None:
    language = {name: data for name, data in found.items() if isinstance(data, Tokens)}
    for name, data in found.items():
        if language and isinstance(data, Table):
            raise ValueError(
                f"source {next(iter(language))!r} is language-model data, and source {name!r} is columns "
                f"({data.reason}); mix sources of one kind"
            )
    makers = {
        data.tokenizer["hash"]: f"source {name!r} by {data.tokenizer['name']!r}"
        for name, data in language.items()
        if data.tokenizer
    }
    if len(makers) > 1:
        raise ValueError(
            f"the sources were made by different tokenizers ({', '.join(makers.values())}); use one for all"
        )


def common_row_length(sources: dict[Name, Tokens]) -> int:
    """Return the default `seq_len`: the rows' width if any source has rows, and else the longest of their own."""
    widths = {name: tokens.width for name, tokens in sources.items() if tokens.width}
    if len(set(widths.values())) > 1:
        found = ", ".join(f"{width} in source {name!r}" for name, width in widths.items())
        raise ValueError(f"the sources have different row lengths ({found}); pass the seq_len to pad or split them to")
    return next(iter(widths.values()), None) or max(tokens.row_length() for tokens in sources.values())


def stack_tokens(sources: dict[Name, Tokens]) -> Tokens:
    """Lay all the sources' tokens end to end, as one stream."""
    streams = [replace(each, width=None, offsets=None) for each in sources.values()]
    offsets = offsets_of([len(each.ids) for each in streams])

    def place(index: int) -> str:
        at = int(offsets.searchsorted(index, "right")) - 1
        name = list(sources)[at]
        return f"{sources[name].place(index - int(offsets[at]))} of source {name!r}"

    return replace(join_shards(streams), locate=place)


def stack_tables(sources: dict[Name, Table]) -> Table:
    """Lay all the sources' rows end to end, once their columns have proved to be alike."""

    def same(what: str, of: Callable[[Table], Any], cure: str) -> None:
        found = {name: value for name, table in sources.items() if (value := of(table)) is not None}
        first = next(iter(found), 0)
        for name, value in found.items():
            if value != found[first]:
                raise ValueError(f"{what}: {found[first]} in source {first!r}, and {value} in source {name!r}; {cure}")

    same("the columns differ", lambda table: sorted(map(str, table.columns)), "give every source the same")
    same("the columns differ", lambda table: table.windows and table.windows.features, "give them in one order")
    same("the builders differ", _builders, "put the builder around the whole mix")
    first, *_ = parts = list(sources.values())
    for name in first.columns:
        for trait in ("type", "shape", "its classes"):
            same(f"column {name!r} differs in {trait}", functools.partial(_trait, name, trait), "convert one")
    stacked: dict[Any, Any] = join_tables([dict(table.columns) for table in parts])
    on_disk = any(column.on_disk for table in parts for column in table.columns.values())
    windows = first.windows
    if windows:
        offsets = joined_offsets([table.windows.offsets for table in parts if table.windows])
        windows = replace(windows, offsets=offsets, times=None)
    return replace(
        first,
        columns={name: replace(column, on_disk=on_disk) for name, column in stacked.items()},
        windows=windows,
        takes=tuple(name for name in first.takes if all(name in table.takes for table in parts)),
        numbering=None,
    )


def _builders(table: Table) -> list[Any]:
    windows = table.windows and f"windows{table.windows.past, table.windows.future, table.windows.stride}"
    used = (
        windows,
        table.masking,
        table.by_length and "by_length",
        table.stored_as and f"in_16_bits({table.stored_as})",
    )
    return [builder for builder in used if builder]


def _trait(name: Any, trait: str, table: Table) -> Any:
    """Describe one aspect of a column. All integers are served as int64, and ragged rows have no shape to compare."""
    column = table.columns[name]
    is_integer = not (column.dtype.is_floating_point or column.dtype.is_complex or column.dtype is torch.bool)
    shape = list(column.shape) if column.offsets is None else None
    return {"type": "integers" if is_integer else column.dtype, "shape": shape, "its classes": column.classes}[trait]
