"""Facts about a batch that the host knows because it planned the batch, and that a model would need a sync to read.

A batch's tensors are views of their block's buffer. The feed leaves a *hint* on that buffer's storage, so batches gain
no key, and nothing is worked out until someone asks. A copy of a tensor has another storage, and so no hint.
A hint may therefore add speed or a message, and must never decide a result.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch

from fastfeed.backends.devices import is_capturing
from fastfeed.upstream.torch import was_edited

ATTRIBUTE = "_fastfeed_hint"  # set on a storage, whose Python object lives as long as its memory


class Documents(NamedTuple):
    """The documents in some rows of a block."""

    lengths: np.ndarray  # the length of every document, row after row
    counts: np.ndarray  # the number of documents in each row
    padding: np.ndarray  # the number of padding tokens in each row

    @property
    def runs(self) -> np.ndarray:
        """The lengths between restarts of `position_ids`, in no order. A row's padding counts as one more document."""
        return np.concatenate([self.lengths, self.padding[self.padding > 0]])


class Hint(ABC):
    ignore_index: int

    @abstractmethod
    def most_targets(self, first: int, last: int) -> int | None:
        """Bounds the number of targets between these two cells of the buffer. None if the cells are not labels."""


class TokenHint(Hint):
    """Describes a buffer with one plane of `rows` x `seq_len` for each key of a language-model batch."""

    rows: int
    seq_len: int
    keys: tuple[str, ...]  # in the planes' order

    @abstractmethod
    def documents(self, rows: slice) -> Documents:
        """Returns the documents in these rows. Only packed blocks, which have `position_ids`, support it."""


class Served(NamedTuple):
    """Where a tensor that a feed served lies in its block."""

    hint: TokenHint
    key: str
    rows: slice
    columns: slice
    is_edited: bool

    @property
    def is_intact(self) -> bool:
        """True if the tensor is whole rows, with the values that the feed wrote."""
        return not self.is_edited and self.columns == slice(0, self.hint.seq_len)

    def documents(self) -> Documents:
        return self.hint.documents(self.rows)

    def joins_documents(self) -> bool:
        """True if any of the tensor's rows reaches a second document."""
        if "position_ids" not in self.hint.keys:
            return False
        documents = self.documents()
        firsts = documents.counts.cumsum() - documents.counts
        return bool((documents.lengths[firsts[documents.counts > 1]] < self.columns.stop).any())


def leave(buffer: torch.Tensor, hint: Hint) -> None:
    setattr(buffer.untyped_storage(), ATTRIBUTE, hint)


def _hint_of(tensor: torch.Tensor) -> Hint | None:
    """Returns None during a graph capture, since the graph would keep this batch's hint for every replay."""
    if type(tensor) is not torch.Tensor or tensor.numel() == 0:
        return None
    try:
        hint = getattr(tensor.untyped_storage(), ATTRIBUTE, None)
    except NotImplementedError:  # inside torch.func, tensors have no storage
        return None
    return None if hint is None or is_capturing(tensor.device) else hint


def most_targets(labels: torch.Tensor, ignore_index: int) -> int | None:
    """Bounds the number of labels that are not ignored. None unless they are a feed's own tensor, and unedited."""
    hint = _hint_of(labels)
    if hint is None or hint.ignore_index != ignore_index or was_edited(labels):
        return None
    first = int(labels.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(labels.shape, labels.stride(), strict=True))
    repeats_cells = last - first + 1 < labels.numel()
    return None if repeats_cells else hint.most_targets(first, last)


def served(tensor: object) -> Served | None:
    """Locates `tensor` in its block. None unless it is from a language-model batch, or a slice of one."""
    if not isinstance(tensor, torch.Tensor) or tensor.ndim != 2 or not isinstance(hint := _hint_of(tensor), TokenHint):
        return None
    if tensor.dtype != torch.int64 or tensor.stride(1) != 1 or (tensor.stride(0) != hint.seq_len and len(tensor) > 1):
        return None
    line, column = divmod(int(tensor.storage_offset()), hint.seq_len)
    plane, row = divmod(line, hint.rows)
    if column + tensor.shape[1] > hint.seq_len:
        return None
    rows = slice(row, row + len(tensor))
    columns = slice(column, column + tensor.shape[1])
    return Served(hint, hint.keys[plane], rows, columns, is_edited=was_edited(tensor))


def of_positions(positions: torch.Tensor) -> Served | None:
    """Locates `positions` in their block. None unless they are whole rows of a feed's `position_ids`, unedited."""
    found = served(positions)
    return found if found and found.key == "position_ids" and found.is_intact else None
