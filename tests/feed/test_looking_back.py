"""`batch_at`, `origins` and `skip`, against what a plain pass serves."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastfeed import FastFeed, by_length, masked, windows
from tests.support.oracles import bert_tokenizer, no_waits, no_warnings, numbered, numbers, plain

DOCUMENTS = [[5 + (at + k) % 10 for k in range(1 + at * 7 % 11)] for at in range(23)]
FEEDS = {
    "rows": lambda: (numbered(23), {}),
    "packs": lambda: (DOCUMENTS, {"seq_len": 8, "pack": True}),
    "a stream": lambda: (torch.arange(99), {"seq_len": 4, "output": "pair", "drop_last": True}),
    "on the host": lambda: (numbered(23), {"residency": "host"}),
    "masked by length": lambda: (masked(by_length(DOCUMENTS), bert_tokenizer()), {}),
    "windows": lambda: (windows(torch.arange(26.0), 3, 1), {}),
}


@pytest.mark.parametrize("kind", FEEDS)
@pytest.mark.slow
def test_batch_at_is_the_batch_of_a_pass_and_moves_nothing(device, kind):
    data, options = FEEDS[kind]()
    feed = FastFeed(data, 4, device=device, rank=1, world_size=2, **options)
    feed.set_epoch(2)
    for step, batch in enumerate(feed):
        state = feed.state_dict()
        with no_waits(device):
            again = feed.batch_at(step, epoch=2)
            origins = feed.origins(step, epoch=2)
        assert plain(again) == plain(batch) and feed.state_dict() == state
        assert len(origins) == len(batch["input_ids"] if isinstance(batch, dict) else batch[0])
    assert step == len(feed) - 1


def test_origins_names_each_document_of_a_pack_in_its_order_and_none_for_filler():
    documents = [[at + 1] * (at * 5 % 13) for at in range(31)]  # some are empty, and some are split
    feeds = [FastFeed(documents, 2, seq_len=8, pack=True, rank=rank, world_size=5) for rank in range(5)]
    rows = []
    for feed, step in itertools.product(feeds, range(len(feeds[0]))):
        batch = feed.batch_at(step)
        for ids, positions, origins in zip(batch["input_ids"], batch["position_ids"], feed.origins(step), strict=True):
            assert origins == [(0, token - 1) for token in ids[positions == 0].tolist() if token]
            rows.append(origins)
    assert [] in rows and max(map(len, rows)) > 1
    assert rows[0][0].source == 0 and documents[rows[0][0].index]


def test_origins_counts_the_documents_that_were_dropped():
    feed = FastFeed([[1] * 9, [2], [3] * 9, [4]], 2, seq_len=4, overflow="drop", shuffle=False)
    assert feed.origins(0) == [[(0, 1)], [(0, 3)]]


@pytest.mark.parametrize(
    ("arguments", "message"), [((3,), "divmod"), ((-1,), "step=-1"), ((0, -1), "epoch=-1"), ((0.0,), "step=0.0")]
)
def test_a_step_that_is_not_in_the_epoch_is_refused(arguments, message):
    feed = FastFeed(numbered(9), 3)
    for method in (feed.batch_at, feed.origins):
        with pytest.raises((ValueError, TypeError), match=message):
            method(*arguments)


def test_an_epoch_that_was_cut_into_other_steps_is_not_looked_up_in_silence():
    first, second = FastFeed(numbered(20), 3), FastFeed(numbered(20), 4)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with no_warnings():
        second.batch_at(0, epoch=1)
    with pytest.warns(UserWarning, match="another number of rows a step"):
        second.origins(1)


def endless(feed):
    return itertools.chain.from_iterable(itertools.repeat(feed))


@given(st.integers(0, 12), st.lists(st.integers(0, 9), max_size=2), st.booleans(), st.booleans())
def test_skip_leaves_out_just_those_steps_and_is_in_the_state(drawn, skips, drop_last, sets_epochs):
    whole, first, second, third = (FastFeed(numbered(14), 4, drop_last=drop_last, device="cpu") for _ in range(4))
    expected = numbers(itertools.islice(endless(whole), drawn + sum(skips), drawn + sum(skips) + 6))
    list(itertools.islice(endless(first), drawn))
    second.load_state_dict(first.state_dict())

    def epochs(feed):
        for epoch in itertools.count(first.state_dict()["epoch"]):
            feed.set_epoch(epoch)
            yield from feed

    with no_warnings():
        for steps in skips:
            second.skip(steps)
        third.load_state_dict(second.state_dict())
        assert third.state_dict()["version"] == 5
        assert numbers(itertools.islice(epochs(second) if sets_epochs else endless(second), 6)) == expected
        assert numbers(itertools.islice(endless(third), 6)) == expected


def test_an_epoch_that_was_asked_for_and_skipped_serves_nothing():
    feed = FastFeed(numbered(8), 4)
    feed.set_epoch(5)
    feed.skip(3)
    assert feed.next_pass().steps == 0 and list(feed) == []
    feed.set_epoch(6)
    assert plain(feed) == plain([feed.batch_at(1, 6)])


def test_a_skip_that_would_not_do_what_was_meant_is_named():
    feed = FastFeed(numbered(20), 4)
    next(iter(feed))
    with pytest.warns(UserWarning, match="starts epoch 1"):
        feed.skip(1)
    assert (feed.state_dict()["epoch"], feed.state_dict()["position"]) == (1, 4)
    with pytest.warns(UserWarning, match="undoes the skip"):
        feed.set_epoch(2)
    with pytest.raises(ValueError, match="steps=-1"):
        feed.skip(-1)


def test_origins_counts_blank_records_across_shards(tokenizer, tmp_path):
    shards = [["a", "", "bb", " "], ["ccc"], ["", "dddd"]]
    for at, texts in enumerate(shards):
        (tmp_path / f"{at}.jsonl").write_text("".join(f'{{"text": "{text}"}}\n' for text in texts))
    texts = list(itertools.chain(*shards))
    for data in (tmp_path, {"text": texts}):
        feed = FastFeed(data, 4, tokenizer=tokenizer, shuffle=False, device="cpu")
        assert [texts[origin.index] for [origin] in feed.origins(0)] == ["a", "bb", "ccc", "dddd"]


def test_a_skip_that_a_loaded_state_undoes_is_named():
    feed = FastFeed(numbered(23), 4, device="cpu")
    state = feed.state_dict()
    feed.skip(2)
    with pytest.warns(UserWarning, match="undoes the skip"):
        feed.load_state_dict(state)
