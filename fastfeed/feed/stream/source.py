"""Open the user's source for one pass: at its start, or as it was when a state was saved. Its order is its owner's."""

import functools
import inspect
import itertools
import json
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fastfeed.migrations import states
from fastfeed.source.read import is_one_shot
from fastfeed.upstream import datasets

ARROW_ROWS = 512  # rows that are taken from a dataset at once
LARGEST_BOOKMARK = 1 << 16  # characters of JSON. A larger state is left out, and resuming then reads from the start
EPOCH_NAMES = ("epoch", "current_epoch", "next_epoch")  # those of `datasets`, litdata and Mosaic
FRESH = "pass a function that returns a fresh iterable, as in StreamFeed(lambda: read_documents(path), ...)"

Bookmark = dict[str, Any]  # the source's own "state", and the "items" that it had given by then


class Past(NamedTuple):
    """What the order of a pass may depend on, in a source that reshuffles itself."""

    epoch: int | None = None  # the source's own, if it shows one
    opened: int = 0  # the passes that had been begun before
    finished: int = 0  # those of them that were read to their end


class Reader:
    """Reads one pass over a source's items."""

    def __init__(self, iterable: Any, has_state: bool, past: Past, on_end: Callable[[], None]) -> None:
        self.iterable = iterable
        self.has_state = has_state
        self.past = past
        self._on_end = on_end

    def items(self, bookmark: Bookmark | None = None, first: int = 0) -> Generator[Any]:
        """Yield the items from number `first` on. A bookmark must be one that was made for that item."""
        given = 0
        if bookmark:
            self.iterable.load_state_dict(json.loads(json.dumps(bookmark["state"])))  # a copy, as it may be edited
            given = bookmark["items"]
        iterator = self._iterator(given)
        try:
            yield from itertools.islice(iterator, first - given, None)
        finally:
            iterator.close()
        self._on_end()

    def bookmark(self, given: int) -> Bookmark | None:
        """Return a bookmark for the place after the `given` items so far, if the source has a state that JSON holds."""
        if not self.has_state:
            return None
        state = self.iterable.state_dict()
        try:
            text = json.dumps({"state": state, "items": given}, allow_nan=False)
        except (TypeError, ValueError):
            return None
        return json.loads(text) if len(text) <= LARGEST_BOOKMARK else None

    def _iterator(self, given: int) -> Generator[Any]:
        yield from self.iterable  # this calls `iter` just once, and passes `close` on


class ArrowReader(Reader):
    """Reads a dataset of ids as views of its Arrow tables. Making Python lists of them would take most of a pass."""

    _before_table: Bookmark | None = None

    def items(self, bookmark: Bookmark | None = None, first: int = 0) -> Generator[Any]:
        self._before_table = bookmark
        return super().items(bookmark, first)

    def bookmark(self, given: int) -> Bookmark | None:
        return self._before_table

    def _iterator(self, given: int) -> Generator[Any]:
        for table in self.iterable.iter(ARROW_ROWS):
            names = table.column_names
            for row in zip(*map(_rows_of, table.columns), strict=True):
                yield dict(zip(names, row, strict=True))
            given += len(table)
            self._before_table = super().bookmark(given)


def _rows_of(column: Any) -> list[Any]:
    import pyarrow

    lists = column.combine_chunks()
    is_list = pyarrow.types.is_list(lists.type) or pyarrow.types.is_large_list(lists.type)
    if not (is_list and pyarrow.types.is_integer(lists.type.value_type)) or lists.null_count or lists.values.null_count:
        return lists.to_pylist()
    values = lists.values.to_numpy()
    return [values[start:stop] for start, stop in itertools.pairwise(lists.offsets.to_pylist())]


