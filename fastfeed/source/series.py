"""Lay time series end to end for sliding windows: sort the rows by series and time, and cut them at the gaps."""

import datetime
import operator
import os
from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from fastfeed.notices import notice
from fastfeed.source.arrays import Array, to_numpy
from fastfeed.source.columns import from_mapping, from_values
from fastfeed.source.slices import offsets_of
from fastfeed.source.table import Column, Table, Windows

GAP = 1.5  # of the smallest step: above what months and summer time differ by, and below one missing step
REARRANGED = "rearranged series"  # the trait of series that earlier releases took as they lay
HOUR = np.timedelta64(1, "h")


def from_series(series: Any, past: int, future: int, stride: int, groups: Any, time: Any, max_gap: Any) -> Table:
    if isinstance(series, str | os.PathLike):
        raise TypeError("windows() takes arrays or a table, and no path; read it first, as with pandas.read_csv")
    if hasattr(series, "ngroups"):
        raise TypeError("windows() takes no groupby; pass the DataFrame, and its keys as groups=")
    if isinstance(series, Sequence) and len(series) > 0 and np.ndim(series[0]) > 0:
        if groups is not None or time is not None:
            raise ValueError("`groups` and `time` are for one array or table of many series; a list of series has none")
        return _from_list(series, past, future, stride, max_gap)

    names = _names(series)
    group_names = _group_names(groups, series, names)
    has_names = isinstance(series, Mapping) or hasattr(series, "with_format") or group_names or time is not None
    is_named = names is not None and bool(has_names)  # a DataFrame that names nothing is one array
    if names is not None and is_named:
        values = _values(series, names)
    else:
        values = {0: series if isinstance(series, Array) else np.asarray(series)}
    rows = _rows(values)
    keys = {name: _take(values, name, "groups") for name in group_names}
    if groups is not None and not group_names:
        keys = {"groups": groups}
    if isinstance(time, str):
        time = _take(values, time, "time")

    index = _telling_index(series, keys, max_gap) if time is None else None
    line = _arrange(rows, keys, time if index is None else index, max_gap)
    if line.order is not None:
        values = {name: _reordered(column, line.order) for name, column in values.items()}
    table = Table(_served(values)) if is_named else Table({0: _column("series", values[0])}, positional=True)
    features = tuple(names) if names and not is_named else None
    table = replace(table, traits=() if index is None else (REARRANGED,))
    table = _checked(table, Windows(past, future, stride, line.offsets, line.times, features))
    lengths = np.diff(line.offsets)
    if line.gaps and (lost := int(lengths[lengths < past + future].sum())):
        notice(
            f"{line.gaps:,} gap(s) in time leave {lost:,} of {rows:,} rows in stretches too short for a window; "
            "fill the gaps, or pass max_gap if steps that far apart count as neighbours"
        )
    return table


def _from_list(series: Sequence[Any], past: int, future: int, stride: int, max_gap: Any) -> Table:
    """Match the columns of DataFrames by their names, and cut each at the gaps in its index."""
    features = next(filter(None, map(_names, series)), None)
    stretches = []
    for each in series:
        if (names := _names(each)) and features and names != features:
            if set(names) != set(features):
                raise ValueError(f"the series have different columns, {features} and {names}; give them all the same")
            each = each[features]
        if (index := _telling_index(each, {}, max_gap)) is None:
            stretches.append(each)
        else:
            line = _arrange(len(index), {}, index, max_gap)
            ordered = np.asarray(each) if line.order is None else np.asarray(each)[line.order]
            stretches += np.split(ordered, line.offsets[1:-1])
    column = _column("series", stretches)
    offsets = offsets_of([len(each) for each in stretches])
    column = replace(column.as_ragged(), rows=int(offsets[-1]), offsets=None)
    is_as_given = all(map(operator.is_, stretches, series))
    table = Table({0: column}, positional=True, traits=() if is_as_given else (REARRANGED,))
    return _checked(table, Windows(past, future, stride, offsets, None, features and tuple(features)))  # type: ignore[arg-type]


