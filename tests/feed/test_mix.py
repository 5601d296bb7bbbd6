"""Mixtures: their order against plain Python, their batches against each source's own feed, and their resume."""

import collections
import copy
import itertools
import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfeed import FastFeed, as_columns, by_length, chats, in_16_bits, masked, mix, windows
from fastfeed.hints import most_targets
from tests.support import oracles
from tests.support.oracles import bert_tokenizer, column, no_waits, no_warnings, numbered, numbers, plain

APART = 10_000


def sources(sizes):
    return [numbered(size) + at * APART for at, size in enumerate(sizes)]


def served(*passes):
    return [divmod(number, APART) for batches in passes for number in numbers(batches)]


def assert_whole_passes(rows, sizes):
    for at, size in enumerate(sizes):
        own = [row for source, row in rows if source == at]
        assert all(len(set(own[low : low + size])) == len(own[low : low + size]) for low in range(0, len(own), size))


WEIGHTS = st.one_of(st.integers(0, 9), st.floats(1e-3, 1e3))
MIXTURES = st.lists(st.tuples(st.integers(1, 40), WEIGHTS), min_size=1, max_size=8).filter(
    lambda pairs: any(weight for _, weight in pairs)
)


@settings(max_examples=30)
@given(MIXTURES, st.integers(1, 9), st.integers(0, 99))
@pytest.mark.slow
def test_shares_hold_at_every_point_and_no_row_repeats_within_a_pass(mixture, batch_size, seed):
    sizes, weights = zip(*mixture, strict=True)
    feed = FastFeed(mix(sources(sizes), weights), batch_size, seed=seed, device="cpu")
    rows = served(feed, feed, feed)
    assert rows == oracles.mixed(sizes, {0: weights}, seed, 3 * sum(sizes))
    counts = np.eye(len(sizes))[[source for source, _ in rows]].cumsum(0)
    due = np.arange(1, len(rows) + 1)[:, None] * np.array(weights) / sum(weights)
    assert np.abs(counts - due).max() <= (len(sizes) - 1) / 2 + 1e-9
    assert_whole_passes(rows, sizes)


def test_each_pass_and_each_source_has_an_order_of_its_own():
    rows = served(FastFeed(mix(sources([50, 50, 900]), [1, 1, 0]), 10))
    passes = [tuple(row for source, row in rows[low : low + 100] if source == at) for low in (0, 100) for at in (0, 1)]
    assert len(set(passes)) == 4 and {tuple(sorted(each)) for each in passes} == {tuple(range(50))}


@pytest.mark.filterwarnings("ignore:with shuffle=False")
@pytest.mark.parametrize("shuffle", [True, False])
def test_every_backend_serves_the_same_rows_over_a_change_of_weights(device, backend, shuffle):
    sizes = [150, 170, 200]
    options = {"shuffle": shuffle, "device": device, "backend": backend, "rank": 1, "world_size": 3}
    state = FastFeed(mix(sources(sizes), [1, 1, 6]), 7, **options).state_dict() | {"epoch": 1, "position": 480}
    feed = FastFeed(mix(sources(sizes), [5, 0, 2]), 7, **options)
    feed.load_state_dict(state)
    with no_waits(device):
        batches = list(feed)
    expected = oracles.mixed(sizes, {0: [1, 1, 6], 1000: [5, 0, 2]}, 0, 1040)
    if not shuffle:
        drawn = collections.defaultdict(itertools.count)
        expected = [(source, next(drawn[source]) % sizes[source]) for source, _ in expected]
    assert served(batches)[:-1] == expected[1007:1014] + expected[1028:1034]
    assert (batches[-1]["labels"][-1] == -100).all()  # filler


def test_positions_past_32_bits_keep_their_shares(device):
    feed = FastFeed(mix(sources([200, 300]), [1, 2]), 6, shuffle=False, device=device)
    epoch = 3 * 2**40
    first = epoch * 500 // 3
    expected = [(1, 2 * first % 300), (0, first % 200), (1, (2 * first + 1) % 300)]
    drift = epoch * 500 / 2**61  # a third is not exact in 60 bits
    assert drift < 0.01 and served([feed.batch_at(0, epoch)])[:3] == expected


