"""Make columns of the arrays and lists in a mapping or a tuple, and choose the ones that a batch holds."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastfeed.notices import notice
from fastfeed.source.arrays import NUMBERS, Array, Listed, Raveled, check_dense, plain_numbers, to_numpy
from fastfeed.source.disk import stamps_of
from fastfeed.source.options import Empty
from fastfeed.source.slices import check_int64, chunks, joined, offsets_of
from fastfeed.source.table import Column, Columns, Table, torch_dtype


def from_mapping(mapping: Mapping[Any, Any]) -> Columns:
    columns = {name: from_values(name, values) for name, values in mapping.items()}
    counts = {name: column.rows if isinstance(column, Column) else len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        raise ValueError(f"the columns differ in their number of rows ({counts}); give each sample a value in each")
    if not any(counts.values()):
        raise Empty("the table is empty; there is nothing to serve")
    return columns


def from_values(name: Any, values: Any) -> Column | Sequence[Any]:
    if isinstance(values, Column):
        return values
    if hasattr(values, "to_numpy"):  # pandas
        values = values.to_numpy()
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"column {name!r} is a single {type(values).__name__}; give it one value for each row")
    if isinstance(values, torch.Tensor) or (isinstance(values, np.ndarray) and values.dtype.kind in NUMBERS):
        check_dense(values, f"column {name!r}")
        dtype = values.dtype if isinstance(values, torch.Tensor) else torch_dtype(values.dtype)
        on_disk = isinstance(values, np.memmap)
        shape = tuple(values.shape[1:])
        return Column(Raveled(values), dtype, len(values), shape, on_disk=on_disk, maps=stamps_of(values))
    rows = list(values)
    if (column := _from_rows(name, rows)) is None:
        return rows
    if isinstance(rows[0], torch.Tensor) and column.dtype is torch.float32:  # `to_numpy` widens narrower floats to that
        dtypes = {row.dtype for row in rows if hasattr(row, "dtype") and 0 not in row.shape}
        if dtypes <= {rows[0].dtype}:
            column = replace(column, dtype=rows[0].dtype)
    return column.dense_if_uniform()


def _from_rows(name: Any, rows: Sequence[Any]) -> Column | None:
    """Read a list as a column. Returns None if the rows hold text, or something else that is no number."""
    first = next((row for row in rows if row is not None), None)
    if first is None or isinstance(first, str | bytes | Mapping):
        return None
    with contextlib.suppress(ValueError, TypeError, RuntimeError):  # row by row, what is wrong can be named
        return _in_bulk(rows, first)
    return _row_by_row(name, rows)


def _in_bulk(rows: Sequence[Any], first: Any) -> Column:
    """Read scalars or flat rows without making an array for each. Raises for anything else."""
    if type(first) in (bool, int, float):
        values = plain_numbers(np.array(rows))
        return Column(values, torch_dtype(values.dtype), len(rows))
    if not all(isinstance(row, list | tuple) or (isinstance(row, Array) and row.ndim == 1) for row in rows):
        raise TypeError
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    dtype = np.result_type(*{values.dtype for _, values in chunks(Listed(rows, offsets))})
    return Column(Listed(rows, offsets, dtype), torch_dtype(dtype), len(rows), (), offsets)


def _row_by_row(name: Any, rows: Sequence[Any]) -> Column | None:
    try:
        arrays = [to_numpy(row) for row in rows]
    except ValueError:
        raise ValueError(f"column {name!r} is ragged inside a row; only a row's first dimension may vary") from None
    example = next((array for array in arrays if array.size), arrays[0])
    if example.dtype.kind not in NUMBERS and rows[0] is not None and not _has_huge_integer(rows[0]):
        return None
    for at, (row, array) in enumerate(zip(rows, arrays, strict=True)):
        if array.dtype.kind in "fO" and _has_huge_integer(row):
            raise ValueError(f"row {at} of column {name!r} holds an integer that does not fit in int64; remove it")
        alike = array.shape[1:] == example.shape[1:] and array.ndim == example.ndim
        if array.dtype.kind not in NUMBERS or not (alike or (array.shape == (0,) and example.ndim)):
            raise ValueError(
                f"row {at} of column {name!r} is {row!r:.40}, unlike the others; "
                "rows hold numbers, and only their first dimension may vary"
            )
    dtypes = {array.dtype for array in arrays if array.size} or {example.dtype}
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(each.kind in "biu" for each in dtypes):  # uint64 beside a signed type
        dtype = np.dtype(np.int64)
        for array in arrays:
            check_int64(array, f"column {name!r}")
    if example.ndim == 0:
        return Column(np.array(arrays, dtype), torch_dtype(dtype), len(rows))
    values = joined([Raveled(array) for array in arrays])
    offsets = offsets_of([len(array) for array in arrays])
    return Column(values, torch_dtype(dtype), len(rows), example.shape[1:], offsets)


def _has_huge_integer(row: Any) -> bool:
    if isinstance(row, list | tuple):
        return any(map(_has_huge_integer, row))
    return isinstance(row, int) and not -(2**63) <= row < 2**63


def from_columns(given: Columns, reason: str) -> Table:
    """Make a table for transformers' models: `label` becomes `labels`, and what they cannot take is dropped."""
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
        notice(
            f"batches leave out the columns {dropped}: they hold text, or nothing that a model takes; to keep them, "
            "pass a dataset or a list of samples, with collate_fn=default_collate"
        )
    return Table(kept, reason=reason)


def from_tuple(members: Sequence[Any], names: Sequence[Any] | None = None) -> Table:
    given = from_mapping(dict(zip(names or range(len(members)), members, strict=True)))
    kept = {}
    for name, column in given.items():
        if not isinstance(column, Column) or column.offsets is not None or not column.width:
            raise ValueError(
                f"member {name or 0} is not numbers of one shape; for ragged rows or text pass a dict of columns, "
                "for documents a list, and for other samples your DataLoader's collate_fn"
            )
        kept[name] = column
    return Table(kept, positional=True, reason="it is a tuple")