def _telling_index(series: Any, keys: dict[str, Any], max_gap: Any) -> Any:
    """Return a pandas index of times if it has gaps or is out of order. It then stands for the missing `time`."""
    index: Any = getattr(series, "index", None)
    if getattr(getattr(index, "dtype", None), "kind", None) != "M":
        if max_gap is not None:
            raise ValueError("max_gap needs to know when each row is; pass time= too")
        return None
    if index.freq is not None and index.is_monotonic_increasing and max_gap is None:  # such as working days
        return None
    line = _arrange(len(index), keys, index, max_gap)
    is_in_order = np.array_equal(line.order, _arrange(len(index), keys, None, None).order)  # type: ignore[arg-type]
    return None if is_in_order and not line.gaps else index


def _names(series: Any) -> list[Any] | None:
    """List the columns of a mapping, an Arrow table, a Dataset or a DataFrame."""
    if isinstance(series, Mapping):
        return list(series)
    names = getattr(series, "column_names", getattr(series, "columns", None))
    return None if names is None else list(names)


def _group_names(groups: Any, table: Any, names: list[Any] | None) -> list[str]:
    """List the columns that `groups` names. One string for each row is no list of names."""
    if isinstance(groups, str):
        return [groups]
    if not (names and isinstance(groups, list | tuple) and all(isinstance(name, str) for name in groups)):
        return []
    return [] if len(groups) == len(table[names[0]]) else list(groups)


def _values(table: Any, names: list[Any]) -> dict[Any, Any]:
    if hasattr(table, "with_format"):  # a Dataset, whose own format would turn every number into a Python one
        table = table.with_format("arrow")[:]
    return {name: table[name] for name in names if name != "__index_level_0__"}  # pandas' row numbers


def _rows(values: dict[Any, Any]) -> int:
    counts = {
        name: len(column) if isinstance(column, Sized) and getattr(column, "shape", None) != () else 0
        for name, column in values.items()
    }
    if len(set(counts.values())) != 1:
        raise ValueError(f"the columns differ in their number of rows ({counts}); give each step a value in each")
    return next(iter(counts.values()))


def _take(values: dict[Any, Any], name: str, argument: str) -> Any:
    if name not in values:
        known = "is one array" if list(values) == [0] else f"has only {list(values)}"
        raise ValueError(f"{argument} names the column {name!r}, and the series {known}; name a column of a table")
    return values.pop(name)


def _reordered(values: Any, order: np.ndarray) -> Any:
    if isinstance(values, Array):
        return values[order]
    return to_numpy(values)[order] if hasattr(values, "to_numpy") else [values[at] for at in order]


def _column(name: str, values: Any) -> Column:
    column = from_values(name, values)
    if not isinstance(column, Column) or not len(column.values):
        raise ValueError("the series hold no numbers; pass arrays of shape [time, ...]")
    return column


def _served(values: dict[Any, Any]) -> dict[Any, Column]:
    found = from_mapping(values) if values else {}
    kept = {name: each for name, each in found.items() if isinstance(each, Column) and each.offsets is None}
    if not kept:
        raise ValueError(f"beside `groups` and `time`, no column holds numbers (only {list(values)}); add one")
    if dropped := [name for name in found if name not in kept]:
        notice(
            f"windows leave out the columns {dropped}, which are not numbers of one shape; "
            "if one names the series or the time, pass it as groups= or time="
        )
    return kept


def _checked(table: Table, windows: Windows) -> Table:
    if not windows.counts.any():
        cure = "shorten it" if windows.times is None else "shorten it, or raise max_gap if gaps have cut the series"
        raise ValueError(
            f"the longest series has {np.diff(windows.offsets).max()} steps, "
            f"and a window needs {windows.past + windows.future}; {cure}"
        )
    return replace(table, windows=windows, reason="it is sliding windows")


class Timeline(NamedTuple):
    order: np.ndarray | None  # sorts the rows; None if they are in order already
    offsets: np.ndarray  # where each stretch without a gap begins
    times: np.ndarray | None  # sorted by `order`
    gaps: int


def _arrange(rows: int, keys: dict[str, Any], time: Any, max_gap: Any) -> Timeline:
    """Sort the series by their first rows, and each one's rows by `time` if that is given."""
    if not keys and time is None:
        return Timeline(None, np.array([0, rows]), None, 0)
    series = np.zeros(rows, np.int64)
    for name, key in keys.items():
        codes = _ranks(_filled(name, key, rows))
        series = _ranks(series * rows + codes)
    times = None if time is None else _as_times(time, rows)
    order = series.argsort(kind="stable") if times is None else np.lexsort((times, series))
    goes_on = np.diff(series[order]) == 0
    is_gap = np.zeros_like(goes_on)
    if times is not None:
        times = times[order]
        is_gap = _gaps(times, goes_on, order, max_gap)
    offsets = np.concatenate([[0], np.flatnonzero(~goes_on | is_gap) + 1, [rows]])
    return Timeline(order if (np.diff(order) < 0).any() else None, offsets, times, int(is_gap.sum()))