def kinds(folder, length=8):
    random = np.random.default_rng(0)
    documents = [random.integers(1, 900, random.integers(1, 20)).tolist() for _ in range(14)]
    short = [random.integers(1, 900, random.integers(2, 7)).tolist() for _ in range(12)]
    np.save(folder / "rows.npy", random.integers(1, 60_000, (9, length)).astype(np.uint16))
    return {
        "documents": documents,
        "file": folder / "rows.npy",
        "masks": {"input_ids": short, "loss_mask": [[0] + [1] * (len(ids) - 1) for ids in short]},
        "stream": torch.from_numpy(random.integers(1, 900, 100)),
        "wide": torch.from_numpy(random.integers(70_000, 99_000, (7, length))),
    }


def rows_of(batches):
    names = [name for name in batches[0] if name != "use_cache"]
    return [dict(zip(names, row, strict=True)) for row in zip(*(column(batches, name) for name in names), strict=True)]


@pytest.mark.parametrize("residency", ["device", "host"])
@pytest.mark.parametrize("pack", [False, True])
def test_a_row_is_what_its_source_alone_would_serve(device, tmp_path, pack, residency):
    named = kinds(tmp_path)
    feed = FastFeed(mix(named, [3, 1, 2, 1, 1]), 8, pack=pack, device=device, residency=residency)
    alone = {}
    for name, data in named.items():
        own = FastFeed(data, 1, seq_len=8, pack=pack and name != "stream", shuffle=False, device="cpu")
        for step, row in enumerate(rows_of(list(own))):
            if pack and name == "stream":
                row |= {"labels": [-100, *row["labels"][1:]], "position_ids": list(range(8))}
            alone.setdefault(tuple((name, index) for _, index in own.origins(step)[0]), []).append(row)
    named["wide"] += 1  # the feed has its own copy
    batches = list(feed)
    origins = [tuple(row) for step in range(len(feed)) for row in feed.origins(step)]
    assert {row[0].source for row in origins} == set(named)
    assert all(row in alone[origin] for row, origin in zip(rows_of(batches), origins, strict=True))
    targets = batches[0]["shift_labels"]
    assert most_targets(targets, -100) == int((targets != -100).sum())


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 9), st.integers(0, 3)), max_size=5))
@pytest.mark.slow
def test_a_schedule_on_changing_ranks_repeats_and_loses_nothing(stages):
    sizes = [11, 7, 23]
    rows, phases, state = [], {}, None
    for batch_size, world_size, steps, weight in stages:
        weights = [weight, 2, 1]
        if not phases or weights != list(phases.values())[-1]:
            phases[len(rows)] = weights
        options = {"world_size": world_size, "device": "cpu", "seed": 5 if state is None else 6}
        feeds = [FastFeed(mix(sources(sizes), weights), batch_size, rank=at, **options) for at in range(world_size)]
        for feed in feeds if state else ():
            feed.load_state_dict(state)
        endless = [itertools.chain.from_iterable(itertools.repeat(feed)) for feed in feeds]
        for step in itertools.islice(zip(*endless, strict=True), steps):
            rows += [divmod(labels[0], APART) for labels in column(step, "labels") if labels[0] != -100]
        state = json.loads(json.dumps(feeds[-1].state_dict()))
    assert_whole_passes(rows, sizes)
    assert rows == oracles.mixed(sizes, phases, 5, len(rows))


def test_earlier_steps_are_looked_up_under_the_weights_of_their_time():
    first = FastFeed(mix(sources([30, 50]), [9, 1]), 4)
    seen = list(itertools.islice(first, 7))
    second = FastFeed(mix(sources([30, 50]), [1, 9]), 4)
    second.load_state_dict(first.state_dict())
    seen += list(second)
    assert served(seen) == oracles.mixed([30, 50], {0: [9, 1], 28: [1, 9]}, 0, 80)
    for feed in (second, copy.deepcopy(second), pickle.loads(pickle.dumps(second))):
        assert plain([feed.batch_at(step) for step in range(20)]) == plain(seen)
    second.set_epoch(0)
    assert plain(list(second)) == plain(seen)


