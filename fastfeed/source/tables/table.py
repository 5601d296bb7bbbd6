"""Data that is served as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fastfeed.notices import notice
from fastfeed.source.collated.layout import Layout
from fastfeed.source.tables import columns
from fastfeed.source.tables.columns import Column, Columns
from fastfeed.source.values.flat import Numbering


@dataclass(frozen=True)
class Masking:
    probability: float
    mask_id: int
    pad_id: int
    vocab_size: int
    special_ids: tuple[int, ...]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release c21d359 pickled `special_ids` as `spared`."""
        vars(self).update({"special_ids" if name == "spared" else name: value for name, value in state.items()})


@dataclass(frozen=True)
class Windows:
    past: int
    future: int
    stride: int
    offsets: np.ndarray  # int64 [series + 1], in time steps
    times: np.ndarray | None = None  # of each step, where there is a time column
    features: tuple[Any, ...] | None = None  # the columns of a table that is served as one array

    @property
    def counts(self) -> np.ndarray:
        """The windows in each series."""
        return np.maximum((np.diff(self.offsets) - self.past - self.future) // self.stride + 1, 0)

    @property
    def shifts(self) -> np.ndarray:
        """Window i, if it is in series s, starts at step `i * stride + shifts[s]`."""
        counts = self.counts
        return self.offsets[:-1] - (counts.cumsum() - counts) * self.stride


@dataclass(frozen=True)
class Table:
    """Batches are dicts. They are tuples if the names are 0, 1, ..., and a bare tensor if the only name is None."""

    columns: dict[Any, Column]
    positional: bool = False
    masking: Masking | None = None
    windows: Windows | None = None
    by_length: bool = False
    stored_as: torch.dtype | None = None  # for float32 and float64 columns
    reason: str = "it is no table of token ids"  # why this is not language-model data
    takes: tuple[str, ...] = ()  # the arguments for documents, such as seq_len, that were applied to make it
    derived: tuple[str, ...] = ()  # columns that were made from the others, which a saved state need not match
    numbering: Numbering | None = None  # of the samples
    layout: Layout | None = None  # of a collator's batches, whose columns are served with nothing added

    @property
    def samples(self) -> int:
        return int(self.windows.counts.sum()) if self.windows else next(iter(self.columns.values())).rows

    @property
    def main_ragged(self) -> Any:
        """The name of the column whose lengths the grouping follows, or None. Saved states depend on it."""
        ragged = [name for name, column in self.columns.items() if column.offsets is not None and name != "labels"]
        return "input_ids" if "input_ids" in ragged else next(iter(ragged), None)


def from_columns(given: Columns, reason: str = Table.reason) -> Table:
    """As transformers' models want it: `label` becomes `labels`, and what they cannot take is dropped."""
    kept = {name: column for name, column in given.items() if isinstance(column, Column) and column.width}
    if "label" in kept and "labels" not in kept:
        label = kept.pop("label")
        kept["labels"] = replace(label, dtype=torch.float32 if label.dtype.is_floating_point else torch.int64)
        if "input_ids" in kept:
            kept.pop("idx", None)  # GLUE's row numbers
    if not kept:
        raise ValueError(f"no column holds numbers (only {list(given)}); pass tokenizer= to train on text")
    is_renamed = isinstance(given.get("label"), Column)
    if dropped := [name for name in given if name not in kept and not (name == "label" and is_renamed)]:
        is_nested = any(isinstance(column, list) and isinstance(column[0], Mapping) for column in given.values())
        cure = "; to serve nested samples, pass collate_fn=default_collate" if is_nested else ""
        notice(f"batches leave out the columns {dropped}: they hold text, or nothing that a model takes{cure}")
    return Table(kept, reason=reason)


def from_tuple(members: Sequence[Any], names: Sequence[Any] | None = None) -> Table:
    given = columns.from_mapping(dict(zip(names or range(len(members)), members, strict=True)))
    kept = {}
    for name, column in given.items():
        if not isinstance(column, Column) or column.offsets is not None or not column.width:
            raise ValueError(
                f"member {name or 0} is not numbers of one shape; for ragged rows or text pass a dict of columns, "
                "for documents a list, and for other samples your DataLoader's collate_fn"
            )
        kept[name] = column
    return Table(kept, positional=True, reason="it is a tuple")
