"""A stream's state, against the batches of a run that was never stopped."""

import itertools
import json

import numpy as np
import pytest
import torch

from fastfeed import FastFeed, StreamFeed
from fastfeed.feed.stream import source as sources
from tests.support.oracles import column, plain
from tests.support.streams import DOCUMENTS, pairs, stream, targets, workers


def state_after(feed, steps):
    assert len(list(itertools.islice(feed, steps))) == steps
    return json.loads(json.dumps(feed.state_dict()))


def resumed(state, *arguments, **options):
    feed = stream(*arguments, **options)
    feed.load_state_dict(state)
    return feed


def assert_resumes_anywhere(items, every=1, **options):
    feed = stream(items, seed=5, **options)
    batches, states = zip(*((plain(b), feed.state_dict()) for _ in range(3) for b in feed), strict=True)
    for step in range(0, len(batches) // 2, every):
        state = json.loads(json.dumps(states[step]))
        assert state == states[step]
        assert len(json.dumps(state)) < 3000
        again = resumed(state, items, **options)
        assert again.state_dict() == state
        assert plain(itertools.islice(again.repeat(), 8)) == list(batches[step + 1 : step + 9])


@pytest.mark.parametrize("options", [{"pack": True}, {"window": 9}, {"drop_last": True, "batch_size": 7}])
def test_a_state_resumes_exactly_after_any_step(options):
    assert_resumes_anywhere(DOCUMENTS[:24], **options)


def test_flat_ids_and_text_resume_exactly(tokenizer):
    assert_resumes_anywhere(list(range(200)))
    assert_resumes_anywhere([f"text {n}" for n in range(30)], 2, tokenizer=tokenizer, window=8)


@pytest.mark.parametrize(("before", "after"), [(1, 3), (4, 1), (2, 5)])
def test_a_state_resumes_on_any_number_of_ranks(before, after):
    feeds = [stream(pack=True, rank=rank, world_size=before) for rank in range(before)]
    served = [batch for feed in feeds for batch in itertools.islice(feed, 3)]
    [state] = {json.dumps(feed.state_dict()) for feed in feeds}
    rest = [list(resumed(json.loads(state), DOCUMENTS, 2, pack=True, rank=r, world_size=after)) for r in range(after)]
    assert len(set(map(len, rest))) == 1
    assert targets(itertools.chain(served, *rest)) == pairs(DOCUMENTS)


def test_set_epoch_keeps_a_restored_position_and_an_epoch_that_is_over_stays_over():
    whole = stream()
    first, second = plain(whole), plain(whole)
    feed = resumed(state_after(stream(), 4))
    feed.set_epoch(0)
    assert plain(feed) == first[4:]
    for state in (feed.state_dict(), state_after(stream(), len(first))):
        assert plain(resumed(state)) == second
        over = resumed(state)
        over.set_epoch(0)
        assert plain(over) == []


@pytest.mark.parametrize(
    "items",
    [
        DOCUMENTS[1:],
        [*DOCUMENTS[:3], DOCUMENTS[3][::-1], *DOCUMENTS[4:]],
        [*DOCUMENTS[:21], *(ids[::-1] for ids in DOCUMENTS[21:])],
        DOCUMENTS[:9],
    ],
    ids=["first item", "earlier window", "saved window", "too short"],
)
def test_a_source_that_has_changed_is_noticed(items):
    with pytest.raises(ValueError, match="has changed since the state was saved at item"):
        next(iter(resumed(state_after(stream(), 18), items)))


def test_other_tokens_from_the_same_text_are_noticed(tokenizer):
    texts = [f"text {n}" for n in range(30)]
    state = state_after(stream(texts, tokenizer=tokenizer), 2)
    with pytest.raises(ValueError, match="other tokens"):
        next(iter(resumed(state, texts, tokenizer=tokenizer, eos_id=7)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state | {"version": 2}, "upgrade fastfeed"),
        (lambda state: state | {"position": -1}, "'position' is -1"),
        (lambda state: state | {"position": 999}, "position=999 is too large"),
        (lambda state: state | {"window": None}, "'window' is None"),
        (lambda state: stream(window=61).state_dict(), "window was 61 and is 60"),
        (lambda state: FastFeed(DOCUMENTS, 2, device="cpu").state_dict(), "not a StreamFeed's"),
        (json.dumps, "is a str"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(resumed(change(state_after(stream(), 2))))


def test_an_error_in_the_source_comes_after_the_ready_batches_with_the_position_intact():
    failures = [ConnectionError("lost")]

    def source():
        yield from DOCUMENTS[:40]
        if failures:
            raise failures.pop()
        yield from DOCUMENTS[40:]

    feed, served = stream(source), []
    with pytest.raises(ConnectionError, match="lost"):
        served.extend(feed)
    assert not workers()
    assert len(targets(served)) > len(pairs(DOCUMENTS[:28]))
    assert plain([*served, *resumed(feed.state_dict())]) == plain(stream())
    assert plain([*served, *feed]) == plain(stream())


class Seekable:
    def __init__(self, read, state=lambda at: at):
        self.read, self.state, self.at = read, state, 0

    def __iter__(self):
        for self.at in range(self.at + 1, len(DOCUMENTS) + 1):  # noqa: B020
            self.read.append(self.at - 1)
            yield DOCUMENTS[self.at - 1]

    def state_dict(self):
        return {"at": self.state(self.at)}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize(
    ("state", "is_used"), [(int, True), (lambda at: at + 1, False), (str, False), (lambda at: object(), False)]
)
def test_a_sources_own_state_is_used_only_where_it_is_exact(state, is_used):
    saved, read = state_after(stream(lambda: Seekable([], state)), 20), []
    assert plain(resumed(saved, lambda: Seekable(read, state))) == plain(stream())[20:]
    assert (5 not in read) == is_used


@pytest.fixture
def dataset(monkeypatch):
    monkeypatch.setattr(sources, "ARROW_ROWS", 7)
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"input_ids": DOCUMENTS}).to_iterable_dataset(num_shards=4)


STAGES = {
    "plain": lambda dataset: dataset,
    "torch": lambda dataset: dataset.with_format("torch"),
    "mapped": lambda dataset: dataset.map(lambda rows: {"labels": rows["input_ids"]}, batched=True, batch_size=5),
    "filtered": lambda dataset: dataset.filter(lambda row: len(row["input_ids"]) > 3),
    "shuffled": lambda dataset: dataset.shuffle(seed=1, buffer_size=10),
    "sliced": lambda dataset: dataset.skip(3).take(50),
}


@pytest.mark.parametrize("stage", STAGES)
def test_a_streaming_dataset_is_served_in_its_order_and_resumes_exactly(dataset, stage):
    dataset = STAGES[stage](dataset)
    documents = [list(map(int, row["input_ids"])) for row in dataset]
    assert column(stream(dataset, shuffle=False)) == column(stream(documents, shuffle=False))
    assert_resumes_anywhere(dataset, every=9, pack=True)
    assert [list(map(int, row["input_ids"])) for row in dataset] == documents


@pytest.mark.parametrize("in_arrow", [False, True])
def test_a_streaming_dataset_resumes_without_reading_what_was_served(dataset, in_arrow):
    read = []
    if in_arrow:
        noted = dataset.with_format("arrow").map(
            lambda rows: read.extend(rows["input_ids"].to_pylist()) or rows, features=dataset.features
        )
    else:
        noted = dataset.map(lambda row: read.append(row["input_ids"]) or row)
    state = state_after(stream(noted), 28)
    read.clear()
    assert plain(resumed(state, noted)) == plain(stream())[28:]
    assert DOCUMENTS[12] not in read
    with pytest.raises(ValueError, match="has changed"):
        list(resumed(state, dataset.map(lambda row: {"input_ids": row["input_ids"][:9]})))


def test_each_epoch_reorders_a_datasets_shards_unless_shuffling_is_off(dataset):
    feed = stream(dataset)
    feed.set_epoch(1)
    dataset.set_epoch(1)
    listed = stream([row["input_ids"] for row in dataset])
    listed.set_epoch(1)
    assert plain(feed) == plain(listed)
    feed = stream(dataset, shuffle=False)
    assert plain(feed) == plain(feed)


def test_two_passes_over_one_dataset_do_not_disturb_each_other(dataset):
    mapped = STAGES["mapped"](dataset)
    both = zip(stream(mapped), stream(mapped), strict=True)
    assert [targets(batches) for batches in zip(*both, strict=True)] == [pairs(DOCUMENTS)] * 2


def test_a_dataset_is_refused_by_fastfeed_and_where_it_is_already_split(dataset):
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(TypeError, match="StreamFeed"):
        FastFeed(dataset, 2)
    with pytest.raises(ValueError, match="leave out split_dataset_by_node"):
        list(stream(split_dataset_by_node(dataset, 0, 2), rank=0, world_size=2))


def test_a_sources_own_set_epoch_is_called():
    class Epochs(list):
        def set_epoch(self, epoch):
            self[:] = [[epoch, 1]]

    feed = stream(lambda: Epochs())
    assert [column(feed)[0][0] for _ in range(3)] == [0, 1, 2]


def test_a_stored_state_of_version_1_goes_on_with_the_same_rows():
    state = {
        "version": 1,
        "stream": {"seq_len": 8, "pack": True, "window": 60, "shuffle": True},
        "seed": 0,
        "epoch": 0,
        "ended": False,
        "window": {
            "start": {
                "number": 2,
                "items": 17,
                "checksum": 808921179,
                "first_item": 1942920053,
                "kind": "document",
                "width": -1,
                "lead": None,
                "bookmark": None,
            },
            "checksum": 3192925411,
            "tokens": {"tokens": 170, "documents": 4, "seq_len": 8, "pack": True, "sample": "30656ec3da6c8fae"},
        },
        "position": 10,
    }
    assert next(iter(resumed(state, pack=True)))["input_ids"][:, 0].tolist() == [293, 173, 149]


def test_rows_that_take_holds_out_are_not_trained_on_in_a_later_epoch():
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"input_ids": [[n] * 4 for n in range(1, 201)]})
    shuffled = rows.to_iterable_dataset(4).shuffle(seed=1, buffer_size=10)
    held_out = {row["input_ids"][0] for row in shuffled.take(20)}
    feed = StreamFeed(shuffled.skip(20), 8, seq_len=4, device="cpu")
    for _ in range(3):
        assert {row[0] for row in column(feed)} == set(range(1, 201)) - held_out


@pytest.mark.parametrize(
    "buffer", [[0] * 3, np.zeros(3, np.int64), torch.zeros(3, dtype=torch.int64)], ids=["list", "array", "tensor"]
)
@pytest.mark.parametrize("in_dict", [False, True])
def test_a_source_may_fill_one_buffer_for_every_item(buffer, in_dict):
    def items():
        item = {"input_ids": buffer} if in_dict else buffer
        for number in range(1, 5):
            buffer[0] = buffer[1] = buffer[2] = number
            yield item

    assert column(StreamFeed(items, 4, seq_len=3, shuffle=False, device="cpu")) == [[n] * 3 for n in range(1, 5)]
