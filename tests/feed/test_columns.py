import collections
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from fastfeed import FastFeed, by_length, in_16_bits, masked, windows
from fastfeed.feed.columns import store
from tests.support.column_sources import SOURCES, Bert, sentences
from tests.support.documents import distinct, message_lengths
from tests.support.oracles import IGNORE, column, no_waits, plain, shuffled

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]


def assert_same(batches, expected):
    for batch, reference in zip(batches, expected, strict=True):
        pairs = (
            [(batch[name], reference[name]) for name in {**batch, **reference}]
            if isinstance(batch, dict)
            else zip(batch, reference, strict=True)
        )
        for actual, wanted in pairs:
            assert (actual.dtype, actual.shape, actual.is_contiguous()) == (wanted.dtype, wanted.shape, True)
            assert actual.tolist() == wanted.tolist()


@pytest.mark.slow
def test_any_dtype_and_shape_gives_what_dataloader_gives(device, backend):
    shapes = [(), (3,), (2, 8)] * 5
    tensors = [(torch.rand(11, *shape) * 120).to(dtype) for dtype, shape in zip(DTYPES, shapes, strict=False)]
    order = [shuffled(position, 11, 0, 0) for position in range(11)]
    batches = list(FastFeed(TensorDataset(*tensors), 4, device=device, backend=backend))
    assert type(batches[0]) is tuple and batches[0][0].device == device
    assert_same(batches, DataLoader(TensorDataset(*tensors), 4, sampler=order))


@pytest.mark.parametrize(
    ("low", "high", "size"),
    [(0, 255, 1), (-100, 50_256, 2), (0, 65_536, 4), (2**62, 2**62 + 9, 1), (-(2**63), 2**63 - 1, 8)],
)
def test_integers_are_stored_narrow_and_restored(device, backend, low, high, size):
    feed = FastFeed((torch.tensor([low, high, low + 1]),), 3, shuffle=False, device=device, backend=backend)
    assert plain(feed) == [[[low, high, low + 1]]] and feed.nbytes == 3 * size


class Items(Dataset):
    def __init__(self, make):
        self.make, self.reads = make, 0

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.reads += 1
        return self.make(index)


@pytest.mark.parametrize(
    "make",
    [
        lambda i: (torch.full((2, 3), i / 2), i),
        lambda i: {"x": np.full(3, i, np.float32), "y": i / 2, "z": i > 2},
        lambda i: torch.full((2,), i).bfloat16(),
    ],
)
def test_a_map_style_dataset_is_read_only_while_the_feed_loads(make):
    feed = FastFeed(dataset := Items(make), 2, shuffle=False)
    for _ in range(2):
        assert_same(feed, DataLoader(Items(make), 2))
    assert dataset.reads == 5


def test_a_datasets_table_gives_what_its_torch_format_gives(tmp_path):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"x": np.random.rand(7, 2, 3).tolist(), "y": range(7), "z": [True] * 7})
    for each in (table, table.cast_column("x", datasets.Array2D((2, 3), "float32")), table.select([5, 1, 2])):
        assert_same(FastFeed(each.with_format("torch"), 3, shuffle=False), DataLoader(each.with_format("torch"), 3))
    table.save_to_disk(tmp_path, num_shards=2)
    assert plain(FastFeed(tmp_path, 7, shuffle=False)) == plain(FastFeed(table, 7, shuffle=False)) == [table.to_dict()]
    doubled = table.with_transform(lambda rows: {"y": [2 * y for y in rows["y"]]})
    assert column(FastFeed(doubled, 3, shuffle=False), "y") == list(range(0, 14, 2))