def test_only_a_mixture_saves_weights_and_its_state_does_not_grow_under_the_same_shares():
    assert "weights" not in FastFeed(numbered(9), 2).state_dict()
    data = dict(zip("ab", sources([9, 9]), strict=True))
    first = FastFeed(mix(data, [7, 3]), 2)
    next(iter(first))
    second = FastFeed(mix(dict(reversed(data.items())), {"a": 0.7, "b": 0.3}), 2)
    second.load_state_dict(first.state_dict())
    assert second.state_dict() == first.state_dict()
    assert second.state_dict()["weights"] == [[0, [7, 3]]]


def test_a_packed_mixture_takes_the_seed_of_its_state():
    documents = [[[source * 100 + at] * (1 + at % 7) for at in range(40)] for source in (1, 2)]
    first, second = (FastFeed(mix(documents, [1, 3]), 3, seq_len=8, pack=True, seed=seed) for seed in (1, 2))
    second.load_state_dict(first.state_dict())
    assert plain(list(second)) == plain(list(first))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"weights": None}, "'weights' is None"),
        ({"weights": [[3, [1, 1]]]}, "'weights' is"),
        ({"weights": [[0, [1]]]}, "'weights' is"),
        ({"weights": [[0, [0, 0]]]}, "'weights' is"),
        ({"version": 99}, "upgrade"),
    ],
)
def test_a_damaged_state_is_refused(edit, message):
    feed = FastFeed(mix(sources([5, 5]), [1, 1]), 2)
    with pytest.raises(ValueError, match=message):
        feed.load_state_dict(feed.state_dict() | edit)


def test_a_state_for_other_sources_is_refused_by_name():
    state = FastFeed(mix(sources([5, 6]), [1, 1]), 2).state_dict()
    with pytest.raises(ValueError, match="documents of source 1 was 6 and is 7"):
        FastFeed(mix(sources([5, 7]), [1, 1]), 2).load_state_dict(state)
    with pytest.raises(ValueError, match="with a weight of 0"):
        FastFeed(mix(sources([5, 6, 2]), [1, 1, 1]), 2).load_state_dict(state)


def test_repr_gives_each_share_and_its_passes():
    text = repr(FastFeed(mix(dict(zip(("web", "code"), sources([80, 20]), strict=True)), [7, 3]), 4))
    assert "'web' 70.0% (0.875 passes an epoch)" in text and "'code' 30.0% (1.5 passes an epoch)" in text


def test_a_mixture_in_a_mixture_multiplies_the_shares():
    a, b, c = sources([40, 40, 40])
    feed = FastFeed(mix({"x": mix([a, b], [3, 1]), "y": c}, [2, 1]), 120)
    assert collections.Counter(row[0].source for row in feed.origins(0)) == {"x/0": 60, "x/1": 20, "y": 40}


