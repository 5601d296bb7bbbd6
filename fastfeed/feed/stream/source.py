"""Open the user's source for one pass: at its start, or at a bookmark made of its own state."""

import itertools
import json
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

from fastfeed.upstream import datasets

ARROW_ROWS = 512  # rows that are taken from a dataset at once
LARGEST_BOOKMARK = 1 << 16  # characters of JSON. A larger state is left out, and resuming then reads from the start
FRESH = "pass a function that returns a fresh iterable, as in StreamFeed(lambda: read_documents(path), ...)"

Bookmark = dict[str, Any]  # the source's own "state", and the "items" that it had given by then


class Reader:
    """Reads one pass over a source's items."""

    def __init__(self, iterable: Any, has_state: bool) -> None:
        self._iterable = iterable
        self.has_state = has_state

    def items(self, bookmark: Bookmark | None = None, first: int = 0) -> Generator[Any]:
        """Yield the items from number `first` on. A bookmark must be one that was made for that item."""
        given = 0
        if bookmark:
            self._iterable.load_state_dict(json.loads(json.dumps(bookmark["state"])))  # a copy, as it may be edited
            given = bookmark["items"]
        iterator = self._iterator(given)
        try:
            yield from itertools.islice(iterator, first - given, None)
        finally:
            if hasattr(iterator, "close"):
                iterator.close()

    def bookmark(self, given: int) -> Bookmark | None:
        """Return a bookmark for the place after the `given` items so far, if the source has a state that JSON holds."""
        if not self.has_state:
            return None
        state = self._iterable.state_dict()
        try:
            text = json.dumps({"state": state, "items": given}, allow_nan=False)
        except (TypeError, ValueError):
            return None
        return json.loads(text) if len(text) <= LARGEST_BOOKMARK else None

    def _iterator(self, given: int) -> Iterator[Any]:
        return iter(self._iterable)


class ArrowReader(Reader):
    """Reads a dataset of ids as views of its Arrow tables. Making Python lists of them would take most of a pass."""

    _before_table: Bookmark | None = None

    def items(self, bookmark: Bookmark | None = None, first: int = 0) -> Generator[Any]:
        self._before_table = bookmark
        return super().items(bookmark, first)

    def bookmark(self, given: int) -> Bookmark | None:
        return self._before_table

    def _iterator(self, given: int) -> Iterator[Any]:
        for table in self._iterable.iter(ARROW_ROWS):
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
    """The user's iterable, or the function that returns one."""

    def __init__(self, given: Any) -> None:
        is_unfit = isinstance(given, Iterator | Mapping | str | bytes | os.PathLike)
        if is_unfit or not (isinstance(given, Iterable) or callable(given)):
            raise TypeError(
                f"source is a {type(given).__name__}, and must be items that can be read more than once; give one "
                f"split of a streaming dataset, as in dataset['train'], or {FRESH}. "
                "FastFeed takes paths, chats() and mix()"
            )
        self.given = datasets.own_copy(given, given.epoch) if datasets.is_streaming(given) else given
        self._last: Any = None  # what the function returned last

    def open(self, epoch: int, shuffle: bool, world_size: int) -> Reader:
        is_function = not isinstance(self.given, Iterable)
        iterable = self.given() if is_function else self.given
        if datasets.is_streaming(iterable):
            return _open_dataset(iterable, epoch, shuffle, world_size)
        if not isinstance(iterable, Iterable) or isinstance(iterable, str | bytes | Mapping):
            raise TypeError(f"the source returned a {type(iterable).__name__}; return or yield the documents")
        is_fresh = is_function and iterable is not self._last
        if isinstance(iterable, Iterator) and not is_fresh:
            raise ValueError(f"the source returned the same {type(iterable).__name__} again, partly read; {FRESH}")
        self._last = iterable
        if hasattr(iterable, "set_epoch"):
            iterable.set_epoch(epoch)
        # A state that is loaded into a shared object could move its later passes too.
        return Reader(iterable, is_fresh and hasattr(iterable, "state_dict") and hasattr(iterable, "load_state_dict"))


def _open_dataset(dataset: Any, epoch: int, shuffle: bool, world_size: int) -> Reader:
    if world_size > 1 and datasets.is_split_by_node(dataset):
        raise ValueError(
            f"the dataset is split by node, and the feed would split each share among {world_size} ranks again; "
            "leave out split_dataset_by_node"
        )
    has_buffer = datasets.has_shuffle_buffer(dataset)
    # A later epoch shuffles its shards. After `take` or `skip`, that could move held-out rows into training.
    is_reordered = (shuffle or has_buffer) and not datasets.is_sliced(dataset)
    epoch = dataset.epoch + (epoch if is_reordered else 0)
    if "input_ids" in (dataset.features or ()) and datasets.is_plain_arrow(dataset) and not has_buffer:
        return ArrowReader(datasets.own_copy(dataset.with_format("arrow"), epoch), has_state=True)
    return Reader(datasets.own_copy(dataset, epoch), has_state=not has_buffer)