def test_ragged_columns_are_padded_to_the_batchs_longest_row(device, backend):
    ids = [torch.tensor(d, dtype=torch.int64) for d in distinct([3, 1, 7, 0, 2, 300, 5])]
    table = {"input_ids": ids, "labels": [row[:2] % 3 for row in ids], "audio": [torch.rand(n, 2) for n in range(1, 8)]}
    order = torch.tensor([shuffled(position, 7, 0, 0) for position in range(7)]).split(2)
    pads = {"input_ids": 9, "labels": IGNORE, "audio": 0, "attention_mask": 0}
    whole = table | {"attention_mask": list(map(torch.ones_like, ids))}
    expected = [
        {name: pad_sequence([whole[name][i] for i in rows], True, pad) for name, pad in pads.items()} for rows in order
    ]
    assert_same(FastFeed(table, 2, pad_id=9, device=device, backend=backend), expected)


def test_a_classifier_gets_labels_and_no_text():
    table = {"input_ids": [[1, 2], [3]], "label": np.array([1, 0], np.int8), "text": ["a", "b"], "idx": [0, 1]}
    with pytest.warns(UserWarning, match=r"\['text', 'idx'\]"):
        [batch] = FastFeed(table, 2, shuffle=False)
    assert plain(batch) == {"input_ids": [[1, 2], [3, 0]], "labels": [1, 0], "attention_mask": [[1, 1], [1, 0]]}
    assert batch["labels"].dtype == torch.int64


def test_editing_one_tensor_changes_no_other(backend):
    feed = FastFeed({"a": distinct([2, 3] * 4), "b": torch.zeros(8, 8), "c": torch.zeros(8, 3)}, 2, backend=backend)
    first, *others = feed
    before = plain(others)
    for tensor in first.values():
        tensor.fill_(-1)
    assert plain(others) == before and {t._version for batch in others for t in batch.values()} == {0}


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("options", [{}, {"backend": "torch"}, {"residency": "host"}], ids=["auto", "torch", "host"])
def test_every_backend_gives_the_same_bits_without_synchronizing(device, name, options):
    place = {"batch_size": 7, "rank": 1, "world_size": 2}
    feed = FastFeed(SOURCES[name](), device=device, **place, **options)
    with no_waits(device):
        batches = list(feed)
    assert plain(batches) == plain(FastFeed(SOURCES[name](), device="cpu", **place))


@pytest.mark.parametrize("name", SOURCES)
def test_resume_on_other_ranks_gives_the_same_rows(name):
    def rows(batches):
        first = [batch["input_ids"] if isinstance(batch, dict) else batch[0].flatten(1) for batch in batches]
        return [np.trim_zeros(row, "b") for tensor in first for row in tensor.tolist()]

    feed = FastFeed(SOURCES[name](), 6, seed=2)
    feed.set_epoch(1)
    batches, ranks = iter(feed), [FastFeed(SOURCES[name](), 2, rank=rank, world_size=2) for rank in range(2)]
    next(batches)
    for each in ranks:
        each.load_state_dict(feed.state_dict())
    assert rows(batch for step in zip(*ranks, strict=True) for batch in step) == rows(batches)


def test_a_tail_is_shared_unevenly_or_left_out_with_a_warning():
    def served(count):
        return [plain(FastFeed((torch.arange(count),), 2, shuffle=False, rank=r, world_size=2)) for r in range(2)]

    assert served(7) == [[[[0, 1]], [[4, 5]]], [[[2, 3]], [[6]]]]
    with pytest.warns(UserWarning, match="leaves out its last 1"):
        assert served(5) == [[[[0, 1]]], [[[2, 3]]]]


def test_grouping_by_length_serves_each_row_once_with_little_padding():
    table = {"input_ids": distinct(message_lengths(9001)), "label": range(9001)}
    feed, fills = FastFeed(by_length(table), 24), []
    for each in (feed, FastFeed(table, 24)):
        fills.append(np.concatenate([batch["attention_mask"].flatten().tolist() for batch in each]).mean())
    first, second = column(feed, "labels"), column(feed, "labels")
    assert sorted(first) == list(range(9001)) and set(first[:24]) != set(second[:24])
    assert fills[0] > 0.85 > 0.45 > fills[1]


