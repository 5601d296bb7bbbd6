"""Time series, laid end to end for sliding windows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastfeed.source import columns
from fastfeed.source.arrays import Array, to_numpy
from fastfeed.source.columns import Column
from fastfeed.source.flat import offsets_of
from fastfeed.source.table import Table, Windows


def from_series(series: Any, past: int, future: int, stride: int, groups: Any) -> Table:
    several = isinstance(series, Sequence) and len(series) > 0 and np.ndim(series[0]) > 0
    if several and groups is not None:
        raise ValueError("`groups` is for one array of many series; a list of series needs none")
    if not several:
        series = series if isinstance(series, Array) else np.asarray(series)
    lengths: Any = [len(each) for each in series] if several else [len(series)]
    if groups is not None:
        series, lengths = _grouped(series, to_numpy(groups))
    column = columns.from_values("series", series)
    if not isinstance(column, Column) or not len(column.values):
        raise ValueError("the series hold no numbers; pass arrays of shape [time, ...]")
    offsets = offsets_of(lengths)
    column = replace(column.as_ragged() if several else column, rows=int(offsets[-1]), offsets=None)
    table = Table({0: column}, positional=True, windows=Windows(past, future, stride, offsets))
    if table.samples == 0:
        raise ValueError(f"the longest series has {max(lengths)} steps, and a window needs {past + future}; shorten it")
    return table


def _grouped(series: Array, groups: np.ndarray) -> tuple[Array, np.ndarray]:
    """Each group's rows together, in the order that they came, and the groups' lengths."""
    if groups.shape != (len(series),):
        raise ValueError(f"groups has shape {groups.shape}; it needs one name for each of the {len(series)} rows")
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    rank = first.argsort().argsort()[group]
    if (rank[1:] < rank[:-1]).any():
        series = series[rank.argsort(kind="stable")]
    return series, np.bincount(rank)