def test_an_unshuffled_mixture_says_that_its_epochs_differ():
    feed = FastFeed(mix(sources([4, 4]), [3, 1]), 8, shuffle=False)
    with no_warnings():
        first = served(feed)
        evaluation = feed.for_evaluation()
        assert served(evaluation) == served(evaluation) == first
    with pytest.warns(UserWarning, match="each epoch has other rows"):
        assert served(feed) != first


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], "1 weights for 2 sources"),
        ([1, -1], "weight of source 'b' is -1"),
        ([float("nan"), 1], "weight of source 'a' is nan"),
        ([1, float("inf")], "weight of source 'b' is inf"),
        ([1, "2"], "weight of source 'b'"),
        ([True, 1], "weight of source 'a'"),
        ([0, 0], "all 0"),
        ({"a": 1, "c": 1}, "weights names"),
        (0.5, "weights is a float"),
    ],
)
def test_bad_weights_are_refused_by_name(weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mix({"a": numbered(3), "b": numbered(3)}, weights)


TABLE = {"x": torch.zeros(3, 2), "y": torch.zeros(3)}


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (numbered(3, 4), numbered(3, 6), "row lengths .4 in source 'a', 6 in source 'b'"),
        (numbered(3), TABLE, "source 'a' is language-model data, and source 'b' is columns"),
        (numbered(3), numbered(3) - 2, "token -2 at row 0, column 0 of source 'b'"),
        (numbered(3), torch.arange(3), "source 'b': the stream has 3 tokens"),
        (numbered(3), 7, "source 'b': tokens is a int"),
        (TABLE, {"x": torch.zeros(3, 2)}, "the columns differ.*source 'b'"),
        (TABLE, TABLE | {"x": torch.zeros(3, 5)}, "column 'x' differs in shape"),
        (TABLE, TABLE | {"y": torch.zeros(3).double()}, "column 'y' differs in type"),
        (TABLE, in_16_bits(TABLE), "the builders differ"),
        (windows(torch.zeros(9), 2, 1), windows(torch.zeros(9), 3, 1), "the builders differ"),
    ],
)
def test_sources_that_do_not_fit_together_are_refused_by_name(a, b, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FastFeed(mix({"a": a, "b": b}, [1, 1]), 2)


def test_sources_of_different_tokenizers_are_refused_by_name(tokenizer):
    records = [{"question": "a", "answer": "b"}]
    other = oracles.spacing_tokenizer()
    with pytest.raises(ValueError, match=r"different tokenizers \(source 0 by .*source 1 by"):
        FastFeed(mix([chats(records, copy.deepcopy(tokenizer)), chats(records, other)], [1, 1]), 1, seq_len=64)


def test_tables_keep_their_columns_together(device, backend):
    def table(count, base, longest):
        ids = [[base + at] * (1 + at % longest) for at in range(count)]
        return {"input_ids": ids, "label": list(range(base, base + count))}

    data = mix([table(130, 0, 3), table(140, 1000, 1)], [1, 3])
    feed = FastFeed(as_columns(data), 135, device=device, backend=backend)
    for step, batch in enumerate(feed):
        labels = batch["labels"].tolist()
        assert labels == [1000 * source + index for [(source, index)] in feed.origins(step)]
        assert labels == batch["input_ids"][:, 0].tolist()
        assert batch["attention_mask"].sum(1).tolist() == [1 + at % 3 if at < 1000 else 1 for at in labels]


def test_windows_never_cross_two_sources():
    series = [torch.arange(10.0), torch.arange(100.0, 107.0)]
    [(past, future)] = FastFeed(windows(mix(series, [7, 4]), 3, 1), 11)
    starts = [*range(7), *range(100, 104)]
    assert sorted(torch.cat([past, future], 1).tolist()) == [list(range(start, start + 4)) for start in starts]


def test_a_row_that_an_epoch_repeats_gets_a_new_mask_each_time(device):
    rows = [5 + torch.arange(count * 64).view(count, 64) % 9 for count in (1, 7)]
    [batch] = FastFeed(masked(mix(rows, [1, 0]), bert_tokenizer(), 0.5), 8, device=device)
    assert len({tuple(row) for row in batch["labels"].tolist()}) == 8
    assert most_targets(batch["labels"], -100) == int((batch["labels"] != -100).sum())


def test_grouping_by_length_keeps_an_epochs_shares_and_changes_weights_only_between_epochs():
    documents = [[[source + 1] * (1 + at % 30) for at in range(100)] for source in range(2)]
    first, second = (FastFeed(by_length(mix(documents, weights)), 5) for weights in ([3, 1], [1, 3]))
    batches = iter(first)
    seen = [next(batches)]
    with pytest.raises(ValueError, match="between two epochs"):
        second.load_state_dict(first.state_dict())
    seen += batches
    assert collections.Counter(numbers(seen)) == {1: 150, 2: 50}
    assert sum(batch["input_ids"].numel() for batch in seen) < 1.3 * sum(
        batch["attention_mask"].sum() for batch in seen
    )
    second.load_state_dict(first.state_dict())
    assert collections.Counter(numbers(second)) == {1: 50, 2: 150}


def test_labels_that_stand_for_other_classes_are_refused():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"x": [0.5, 1.5], "label": [0, 1]})
    sources = [table.cast_column("label", datasets.ClassLabel(names=names)) for names in (["no", "yes"], ["yes", "no"])]
    with pytest.raises(ValueError, match="differs in its classes"):
        FastFeed(mix(sources, [1, 1]), 2)
