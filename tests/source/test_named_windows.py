"""Windows over a table with named columns, group keys and a time column."""

import datetime
import zoneinfo

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastfeed import FastFeed, in_16_bits, mix, windows
from tests.support.oracles import no_warnings

pytestmark = pytest.mark.filterwarnings("ignore:.*too short for a window")


def spans(data, name="x"):
    batch = FastFeed(data, 10_000, shuffle=False, device="cpu").batch_at(0)
    return torch.cat([batch[f"past_{name}"], batch[f"future_{name}"]], 1).tolist()


@given(st.sets(st.tuples(st.sampled_from("ab"), st.integers(0, 1), st.integers(0, 12)), min_size=9), st.randoms())
def test_the_windows_are_exactly_the_runs_of_one_series_with_no_gap(cells, random):
    rows = sorted(cells | {("c", 0, day) for day in range(3)})
    random.shuffle(rows)
    shop, item, day = map(list, zip(*rows, strict=True))
    data = windows(
        {"shop": shop, "item": item, "day": day, "x": range(len(rows))}, 2, 1, groups=["shop", "item"], time="day"
    )
    runs = [[(shop, item, day + ahead) for ahead in range(3)] for shop, item, day in rows]
    assert sorted(spans(data)) == sorted([rows.index(row) for row in run] for run in runs if set(run) <= set(rows))


def test_columns_keep_their_dtypes_and_shapes(device, backend):
    table = {
        "sales": torch.arange(9.0),
        "open": torch.arange(9) % 2 == 0,
        "labels": torch.arange(18).view(9, 2) * 40_000,
        "price": torch.arange(9).bfloat16(),
    }
    data = in_16_bits(windows(table | {"day": list(range(8, -1, -1))}, 3, 2, stride=2, time="day"))
    [batch] = FastFeed(data, 4, shuffle=False, device=device, backend=backend)
    assert list(batch) == [f"{half}_{name}" for half in ("past", "future") for name in table]
    for name, values in table.items():
        expected = torch.stack([values.flip(0)[start : start + 5] for start in (0, 2, 4)])
        actual = torch.cat([batch[f"past_{name}"], batch[f"future_{name}"]], 1).cpu()
        assert actual.dtype == values.dtype and torch.equal(actual, expected)


@pytest.mark.parametrize("kind", ["pandas", "arrow", "datasets"])
def test_every_kind_of_table_works(kind):
    pandas = pytest.importorskip("pandas")
    days = pandas.to_datetime(["2024-01-04", "2024-01-01", "2024-01-02", "2024-01-05", "2024-01-06"])
    table = pandas.DataFrame({"k": ["a"] * 5, "day": days, "x": np.float32([4, 1, 2, 5, 6]), "note": list("abcde")})
    table.index = [9, 7, 5, 3, 1]
    if kind != "pandas":
        table = pytest.importorskip("pyarrow").Table.from_pandas(table, preserve_index=False)
    if kind == "datasets":
        table = pytest.importorskip("datasets").Dataset(table).shuffle(0)
    with pytest.warns(UserWarning, match=r"leave out the columns \['note'\]"):
        data = windows(table, 1, 1, groups="k", time="day")
    assert spans(data) == [[1, 2], [4, 5], [5, 6]]
    assert FastFeed(data, 1).batch_at(0)["past_x"].dtype == torch.float32


def test_a_frame_that_names_no_column_is_one_array_as_released():
    frame = pytest.importorskip("pandas").DataFrame({"a": [1.0, 2, 3, 4], "b": [5.0, 6, 7, 8]})
    [(past, future)] = FastFeed(windows(frame, 1, 1, groups=["a", "a", "b", "b"]), 2, shuffle=False)
    assert (past.tolist(), future.tolist()) == ([[[1, 5]], [[3, 7]]], [[[2, 6]], [[4, 8]]])


ROME = zoneinfo.ZoneInfo("Europe/Rome")
STEPS = [0, 1, 2, 3, 5, 6]


@pytest.mark.parametrize(
    "time",
    [
        [datetime.date(2023, 1 + at, 1) for at in STEPS],
        np.datetime64("2023-01") + np.array(STEPS),
        [datetime.datetime(2024, 3, 29, tzinfo=ROME) + datetime.timedelta(at) for at in STEPS],  # into summer time
        [f"2024-12-25 18:0{at}" for at in STEPS],
        np.array(STEPS) * 0.1,
        np.uint8(STEPS),
        torch.tensor(STEPS) + 2**60,
    ],
)
def test_a_missing_step_is_a_gap_and_an_uneven_calendar_is_not(time):
    with no_warnings():
        assert spans(windows({"x": STEPS}, 1, 1, time=time)) == [[0, 1], [1, 2], [2, 3], [5, 6]]