def test_masking_is_15_percent_80_10_10_and_spares_special_tokens():
    rows = sentences(20_000)
    feed = FastFeed(masked(rows, Bert()), len(rows), shuffle=False, device="cpu")
    [batch], [again] = feed, feed
    original, chosen = pad_sequence(list(map(torch.tensor, rows)), True), batch["labels"] != IGNORE
    assert torch.equal(torch.where(chosen, batch["labels"], batch["input_ids"]), original)
    assert not chosen[original < 4].any() and chosen[original >= 4].float().mean() == pytest.approx(0.15, abs=0.003)
    now = batch["input_ids"][chosen]
    kinds = collections.Counter(torch.where(now == 3, 0, torch.where(now == original[chosen], 2, 1)).tolist())
    assert [kinds[kind] / len(now) for kind in range(3)] == pytest.approx([0.8, 0.1, 0.1], abs=0.007)
    assert len(now[(now != 3) & (now != original[chosen])].unique()) > 950
    for other in (again["labels"] != IGNORE, chosen.roll(1, 0), chosen.roll(1, 1)):  # independent draws
        assert chosen[other & (original >= 4)].float().mean() == pytest.approx(0.15, abs=0.01)


def test_floats_in_16_bits_take_half_and_come_back_as_they_were(device):
    table = {"input_features": torch.randn(3, 80, 30), "labels": torch.rand(3)}
    feed = FastFeed(in_16_bits(table), 3, shuffle=False, device=device)
    assert_same(feed, [table | {"input_features": table["input_features"].half().float()}])
    assert feed.nbytes == 3 * 80 * 30 * 2 + 3 * 4


def test_nine_thousand_whisper_clips_take_4_3_gb(monkeypatch):
    monkeypatch.setattr("fastfeed.feed.columns.store.chunks", lambda part: iter(()))  # only their size matters here
    clips = {"input_features": torch.zeros(1, 1, 1).expand(9000, 80, 3000)}
    assert FastFeed(in_16_bits(clips), 16, device="meta").nbytes == 4_320_000_000


@pytest.mark.parametrize("stride", [1, 3])
def test_windows_stay_inside_their_series_and_are_not_copied(device, backend, stride):
    series = [torch.rand(length, 2) for length in (9, 4, 5, 20)]
    pairs = [(s[t : t + 3], s[t + 3 : t + 5]) for s in series for t in range(0, len(s) - 4, stride)]
    feed = FastFeed(windows(series, 3, 2, stride=stride), 4, shuffle=False, device=device, backend=backend)
    assert_same(feed, DataLoader(pairs, 4))
    assert feed.nbytes == 38 * 2 * 4 + 4 * 16


def test_groups_may_be_interleaved():
    [(past, future)] = FastFeed(windows(np.arange(7), 2, 1, groups=list("bababab")), 9, shuffle=False)
    assert (past.tolist(), future.tolist()) == ([[0, 2], [2, 4], [1, 3]], [[4], [6], [5]])