def _filled(name: str, given: Any, rows: int) -> np.ndarray:
    values = to_numpy(given)
    if values.shape != (rows,):
        what = "time" if name == "time" else "name"
        raise ValueError(f"{name} has shape {values.shape}; it needs one {what} for each of the {rows} rows")
    return values


def _ranks(values: np.ndarray) -> np.ndarray:
    """Number the distinct values in the order in which they first appear."""
    if values.dtype == object:  # these may not be comparable, as text and None are not
        values = np.array([repr(value) for value in values])
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]


def _as_times(given: Any, rows: int) -> np.ndarray:
    """Convert times to int64, floats or datetime64."""
    times = _filled("time", given, rows)
    if times.dtype.kind in "OUS":
        try:
            times = np.array([_as_datetime(value) for value in times.tolist()], "datetime64[us]")
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"time holds something that is no time ({error}); give numbers, dates, or text such as 2024-12-25 18:05"
            ) from error
    if times.dtype.kind not in "iufMm":
        raise ValueError(f"time holds {times.dtype} values; give numbers or dates")
    if (missing := np.flatnonzero(~np.isfinite(times))).size:
        raise ValueError(f"time is missing in {missing.size:,} row(s), first row {missing[0]}; drop or mend them")
    if times.dtype.kind in "Mm":
        return times.astype("datetime64[D]") if times.dtype in ("datetime64[M]", "datetime64[Y]") else times
    return times if times.dtype.kind == "f" else times.astype(np.int64)


def _as_datetime(value: Any) -> Any:
    if value is None or value != value:  # NaN and pandas' NaT
        return None
    if isinstance(value, str):
        value = datetime.datetime.fromisoformat(value)
    if not isinstance(value, datetime.date):
        raise TypeError(repr(value))
    has_zone = isinstance(value, datetime.datetime) and value.tzinfo
    return value.astimezone(datetime.UTC).replace(tzinfo=None) if has_zone else value  # type: ignore[attr-defined]


def _gaps(times: np.ndarray, goes_on: np.ndarray, order: np.ndarray, max_gap: Any) -> np.ndarray:
    steps = np.diff(times)
    if (repeats := np.flatnonzero(goes_on & (steps.astype(np.float64) == 0))).size:
        raise ValueError(
            f"rows {order[repeats[0]]} and {order[repeats[0] + 1]} are of one series and one time "
            f"({repeats.size:,} such pairs); name every column that tells series apart in groups=, or drop one row"
        )
    if max_gap is not None:
        return goes_on & (steps > _as_step(max_gap, steps.dtype) + _slack(times, steps[goes_on]))
    return goes_on & (steps / steps[goes_on].min() >= GAP) if goes_on.any() else goes_on


def _slack(times: np.ndarray, steps: np.ndarray) -> Any:
    """Return how far a regular step can exceed `max_gap`: by rounding, or for whole days by summer time's hour."""
    if times.dtype.kind == "f":
        return 2 * np.spacing(np.abs(times).max())
    if times.dtype.kind == "M" and len(steps) and steps.min() >= 23 * HOUR:
        return HOUR
    return np.zeros((), steps.dtype)


def _as_step(max_gap: Any, dtype: np.dtype) -> Any:
    if dtype.kind == "m":
        step = np.timedelta64(max_gap) if isinstance(max_gap, datetime.timedelta | np.timedelta64) else None
        if step is None or np.datetime_data(step.dtype)[0] in ("generic", "M", "Y") or not step > np.timedelta64(0):
            raise ValueError(f"max_gap={max_gap!r} is no length of time; pass one such as datetime.timedelta(days=3)")
        return step
    if isinstance(max_gap, np.timedelta64) or not (isinstance(max_gap, Real) and float(max_gap) > 0):
        raise ValueError(f"max_gap={max_gap!r} is no step between these times, which are numbers; pass one above 0")
    return max_gap
