"""A stream's state, against the batches of a run that was never stopped."""

import itertools
import json
import random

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
        (lambda state: state | {"version": 3}, "upgrade fastfeed"),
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


def documents_of(batches):
    """The first id of each row, which tells a document, since none is longer than a row."""
    return [row[0] for row in column(batches)]


def numbered_dataset():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"input_ids": [[n] * (3 + n % 4) for n in range(1, 97)]}).to_iterable_dataset(8)


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize("way", ["filter", "skip", "wrapper"])
def test_rows_that_are_held_out_by_their_position_are_never_trained_on(way, is_shuffled):
    whole = numbered_dataset().shuffle(seed=1, buffer_size=10) if is_shuffled else numbered_dataset()

    class Wrapper:
        set_epoch = whole.set_epoch

        def __iter__(self):
            return itertools.islice(whole, 20, None)

    trained = {"filter": whole.filter(lambda _, at: at % 7, with_indices=True), "skip": whole.skip(20)}
    expected = sorted(row["input_ids"][0] for row in trained.get(way, Wrapper()))
    feed = stream(trained.get(way, Wrapper()))
    assert [sorted(documents_of(feed)) for _ in range(3)] == [expected] * 3


def test_the_epoch_that_a_datasets_owner_sets_takes_effect_and_is_resumed():
    dataset = numbered_dataset()
    feed = stream(dataset, shuffle=False)
    dataset.set_epoch(3)
    expected = [row["input_ids"][0] for row in dataset]
    assert documents_of(feed) == expected != sorted(expected)
    assert documents_of(resumed(state_after(feed, 9), numbered_dataset(), shuffle=False)) == expected[27:]


def test_a_function_with_a_parameter_is_given_the_epoch():
    def source(epoch):
        return random.Random(epoch).sample(DOCUMENTS[:20], 20)

    feed = stream(source, shuffle=False)
    assert [plain(feed) for _ in range(3)] == [plain(stream(source(epoch), shuffle=False)) for epoch in range(3)]
    assert_resumes_anywhere(source, every=3)


class Reshuffling:
    """Has another order in each pass, and does not say which."""

    def __init__(self, counts_at_the_end=False):
        self._passes, self._counts_at_the_end = 0, counts_at_the_end

    def __iter__(self):
        self._passes += not self._counts_at_the_end
        yield from random.Random(self._passes).sample(DOCUMENTS[:20], 20)
        self._passes += self._counts_at_the_end


class LikeMosaic(torch.utils.data.IterableDataset):
    next_epoch = 0

    def __iter__(self):
        self.next_epoch += 1
        return ({"input_ids": np.array(ids)} for ids in random.Random(self.next_epoch).sample(DOCUMENTS[:20], 20))

    def state_dict(self, num_samples, from_beginning):
        raise AssertionError("the feed cannot know these")

    load_state_dict = state_dict


class LikeLitdata(LikeMosaic):
    current_epoch = 1

    def set_epoch(self, current_epoch):
        self.current_epoch = current_epoch

    def __iter__(self):
        self._left = random.Random(self.current_epoch).sample(DOCUMENTS[:20], 20)
        return self

    def __next__(self):
        if not self._left:
            self.current_epoch += 1
            raise StopIteration
        return torch.tensor(self._left.pop())


RESHUFFLING = {
    "when it begins": Reshuffling,
    "when it ends": lambda: Reshuffling(counts_at_the_end=True),
    "like Mosaic's": LikeMosaic,
    "like litdata's": LikeLitdata,
    "behind a function": lambda: lambda dataset=LikeLitdata(): (ids.tolist() for ids in dataset),  # noqa: B008
    "made anew": lambda: lambda: LikeMosaic(),
}


@pytest.mark.parametrize("kind", RESHUFFLING)
def test_a_source_that_reshuffles_itself_is_served_and_resumes_in_any_epoch(kind):
    feed = stream(RESHUFFLING[kind]())
    epochs = [[(batch, feed.state_dict()) for batch in feed] for _ in range(4)]
    assert [targets(batch for batch, _ in epoch) for epoch in epochs] == [pairs(DOCUMENTS[:20])] * 4
    batches, states = zip(*itertools.chain(*epochs), strict=True)
    for step in range(0, len(batches) - 8, 4):
        again = resumed(json.loads(json.dumps(states[step])), RESHUFFLING[kind]())
        assert plain(itertools.islice(again.repeat(), 8)) == plain(batches[step + 1 : step + 9])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("make", [lambda: DOCUMENTS[:20], numbered_dataset, LikeMosaic, LikeLitdata])
def test_a_loop_that_is_left_goes_on_in_the_next_and_serves_no_row_twice(make, shuffle):
    whole, feed = stream(make(), shuffle=shuffle), stream(make(), shuffle=shuffle)
    expected = plain([*whole, *whole])
    served = []
    while len(served) < len(expected):
        served += plain(itertools.islice(feed, 5))
    assert served[: len(expected)] == expected


def test_a_live_source_goes_on_after_a_loop_is_left_and_evaluation_starts_again():
    numbers = itertools.count(1)
    feed = stream(lambda: ([n, n] for n in numbers))
    served = [n for _ in range(3) for n in documents_of(itertools.islice(feed, 2))]
    assert len(set(served)) == 18
    feed = stream().for_evaluation()
    assert plain(itertools.islice(feed, 2)) == plain(itertools.islice(feed, 2))


def test_a_retry_after_the_last_row_adds_no_epoch():
    failures = [ConnectionError("lost while closing")]

    def source():
        yield from ([n] * 4 for n in range(1, 9))
        if failures:
            raise failures.pop()

    feed, served = stream(source, 2, window=16), []
    with pytest.raises(ConnectionError):
        served.extend(feed)
    assert sorted(documents_of([*served, *feed])) == sorted(documents_of(feed)) == list(range(1, 9))


@pytest.mark.filterwarnings("ignore:torch.distributed")
def test_a_stream_resumes_through_torchs_distributed_checkpoint(tmp_path):
    import torch.distributed.checkpoint as checkpoint

    feed, again = stream(), stream()
    state_after(feed, 9)
    checkpoint.save({"feed": feed}, checkpoint_id=tmp_path)
    checkpoint.load({"feed": again}, checkpoint_id=tmp_path)
    assert plain(again) == plain(stream())[9:]


def test_two_passes_over_one_dataset_do_not_disturb_each_other(dataset):
    mapped = STAGES["mapped"](dataset)
    both = zip(stream(mapped), stream(mapped), strict=True)
    assert [targets(batches) for batches in zip(*both, strict=True)] == [pairs(DOCUMENTS)] * 2


def test_a_dataset_is_refused_by_fastfeed_and_where_it_is_already_split(dataset):
    from datasets.distributed import split_dataset_by_node

    with pytest.raises(TypeError, match="StreamFeed"):
        FastFeed(dataset, 2, seq_len=8)
    with pytest.raises(ValueError, match="leave out split_dataset_by_node"):
        list(stream(split_dataset_by_node(dataset, 0, 2), rank=0, world_size=2))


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