def test_max_gap_bridges_weekends_and_rows_that_gaps_strand_are_counted():
    days = np.busday_offset("2024-01-01", [*range(8), 20])
    table = {"x": range(9), "day": days}
    with pytest.warns(UserWarning, match=r"2 gap.s. in time leave 4 of 9 rows"):
        assert len(spans(windows(table, 3, 1, time="day"))) == 2
    assert len(spans(windows(table, 3, 1, time="day", max_gap=datetime.timedelta(days=3)))) == 5
    [(past, _)] = FastFeed(windows(np.arange(4), 1, 1, time=[0, 1, 3, 6], max_gap=2), 9, shuffle=False)
    assert past.tolist() == [[0], [1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "when"}, "time names the column 'when'"),
        ({"groups": ["x", "shop"]}, "groups names the column 'shop'"),
        ({"time": [1, 2, 2, 3]}, "rows 1 and 2 are of one series and one time"),
        ({"time": [1, 2, float("nan"), 3]}, "time is missing in 1 row.s., first row 2"),
        ({"time": ["2024-01-01", None, "2024-01-03", "2024-01-04"]}, "first row 1"),
        ({"time": ["25/12/24"] * 4}, "is no time"),
        ({"time": [True] * 4}, "time holds bool"),
        ({"time": [1, 2]}, "each of the 4 rows"),
        ({"max_gap": 2}, "pass time= too"),
        ({"time": "x", "max_gap": 1}, "no column holds numbers"),
        ({"time": [1, 2, 3, 4], "max_gap": datetime.timedelta(1)}, "which are numbers"),
        ({"time": np.arange(4).astype("datetime64[D]"), "max_gap": 2}, "is no length of time"),
        ({"time": [1, 2, 4, 5]}, "raise max_gap"),
    ],
)
def test_bad_keys_and_times_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        windows({"x": [1, 2, 3, 4]}, 2, 1, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_makes_no_gap(dtype):
    table = {"time": np.arange(500, dtype=dtype) * dtype(0.1), "x": range(500)}
    assert len(spans(windows(table, 2, 1, time="time", max_gap=0.1))) == 498


def test_summer_time_makes_no_gap_between_days():
    days = [datetime.datetime(2024, 10, day, tzinfo=zoneinfo.ZoneInfo("Europe/Rome")) for day in (26, 27, 28, 30)]
    data = windows({"day": days, "x": range(4)}, 1, 1, time="day", max_gap=datetime.timedelta(days=1))
    assert spans(data) == [[0, 1], [1, 2]]


@pytest.mark.parametrize("wrap", [lambda frame: frame, lambda frame: [frame]], ids=["alone", "in a list"])
def test_times_in_an_index_sort_the_rows_and_cut_them_at_gaps(wrap):
    def pairs(frame, **options):
        batch = FastFeed(windows(wrap(frame), 1, 1, **options), 9, shuffle=False, device="cpu").batch_at(0)
        return torch.cat(batch, 1).flatten(1).tolist()

    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": np.arange(5.0)}, pandas.date_range("2024-01-04", periods=5))
    every = [[0, 1], [1, 2], [2, 3], [3, 4]]
    with no_warnings():
        assert pairs(frame) == pairs(frame.iloc[::-1]) == every
        assert pairs(frame.set_index(pandas.bdate_range("2024-01-04", periods=5))) == every
        assert pairs(frame.drop(frame.index[2])) == [[0, 1], [3, 4]]
        assert pairs(frame.drop(frame.index[2]), max_gap=datetime.timedelta(days=2)) == [[0, 1], [1, 3], [3, 4]]
    with pytest.raises(ValueError, match="groups="):
        pairs(pandas.concat([frame, frame]))


def test_a_state_from_before_the_index_counted_goes_on():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": np.arange(9.0)}, pandas.date_range("2024-01-04", periods=9)).iloc[::-1]
    next(iter(before := FastFeed(windows(frame.to_numpy().copy(), 1, 1), 4)))
    with pytest.warns(UserWarning, match="by their index"):
        (feed := FastFeed(windows(frame, 1, 1), 4)).load_state_dict(before.state_dict() | {"version": 4})
    assert len(list(feed)) == 1


def test_tables_served_as_one_array_must_agree_on_their_columns():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]})
    past, _ = FastFeed(windows([frame, frame[["b", "a"]]], 1, 1), 2, device="cpu").batch_at(0)
    assert past.tolist() == [[[1, 3]]] * 2
    with pytest.raises(ValueError, match="different columns"):
        windows([frame, frame.rename(columns={"b": "c"})], 1, 1)
    with pytest.raises(ValueError, match="give them in one order"):
        FastFeed(mix([windows(frame, 1, 1), windows(frame[["b", "a"]], 1, 1)], [1, 1]), 2)
