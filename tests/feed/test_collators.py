"""FastFeed(dataset, batch_size, collate_fn=...) against the collator itself."""

import collections
import copy
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset, default_collate

from fastfeed import FastFeed, by_length, hints, in_16_bits, mix, split
from tests.support.collation import ROWS, Made, assert_same, assert_serves_what_it_collates, lengths, padded, samples_of
from tests.support.oracles import byte_tokenizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

Pair = collections.namedtuple("Pair", ["inputs", "targets"])


def to_width(rows, width, side="right"):
    ids = padded(rows, -1, side)
    return F.pad(ids, (0, width - ids.shape[1])[:: 1 if side == "right" else -1], value=-1)


def nested(rows):
    inputs = {"ids": padded(rows), "deep": [lengths(rows), (None, "train", 3, True)], 7: lengths(rows) > 4}
    return Pair(inputs, collections.OrderedDict(halves=padded([row[::2] / 2 for row in rows], 0.5)))


def images(rows):
    """Two dimensions vary, each by itself, and they are padded at different ends."""
    pictures = [torch.outer(row, torch.arange(1 + int(row[0]) % 3) + 1.0).expand(2, -1, -1) for row in rows]
    height, width = (max(picture.shape[dim] for picture in pictures) for dim in (1, 2))
    return torch.stack([F.pad(each, (width - each.shape[2], 0, 0, height - each.shape[1])) for each in pictures])


def dtypes(rows):
    pads = {torch.bool: 1, torch.uint8: 255, torch.int16: -7, torch.bfloat16: -1.5, torch.float16: float("-inf")}
    pads |= {torch.float32: float("nan"), torch.float64: 0.1, torch.complex128: 2}
    return [padded([row.to(dtype) for row in rows], pad) for dtype, pad in pads.items()]


def mostly_one_pad(rows):
    width = int(lengths(rows).max())
    return torch.stack([F.pad(row, (0, width - len(row)), value=int(row[0] == 51)) for row in rows])