class Source:
    """The user's iterable, or the function that returns one. A function that takes an argument is given the epoch."""

    def __init__(self, given: Any) -> None:
        is_unfit = is_one_shot(given) or isinstance(given, Mapping | str | bytes | os.PathLike)
        if is_unfit or not (isinstance(given, Iterable) or callable(given)):
            raise TypeError(
                f"source is a {type(given).__name__}, and must be items that can be read more than once; give one "
                f"split of a streaming dataset, as in dataset['train'], or {FRESH}. "
                "FastFeed takes paths, split() and mix()"
            )
        self.given = given
        self._is_function = not isinstance(given, Iterable)
        self._takes_epoch = self._is_function and _needs_arguments(given)
        self._last: Any = None  # what the function returned last
        self._opened = 0
        self._finished = 0

    def open(self, epoch: int, world_size: int, choose_epoch: Callable[[Any], int | None] = lambda _: None) -> Reader:
        """Begin a pass. To find a saved one again, `choose_epoch` returns the epoch that the iterable had in it."""
        iterable = self.given(*[epoch] * self._takes_epoch) if self._is_function else self.given
        if not isinstance(iterable, Iterable) or isinstance(iterable, str | bytes | Mapping):
            raise TypeError(f"the source returned a {type(iterable).__name__}; return or yield the documents")
        is_fresh = self._is_function and iterable is not self._last
        if is_one_shot(iterable) and not is_fresh:
            raise ValueError(f"the source returned the same {type(iterable).__name__} again, partly read; {FRESH}")
        self._last = iterable
        own_epoch = _epoch_of(iterable)
        wanted = choose_epoch(iterable)
        is_known = self._takes_epoch or (own_epoch is not None and not self._is_function and _can_set_epoch(iterable))
        past = Past(own_epoch if wanted is None else wanted, *() if is_known else (self._opened, self._finished))
        self._opened += 1
        if datasets.is_streaming(iterable):
            return _open_dataset(iterable, world_size, past, self._count_end)
        if past.epoch != own_epoch and hasattr(iterable, "set_epoch"):
            iterable.set_epoch(past.epoch)
        elif past.epoch != own_epoch and hasattr(iterable, "next_epoch"):
            iterable.next_epoch = past.epoch
        # A state that is loaded into a shared object could move its later passes too.
        return Reader(iterable, is_fresh and _has_state(iterable), past, self._count_end)

    def ways_back(
        self, past: Past | None, epoch: int, shuffle: bool, world_size: int, drain: Callable[[Reader], None]
    ) -> Iterator[Callable[[], Reader]]:
        """Yield functions that may open a saved pass again, until the caller has found it.

        A source that counts its passes is begun as often as it was then, and failing that, read to its end as often.
        """
        plainly = functools.partial(self.open, epoch, world_size)
        if past is None:
            yield functools.partial(plainly, functools.partial(states.stream_source_epoch, epoch, shuffle))
            yield plainly
            return
        yield functools.partial(plainly, lambda _: past.epoch)
        while self._opened <= past.opened:
            yield plainly
        while self._finished < past.finished:
            drain(plainly())
            yield plainly

    def _count_end(self) -> None:
        self._finished += 1


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # a builtin may have no signature
        pass
    return False


def _has_state(iterable: Any) -> bool:
    """Mosaic's and litdata's `state_dict` must be told how far their own loader has come, so it is of no use here."""
    has_methods = hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict")
    return has_methods and not _needs_arguments(iterable.state_dict)


def _epoch_of(iterable: Any) -> int | None:
    return next((epoch for name in EPOCH_NAMES if type(epoch := getattr(iterable, name, None)) is int), None)


def _can_set_epoch(iterable: Any) -> bool:
    return hasattr(iterable, "set_epoch") or hasattr(iterable, "next_epoch")


def _open_dataset(dataset: Any, world_size: int, past: Past, on_end: Callable[[], None]) -> Reader:
    if world_size > 1 and datasets.is_split_by_node(dataset):
        raise ValueError(
            f"the dataset is split by node, and the feed would split each share among {world_size} ranks again; "
            "leave out split_dataset_by_node"
        )
    has_buffer = datasets.has_shuffle_buffer(dataset)
    if "input_ids" in (dataset.features or ()) and datasets.is_plain_arrow(dataset) and not has_buffer:
        return ArrowReader(datasets.own_copy(dataset.with_format("arrow"), past.epoch or 0), True, past, on_end)
    return Reader(datasets.own_copy(dataset, past.epoch or 0), not has_buffer, past, on_end)