class Endless(IterableDataset):
    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FastFeed((torch.zeros(3), torch.zeros(4)), 2), "number of rows"),
        (lambda: FastFeed(([[1], [2, 3]],), 2), "dict of columns"),
        (lambda: FastFeed((torch.zeros(3, 4),) * 2, 2, pack=True), "it is a tuple"),
        (lambda: FastFeed({"text": ["a"]}, 2), "tokenizer="),
        (lambda: FastFeed({"x": [[[1], [2, 3]]]}, 2), "ragged inside"),
        (lambda: FastFeed({"input_ids": [[1], [9, 2]], "label": [0, 1]}, 2, vocab_size=9), "9 at document 1"),
        (lambda: FastFeed(Items(lambda i: {f"x{i}": 1}), 2), "item 1"),
        (lambda: FastFeed(Items(lambda i: object()), 2), "of type object"),
        (lambda: FastFeed(Endless(), 2, seq_len=4), "use StreamFeed"),
        (lambda: FastFeed(in_16_bits(torch.tensor([1e6])), 2), "too large"),
        (lambda: FastFeed(masked([[1000]], Bert()), 2), "outside the vocabulary"),
        (lambda: next(iter(FastFeed((torch.zeros(1, 1).expand(2, 2**30),), 2, device="meta"))), r"2\^31"),
        (lambda: by_length({"input_ids": [[1, 2, 3], [4, 5]], "labels": [[2, 3, 9], [5, 9]]}), "shift them twice"),
        (lambda: FastFeed((torch.zeros(2, device="meta"),), 2), "dense tensor"),
        (lambda: masked({"x": [1]}, Bert()), "input_ids"),
        (lambda: masked([[1]], Bert(), 15), "probability"),
        (lambda: masked([[1]], None), "no mask token"),
        (lambda: masked(torch.arange(9), Bert()), "one stream"),
        (lambda: in_16_bits((torch.zeros(1),), torch.int16), "16-bit float"),
        (lambda: windows(torch.zeros(4), 3, 2), "4 steps"),
        (lambda: windows(torch.zeros(9), 3, 2, groups=[0, 1]), "one name for each"),
    ],
)
def test_bad_columns_are_refused(make, message, monkeypatch):
    if "31" in message:
        monkeypatch.setattr("fastfeed.feed.columns.store.chunks", lambda part: iter(()))
        monkeypatch.setattr("fastfeed.feed.state.probes", lambda part: iter(()))
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_long_rows_are_copied_whole():
    rows = torch.randn(5, 8193)
    assert_same(FastFeed((rows,), 2, shuffle=False), DataLoader(TensorDataset(rows), 2))
    assert_same(FastFeed(windows(rows, 1, 1), 4, shuffle=False), [(rows[:-1, None], rows[1:, None])])


def test_grouping_by_length_does_not_choose_what_drop_last_drops():
    feed = FastFeed(by_length({"input_ids": distinct(range(1, 61)), "label": range(60)}), 16, drop_last=True)
    served = np.bincount([label for _ in range(200) for label in column(feed, "labels")], minlength=60)
    assert served.min() > 135 and served.max() < 185


def test_shards_of_different_dtypes_keep_their_values(tmp_path):
    for name, x in (("a", np.array([200], np.uint8)), ("b", np.array([-5], np.int8))):
        np.savez(tmp_path / name, x=x, y=x)
    assert column(FastFeed(tmp_path, 2, shuffle=False), "x") == [200, -5]


def test_columns_on_the_host_stay_in_their_maps(device, tmp_path):
    table = {"x": torch.rand(9, 3), "y": torch.arange(9)}
    safetensors.torch.save_file(table, tmp_path / "a.safetensors")
    np.save(tmp_path / "x.npy", table["x"].numpy())
    for data in (tmp_path / "a.safetensors", table | {"x": np.load(tmp_path / "x.npy", mmap_mode="r")}):
        with mock.patch("fastfeed.feed.columns.store.allocate", side_effect=store.allocate) as allocate:
            feed = FastFeed(data, 4, shuffle=False, device=device, residency="host")
        assert plain(feed) == plain(FastFeed(table, 4, shuffle=False, device="cpu"))
        assert 27 not in [call.args[0] for call in allocate.call_args_list]


def test_memory_is_reused_only_when_nothing_of_a_batch_is_left(monkeypatch):
    monkeypatch.setattr("fastfeed.feed.columns.pipeline.WORTH_RECYCLING", 0)
    monkeypatch.setattr("fastfeed.feed.prefetch.MAX_BLOCK_STEPS", 1)
    feed = FastFeed((torch.arange(64.0).view(16, 4),), 2, shuffle=False, device="cpu")
    assert len({x.data_ptr() for (x,) in feed}) <= 3
    slivers = [x[1, :1].numpy() if step % 2 else x[1, :1].detach() for step, (x,) in enumerate(feed)]
    list(feed)
    assert [sliver.item() for sliver in slivers] == list(range(4, 64, 8))


def test_a_table_prints_its_columns_and_what_is_left_out():
    feed = FastFeed({"x": torch.zeros(5, 3), "ids": [[1], [2, 3], [1], [2], [3]]}, 2, drop_last=True, device="cpu")
    assert "2 steps of 2, columns {x: [3], ids: [ragged], attention_mask: [ragged]}, 1 samples left out" in repr(feed)