REPRODUCED = {
    "nested": nested,
    "on the left": lambda rows: {"input_ids": padded(rows, 9, "left"), "labels": padded(rows, -100, "left")},
    "to a multiple": lambda rows: to_width(rows, -(-int(lengths(rows).max()) // 4) * 4),
    "to a multiple, on the left": lambda rows: to_width(rows, -(-int(lengths(rows).max()) // 4) * 4, "left"),
    "to a fixed length": lambda rows: to_width(rows, 16),
    "cut to a limit": lambda rows: padded(rows)[:, :6].contiguous(),
    "time first": lambda rows: (pad_sequence(rows), lengths(rows)[None]),
    "channels first": lambda rows: padded([torch.stack([row, -row], 1) for row in rows], 3).mT,
    "two dimensions": images,
    "a square mask": lambda rows: (padded(rows) > 0)[:, None] & (padded(rows) > 0)[:, :, None],
    "counting on": lambda rows: padded(rows)[:, :1] + torch.arange(lengths(rows).max()),
    "one sample with another pad": mostly_one_pad,
    "empty rows": lambda rows: padded([row[3:] for row in rows], 5),
    "no features": lambda rows: (padded([row[:, None][:, :0] for row in rows]), lengths(rows)),
    "dtypes": dtypes,
    "names that mean nothing": lambda rows: {"label": lengths(rows).int(), "input_ids": padded(rows, 7).int()},
}


@pytest.mark.parametrize("name", REPRODUCED)
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_batches_are_the_collators(name, batch_size, backend):
    feed = FastFeed(ROWS, batch_size, collate_fn=REPRODUCED[name], device="cpu", backend=backend)
    assert_serves_what_it_collates(feed, ROWS, REPRODUCED[name])


@pytest.mark.parametrize("residency", ["device", "host"])
@pytest.mark.slow_when_simulated
def test_a_gpu_serves_them_without_synchronizing(gpu, residency):
    def collate(rows):
        names = ("nested", "on the left", "time first", "two dimensions", "counting on", "no features")
        return [REPRODUCED[name](rows) for name in names]

    feed = FastFeed(ROWS, 5, collate_fn=collate, device=gpu, residency=residency)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(feed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batches[0][-1][0].device == batches[0][1]["labels"].device == gpu
    for batch, samples in zip(batches, samples_of(feed), strict=True):
        assert_same(batch, collate([ROWS[sample] for sample in samples]))


@pytest.mark.parametrize(("pad", "side"), [(-100, "right"), (0, "right"), (-100, "left")])
@pytest.mark.slow_when_simulated
def test_a_hint_never_counts_too_few_targets(gpu, pad, side):
    feed = FastFeed(ROWS, 5, collate_fn=lambda rows: {"labels": padded(rows, pad, side)}, device=gpu)
    for batch in feed:
        is_hinted = (pad, side) == (-100, "right")
        assert hints.most_targets(batch["labels"], -100) == ((batch["labels"] != -100).sum() if is_hinted else None)


@given(st.lists(st.lists(st.integers(0, 2), max_size=4), min_size=1, max_size=7), st.integers(1, 4), st.data())
@settings(max_examples=100)
def test_values_that_look_like_padding_mislead_nothing(lists, batch_size, data):
    side = data.draw(st.sampled_from(["left", "right"]))
    repeats_an_end = data.draw(st.booleans())
    rows = [torch.tensor(row, dtype=torch.int64) for row in lists]

    def collate(rows):
        width = int(lengths(rows).max())
        pads = [int(row[-1]) if repeats_an_end and len(row) else 1 for row in rows]
        ends = [(0, width - len(row))[:: 1 if side == "right" else -1] for row in rows]
        ids = [F.pad(*each, value=pad) for *each, pad in zip(rows, ends, pads, strict=True)]
        return torch.stack(ids), lengths(rows)

    assert_serves_what_it_collates(FastFeed(rows, batch_size, collate_fn=collate, device="cpu"), rows, collate)


@pytest.mark.model
@pytest.mark.parametrize("side", ["left", "right"])
def test_transformers_collators_keep_their_classes(side):
    tokenizer = byte_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, side
    records = [{"input_ids": row.tolist(), "labels": row[::3].tolist()} for row in ROWS]
    texts = ["word " * len(row) for row in ROWS]
    for dataset, collate in [
        (records, transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=4)),
        (texts, lambda texts: tokenizer(texts, padding=True, return_tensors="pt")),
        (ROWS, lambda rows: transformers.BatchFeature({"input_values": padded(rows).float()})),
    ]:
        assert_serves_what_it_collates(FastFeed(dataset, 4, collate_fn=collate, device="cpu"), dataset, collate)


def test_a_hub_dataset_is_fetched_as_dataloader_fetches_it():
    dataset = pytest.importorskip("datasets").Dataset.from_dict({"x": [[n, n] for n in range(7)], "y": range(7)})
    dataset = dataset.with_format("torch")
    feed = FastFeed(dataset, 3, shuffle=False, collate_fn=default_collate, device="cpu")
    assert_same(list(feed), list(DataLoader(dataset, 3)))


def test_a_collator_that_edits_its_samples_leaves_the_dataset_alone():
    def collate(records):
        return torch.tensor([record.pop("y") for record in records]), padded([each["x"].add_(1) for each in records])

    records = [{"x": row.clone(), "y": len(row)} for row in ROWS]
    feed = FastFeed(records, 23, shuffle=False, collate_fn=collate, device="cpu")
    assert_same(records, [{"x": row, "y": len(row)} for row in ROWS])
    assert_same(list(feed), [collate(records)])


def test_the_collator_does_not_run_after_the_load():
    calls = []
    feed = FastFeed(ROWS, 4, collate_fn=lambda rows: calls.append(1) or padded(rows))
    calls.clear()
    assert len([*feed, *feed]) == 12 and not calls


@pytest.mark.parametrize("collate_fn", [None, default_collate])
def test_nested_samples_get_the_default_collator(collate_fn):
    dataset = [({"x": torch.full((2,), n / 2), "n": n}, (torch.ones(3) * n, n / 4)) for n in range(7)]
    feed = FastFeed(dataset, 3, shuffle=False, collate_fn=collate_fn, device="cpu")
    assert_same(list(feed), list(DataLoader(dataset, 3)))


def test_a_table_that_drops_a_nested_column_names_the_collator_that_keeps_it():
    with pytest.warns(UserWarning, match=r"\['inner'\].*collate_fn=default_collate"):
        FastFeed([{"x": 1.0, "inner": {"y": 2.0}}], 1)


def test_nested_samples_can_be_split_and_mixed():
    dataset = [({"x": torch.full((2,), n)}, torch.tensor([n])) for n in range(20)]
    for data in (split(dataset, 0.25)[1], mix([dataset[:5], dataset[5:]], [1, 1])):
        inputs, targets = next(iter(FastFeed(data, 4, device="cpu")))
        assert torch.equal(inputs["x"], targets.expand(-1, 2))


def test_the_default_collator_gives_dataloaders_lists_and_none_gives_the_feeds_tuples():
    dataset = TensorDataset(torch.rand(7, 2), torch.arange(7))
    expected = list(DataLoader(dataset, 3))
    assert_same(list(FastFeed(dataset, 3, shuffle=False, collate_fn=default_collate, device="cpu")), expected)
    assert_same(list(FastFeed(dataset, 3, shuffle=False, collate_fn=None, device="cpu")), list(map(tuple, expected)))


def test_ranks_share_an_epoch_and_a_state_resumes_on_other_ranks():
    def feed(**options):
        return FastFeed(ROWS[:20], 2, collate_fn=lambda rows: nested(rows), seed=3, device="cpu", **options)

    def firsts(batches):
        return [first for batch in batches for first in batch.inputs["ids"][:, 0].tolist()]

    alone = feed()
    served = firsts(itertools.islice(alone, 4))
    for rank in range(2):
        resumed = feed(rank=rank, world_size=2)
        resumed.load_state_dict(alone.state_dict())
        served += firsts(resumed)
    assert served != sorted(served) == [int(row[0]) for row in ROWS[:20]]
    with pytest.raises(ValueError, match="other data"):
        FastFeed(ROWS[:20], 2, collate_fn=padded).load_state_dict(alone.state_dict())


def test_a_feed_is_copied_and_pickled_without_its_collator():
    feed = FastFeed(ROWS, 4, collate_fn=lambda rows: (nested(rows), images(rows)), device="cpu")
    for other in (pickle.loads(pickle.dumps(feed)), copy.deepcopy(feed)):
        assert_serves_what_it_collates(other, ROWS, lambda rows: (nested(rows), images(rows)))


def test_floats_are_stored_in_16_bits_beside_a_collator():
    records = [{"features": torch.randn(8, 30), "labels": row, "text": "unused"} for row in ROWS]

    def collate(rows):
        features = torch.stack([row["features"] for row in rows])
        return {"features": features, "labels": padded([row["labels"] for row in rows], -100)}

    feed = FastFeed(in_16_bits(records), 4, collate_fn=collate, device="cpu")
    rounded = [row | {"features": row["features"].half().float()} for row in records]
    assert_serves_what_it_collates(feed, rounded, collate)
    assert feed.nbytes < 0.55 * FastFeed(records, 4, collate_fn=collate).nbytes and feed.dataset is records


def test_a_collators_rows_are_grouped_by_length():
    records = [{"input_ids": row} for row in ROWS]

    def collate(rows):
        return {"input_ids": padded([row["input_ids"] for row in rows])}

    feeds = [FastFeed(data, 2, collate_fn=collate, device="cpu") for data in (by_length(records), records)]
    assert_serves_what_it_collates(feeds[0], records, collate)
    grouped, shuffled = (sum(batch["input_ids"].numel() for batch in feed) for feed in feeds)
    assert grouped < shuffled


@pytest.mark.kernels
def test_data_that_must_be_on_too_small_a_gpu_is_refused_by_an_estimate():
    from tests.gpusim.cuda import Card

    dataset = Made(1000, lambda index: torch.zeros(1000))
    with Card(memory=1 << 20), pytest.raises(ValueError, match=r"residency='device'.*4,000,000 bytes"):
        FastFeed(dataset, 4, collate_fn=torch.stack, device="cuda", residency="device")


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (ROWS, {"pack": True}, "pack has no effect beside collate_fn"),
        (ROWS, {"pad_id": 0}, "pad_id has no effect"),
        (ROWS, {"seq_len": 4}, "seq_len has no effect"),
        (ROWS, {"ignore_index": -1}, "ignore_index has no effect"),
        (ROWS, {"output": "pair"}, "output='pair' is for language-model data"),
        (ROWS, {"vocab_size": 50}, "outside the vocabulary"),
        (ROWS, {"collate_fn": "pad"}, "not callable"),
        ([], {}, "empty"),
        ({"x": [1, 2]}, {}, "the data is a dict"),
        ("train.bin", {}, "the data is a str"),
        (split(ROWS)[0], {}, "random_split"),
    ],
)
def test_an_argument_that_cannot_take_effect_is_named(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FastFeed(data, 2, **{"collate_fn": lambda rows: {"input_ids": padded(rows)}} | options)


def test_an_empty_mapping_in_a_batch_stays_empty():
    def collate(rows):
        return collections.UserDict(), torch.stack(rows)

    empty, rows = next(iter(FastFeed([torch.ones(2)] * 4, 2, collate_fn=collate, device="cpu")))
    assert type(empty) is collections.UserDict and not empty and torch.equal(rows, torch.ones(2, 2))
