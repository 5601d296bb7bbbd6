"""`split`: nothing on both sides, nothing lost, and nothing read twice."""

import copy
import pickle
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastfeed import FastFeed, as_columns, by_length, chats, masked, mix, split, windows
from tests.support.oracles import bert_tokenizer, column, no_warnings, numbered, numbers, plain


def indices(feed):
    return [origin.index for step in range(len(feed)) for row in feed.origins(step) for origin in row]


def documents(count):
    return [[at + 1] * (1 + at % 9) for at in range(count)]


SHAPES = {
    "rows": lambda count: (numbered(count) + 1, {}),
    "documents": lambda count: (documents(count), {"seq_len": 4}),
    "packs": lambda count: (documents(count), {"seq_len": 4, "pack": True}),
    "a stream with eos": lambda count: (torch.tensor([x for d in documents(count) for x in (*d, 0)]), {"eos_id": 0}),
    "a table": lambda count: ({"input_ids": documents(count), "label": [0] * count}, {}),
}


@given(st.sampled_from(list(SHAPES)), st.integers(2, 60), st.data(), st.integers(0, 3))
def test_the_sides_are_a_partition_that_keeps_the_wholes_numbers(shape, count, draw, seed):
    data, options = SHAPES[shape](count)
    held_out = draw.draw(st.integers(1, count - 1))
    feeds = [FastFeed(side, 3, device="cpu", **options) for side in split(data, held_out, seed=seed)]
    train, held = ({index + 1 for index in indices(feed)} for feed in feeds)
    assert len(held) == held_out and not train & held and train | held == set(range(1, count + 1))
    for feed, side in zip(feeds, (train, held), strict=True):
        rows = column(feed)
        assert ({row[0] for row in rows} if shape == "rows" else {x for row in rows for x in row} - {0}) == side


