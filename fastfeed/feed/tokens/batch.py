"""A language-model batch: a dict whose `shift_labels` follow any edit of its `labels`.

transformers reads only `shift_labels` when it is given both. The two cannot be views of one buffer, since it needs them
contiguous, and a row's last target would then be the next row's first label. So an edit is carried over when the batch
is next read. Noticing one costs no launch: the batch remembers its two tensors, and how often each was written to.
"""

import collections
import copy
import functools
from collections.abc import Iterator
from typing import Any, Self, TypeGuard

import numpy as np
import torch
import torch.nn.functional as F

from fastfeed.constants import IGNORE_INDEX
from fastfeed.labels import reconciled
from fastfeed.upstream.torch import edits_of, pytree


class Batch(dict[str, Any]):
    """An edit of `shift_labels` reaches `labels` too. If both were edited, both masks hold, and `labels`' tokens."""

    __slots__ = ("_is_lent", "_is_listed", "_labels", "_labels_edits", "_shifted", "_shifted_edits")

    ignore_index = IGNORE_INDEX

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_lent = True  # whether anyone else may hold `labels`
        self._is_listed = False  # whether it has been read as a whole, as a loop over its names does
        self._remember()

    @classmethod
    def served(cls, ids: torch.Tensor, labels: torch.Tensor, shifted: torch.Tensor) -> Self:
        """Return a batch of new tensors. This takes a quarter of the constructor's time."""
        batch = dict.__new__(cls)
        batch["input_ids"] = ids
        batch["labels"] = batch._labels = labels
        batch["shift_labels"] = batch._shifted = shifted
        batch._labels_edits = batch._shifted_edits = 0
        batch._is_lent = batch._is_listed = False
        return batch

    def _remember(self) -> None:
        self._labels = labels = super().get("labels")
        self._shifted = shifted = super().get("shift_labels")
        self._labels_edits = edits_of(labels)
        self._shifted_edits = edits_of(shifted)

    def __getitem__(self, name: str) -> Any:
        if name == "shift_labels" and not self._is_being_cut():
            self._follow_labels()
        elif name == "labels":
            self._is_lent = True
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401, since that is this method

    def pop(self, name: str, *default: Any) -> Any:
        self._settle()
        return super().pop(name, *default)

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        if self._is_being_cut():  # it was cut at once, so no loop will come to `shift_labels`
            self._follow_labels()

    def __iter__(self) -> Iterator[str]:
        """Because this is overridden, `dict(batch)` and `**batch` call `keys`, and do not copy the entries directly."""
        return iter(self.keys())

    def keys(self) -> Any:
        self._settle()
        return super().keys()

    def values(self) -> Any:
        self._settle()
        return super().values()

    def items(self) -> Any:
        self._settle()
        return super().items()

    def copy(self) -> Self:
        return type(self)(self.items())

    __copy__ = copy

    def __or__(self, other: Any) -> Self:  # type: ignore[override]
        joined = self.copy()
        joined.update(other)
        return joined

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Return a batch of each tensor's `to`, as a tokenizer's batch does."""
        return type(self)(
            {name: each.to(*args, **kwargs) if torch.is_tensor(each) else each for name, each in self.items()}
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(dict(self), memo))

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved batch opens without fastfeed, and `torch.load` trusts this class of dict."""
        return collections.OrderedDict, (), None, None, iter(self.items())

    def _is_being_cut(self) -> bool:
        """Whether a loop that cuts each entry may be past `labels`. It then needs `shift_labels` in the old shape."""
        labels, shifted = super().get("labels"), super().get("shift_labels")
        compared = slice(2 if self._is_listed else 1)  # with no sign of a loop, only a change of rows counts
        return _are_rows(labels) and _are_rows(shifted) and labels.shape[compared] != shifted.shape[compared]

    def _follow_labels(self) -> bool:
        """Make `shift_labels` again if `labels` has been edited, and return whether it has.

        `labels` counts as edited until `_settle`. So a loop that replaces one entry after another by a function of it
        ends right, although it applies that function to `shift_labels` that have followed already.
        """
        shifted = super().get("shift_labels")
        is_shifted_edited = shifted is not self._shifted or _was_written(shifted, self._shifted_edits)
        labels: Any = super().get("labels", None if is_shifted_edited else self._labels)  # also after a `pop`
        if not (_are_rows(labels) and _are_rows(shifted)):
            return False
        is_edited = labels is not self._labels or _was_written(labels, self._labels_edits)
        if not is_edited and (is_shifted_edited or not (self._is_lent and _may_hide_an_edit(labels, shifted))):
            return False

        if labels.shape != shifted.shape:
            shifted = F.pad(labels[:, 1:], (0, 1), value=self.ignore_index)
        elif is_shifted_edited:
            self["labels"] = labels = _with_masks_of(shifted.to(labels.device), labels, self.ignore_index)
        positions = super().get("position_ids")
        positions = positions.to(labels.device) if _are_rows(positions) and positions.shape == labels.shape else None
        with torch.inference_mode(False):  # an inference tensor would not count later writes
            shifted = reconciled(labels, shifted.to(labels.device), positions, self.ignore_index)
        self["shift_labels"] = self._shifted = shifted
        self._shifted_edits = edits_of(shifted)
        return True

    def _settle(self) -> None:
        """Make the two agree, before the batch is read as a whole."""
        has_followed = self._follow_labels()
        labels = super().get("labels")
        shifted = super().get("shift_labels")
        is_shifted_edited = shifted is not self._shifted or _was_written(shifted, self._shifted_edits)
        if is_shifted_edited and _are_rows(labels) and _are_rows(shifted) and labels.shape == shifted.shape:
            self["labels"] = torch.cat([labels[:, :1], shifted[:, :-1].to(labels.device)], 1)
        if is_shifted_edited or (has_followed and labels is not None):
            self._remember()
        self._is_lent = self._is_listed = True


def _are_rows(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.ndim == 2


def _with_masks_of(shifted: torch.Tensor, labels: torch.Tensor, ignore_index: int) -> torch.Tensor:
    """Mask in `labels` what `shifted` masks, unless the two hold different tokens."""
    unshifted = torch.cat([labels[:, :1], shifted[:, :-1]], 1)
    is_masked = unshifted == ignore_index
    is_alike = (is_masked | (labels == unshifted) | (labels == ignore_index)).all()
    return labels.masked_fill(is_masked & is_alike, ignore_index)


def _was_written(tensor: Any, edits: int | None) -> bool:
    return edits_of(tensor) not in (edits, None)


def _may_hide_an_edit(labels: Any, shifted: torch.Tensor) -> bool:
    """Writes are not counted in a trace, in an inference tensor, or through numpy. On a CPU, the values show them."""
    if edits_of(labels) is None:
        return True
    return labels.is_cpu and shifted.is_cpu and not np.array_equal(labels.numpy()[:, 1:], shifted.numpy()[:, :-1])


@functools.cache
def batch_class(ignore_index: int) -> type[Batch]:
    """`ignore_index` is kept in the class, since Trainer and others rebuild a batch as `type(batch)(entries)`."""
    kind = type("Batch", (Batch,), {"__slots__": (), "ignore_index": ignore_index})
    pytree.register_pytree_node(
        kind,
        lambda batch: (list(batch.values()), list(batch)),
        lambda values, names: kind(zip(names, values, strict=True)),
    )
    return kind