def test_the_choice_is_fixed_by_the_seed_alone_and_is_spread_over_sorted_data():
    def held(seed=0, **options):
        return sorted(numbers(FastFeed(split(numbered(2000), seed=seed)[1], 10, **options)))

    assert len(held()) == 100 and held()[:4] == [24, 32, 34, 64]  # saved states depend on it
    assert held() == sorted(held(rank=0, world_size=2) + held(rank=1, world_size=2))
    assert held() == sorted(numbers(FastFeed(split(numbered(2000))[1], 7, seed=9)))
    assert len(set(held()) & set(held(seed=1))) < 15
    assert min(np.bincount(np.array(held()) // 500)) > 12


@pytest.mark.parametrize("residency", ["device", "host"])
def test_a_stream_is_held_out_in_blocks_that_no_sample_crosses(hardware, tmp_path, residency):
    np.save(tmp_path / "stream.npy", np.arange(200_000, dtype=np.uint32))
    sides = split(tmp_path / "stream.npy", 0.1)
    seen = []
    for side, seq_len in zip(sides, (64, 50), strict=True):  # the blocks do not depend on it
        feed = FastFeed(side, 64, seq_len=seq_len, output="pair", device=hardware, residency=residency)
        inputs, targets = (torch.cat(each).cpu() for each in zip(*feed, strict=True))
        assert torch.equal(inputs, torch.tensor(indices(feed))[:, None] * seq_len + torch.arange(seq_len))
        assert torch.equal(targets, inputs + 1)
        seen.append(torch.cat([inputs, targets]).unique())
    assert not torch.isin(*seen).any()
    assert len(seen[0]) > 179_000 and 19_500 < len(seen[1]) <= 20_000
    assert int((seen[1].diff() > 1).sum()) + 1 == 4
    assert f" {20_000 - inputs.numel():,} left out" in repr(feed)


def test_a_split_of_a_split_gives_a_third_set():
    rest, test = split(torch.arange(100_000), 0.2)
    feeds = [FastFeed(side, 500, seq_len=20, shuffle=False) for side in (*split(rest, 0.25, seed=1), test)]
    starts = [numbers(feed) for feed in feeds]
    assert [[index * 20 for index in indices(feed)] for feed in feeds] == starts
    assert all((np.diff(column(feed)) == 1).all() for feed in feeds)
    assert [round(len(each) / 1000, 1) for each in starts] == [3, 1, 1]
    assert len({start for each in starts for start in each}) == sum(map(len, starts))
    rest, test = split(numbered(50), 10)
    assert sorted(x for side in (*split(rest, 10), test) for x in indices(FastFeed(side, 5))) == list(range(50))


def test_one_long_text_is_held_out_in_blocks(tokenizer, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{at:05}" for at in range(2000)))
    feeds = [FastFeed(side, 4, tokenizer=tokenizer, seq_len=50) for side in split(tmp_path / "a.txt", 0.1)]
    counts = [sum(int((batch["labels"] != -100).sum()) for batch in feed) for feed in feeds]
    assert counts == pytest.approx([9001, 1000], abs=2)


def test_text_is_tokenized_once_whatever_the_rows(tokenizer):
    texts = [f"text {at}" for at in range(20)]
    train, held = split(texts, 5)
    with mock.patch.object(type(tokenizer), "__call__", autospec=True, side_effect=type(tokenizer).__call__) as calls:
        first = FastFeed(train, 2, tokenizer=tokenizer, seq_len=32, pack=True)
        count = calls.call_count
        second = FastFeed(held, 2, tokenizer=copy.deepcopy(tokenizer), shuffle=False)
        FastFeed(mix([train, held], [1, 1]), 2, tokenizer=tokenizer)
    assert calls.call_count == count > 0
    assert sorted(indices(first) + indices(second)) == list(range(20))
    assert tokenizer.batch_decode(column(second), skip_special_tokens=True) == [texts[at] for at in indices(second)]
    assert plain(list(FastFeed(pickle.loads(pickle.dumps(held)), 2, tokenizer=tokenizer, shuffle=False))) == plain(
        second
    )


def test_a_dataset_is_read_once_under_a_builder_too():
    class Counted:
        reads = 0

        def __len__(self):
            return 12

        def __getitem__(self, at):
            self.reads += 1
            return {"input_ids": [5 + at % 9] * (1 + at)}

    for builder in (lambda side: side, by_length, lambda side, words=bert_tokenizer(): masked(side, words)):  # noqa: B008
        data = Counted()
        sides = [indices(FastFeed(builder(side), 2)) for side in split(data, 4)]
        assert data.reads == 12 and sorted(sides[0] + sides[1]) == list(range(12))


def test_no_token_is_copied(tmp_path):
    np.lib.format.open_memmap(tmp_path / "rows.npy", "w+", np.uint16, (20_000, 1024)).flush()
    FastFeed(split(tmp_path / "rows.npy")[0], 8, residency="host")  # compiles
    tracemalloc.start()
    feeds = [FastFeed(side, 8, residency="host") for side in split(tmp_path / "rows.npy")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6 and list(map(len, feeds)) == [2375, 125]  # of 41 MB
    assert sum(FastFeed(side, 8).nbytes for side in split(numbered(100))) == FastFeed(numbered(100), 8).nbytes


def test_a_conversation_stays_whole_however_each_side_cuts_it(tokenizer):
    def turns(at):
        roles = ["user", "assistant"] * 4 if at % 5 else ["user"]
        return {"messages": [{"role": role, "content": f"<{at}>"} for role in roles]}

    tokenizer = copy.deepcopy(tokenizer)
    records = [turns(at) for at in range(20)]
    for train, held in (split(chats(records, tokenizer), 4), [chats(side, tokenizer) for side in split(records, 4)]):
        with pytest.warns(UserWarning, match="4 conversation"):
            feeds = FastFeed(train, 1, seq_len=64), FastFeed(held, 1, seq_len=256)
        assert len(feeds[0]) > 12 and len(feeds[1]) == 4
        assert sorted(x for feed in feeds for x in set(indices(feed))) == [at for at in range(20) if at % 5]
        for step, batch in enumerate(feeds[0]):
            assert f"<{feeds[0].origins(step)[0][0].index}>" in tokenizer.decode(batch["input_ids"][0])


def test_rows_that_only_one_side_parts_or_cuts_do_not_overlap():
    rows = torch.tensor([[at + 1, at + 1, 0, at + 1, at + 1, 0] for at in range(20)])
    train, held = split(rows, 5)
    with pytest.warns(UserWarning, match="hold end-of-text"):
        feeds = FastFeed(train, 2, eos_id=0, pack=True), FastFeed(held, 2, eos_id=0)
    assert sorted(x for feed in feeds for x in set(indices(feed))) == list(range(20))
    train, held = split(documents(20), 5)
    feeds = FastFeed(by_length(train), 2, seq_len=3), FastFeed(held, 2)
    assert sorted(x for feed in feeds for x in set(numbers(feed))) == list(range(1, 21))


def test_sides_that_could_overlap_are_refused():
    train, held = split(torch.arange(500) % 7)
    FastFeed(train, 2, eos_id=0)
    with pytest.raises(ValueError, match=r"73 documents or rows and this one reads it as a run of 500 tokens"):
        FastFeed(held, 2, seq_len=4)


def test_a_mixtures_held_out_side_serves_each_row_once_in_every_epoch():
    train, held = split(mix({"a": numbered(100), "b": numbered(50) + 1000}, [1, 3]), 0.1)
    feed = FastFeed(held, 4, shuffle=False)
    with no_warnings():
        rows = sorted(numbers(feed))
        assert rows == sorted(numbers(feed)) and len(set(rows)) == 15 and sum(row >= 1000 for row in rows) == 5
    trained = numbers(FastFeed(train, 4))
    assert not set(rows) & set(trained) and sum(row >= 1000 for row in trained) == 101


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4), st.integers(1, 4), st.integers(1, 7), st.floats(0.05, 0.4))
def test_windows_are_split_by_time_with_no_step_on_both_sides(lengths, past, stride, share):
    series = [torch.arange(length) + 1000 * at for at, length in enumerate([100, *lengths])]
    data = windows(series, past, 2, stride=stride)

    def rows(side):
        feed = FastFeed(side, 1000, shuffle=False, device="cpu")
        return torch.cat(feed.batch_at(0), 1), indices(feed)

    whole, _ = rows(data)
    (train, train_indices), (held, held_indices) = map(rows, split(data, share))
    assert torch.equal(train, whole[train_indices]) and torch.equal(held, whole[held_indices])
    assert len(held) == max(round(share * len(whole)), 1)
    first_held = {at: min(held[held // 1000 == at].tolist(), default=1e9) for at in range(len(series))}
    assert train.tolist() == [row for row in whole.tolist() if row[-1] < first_held[row[0] // 1000]]


def test_a_time_column_gives_every_series_the_same_cutoff():
    day = np.concatenate([np.arange(100), np.arange(50), np.arange(70, 100)])
    table = {"shop": np.repeat(["a", "b", "c"], [100, 50, 30]), "day": day, "when": day}
    sides = split(windows(table, 4, 1, groups="shop", time="day"), 20)
    train, held = (FastFeed(side, 1000).batch_at(0) for side in sides)
    assert (train["future_when"].max(), held["past_when"].min(), len(held["past_when"])) == (85, 86, 20)
    with pytest.warns(UserWarning, match="seed=3 has no effect"):
        FastFeed(split(windows(np.arange(50), 2, 1), seed=3)[0], 2)


@pytest.mark.parametrize(
    ("data", "held_out", "message"),
    [
        (numbered(5), 0, "held_out=0 is too small"),
        (numbered(5), 1.0, "held_out=1.0 is not a share"),
        (numbered(5), float("nan"), "is not a share"),
        (numbered(5), "5%", "is not a number"),
        (numbered(5), 5, "none of the 5 documents or rows"),
        (as_columns({"x": [1.0]}), 0.5, "none of the 1 documents or rows"),
        (torch.arange(5000), 0.01, "none holds a whole sample of seq_len=1024"),
        (windows(np.arange(6), 3, 1), 0.5, "every window shares a step"),
        (mix([numbered(5)] * 2, [1, 1]), 2, "how many of each source"),
    ],
)
def test_what_cannot_be_split_is_refused(data, held_out, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FastFeed(split(data, held_out)[1], 1)


def test_a_bad_id_is_named_by_its_place_in_the_whole():
    rows = numbered(30)
    rows[17, 2] = 999
    with pytest.raises(ValueError, match="token 999 at row 17, column 2"):
        [FastFeed(side, 1, vocab_size=50) for side in split(rows, 0.5)]


def test_a_share_of_documents_that_is_another_share_of_tokens_is_named():
    with pytest.warns(UserWarning, match=r"takes 1 of 3 documents, which hold \d+"):
        FastFeed(split([[1] * 900, [2] * 800, [3] * 700], 0.05)[1], 1, device="cpu")


def test_a_split_that_was_not_unpacked_is_refused():
    with pytest.raises(TypeError, match="unpack a split"):
        FastFeed(split(numbered(20)), 2)
