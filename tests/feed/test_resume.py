import itertools
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastfeed import FastFeed, mix
from tests.support.oracles import numbered, numbers, shuffled

ROWS = numbered(11)


def epoch(number, seed=0):
    return [shuffled(position, 11, seed, number) for position in range(11)]


def draw(feed, steps):
    return numbers(itertools.islice(itertools.chain.from_iterable(itertools.repeat(feed)), steps))


def restored(feed, batch_size=3, **options):
    fresh = FastFeed(ROWS, batch_size, seed=99, device=feed.device, **options)
    fresh.load_state_dict(json.loads(json.dumps(feed.state_dict())))
    return fresh


def test_each_pass_that_draws_a_batch_starts_the_next_epoch():
    feed = FastFeed(ROWS, 3)
    iter(feed), iter(feed)
    assert numbers(feed) == epoch(0) != epoch(1)
    assert draw(feed, 1) == epoch(1)[:3]
    assert numbers(feed) == epoch(2)


def test_set_epoch_names_the_next_pass_even_after_iter():
    feed = FastFeed(ROWS, 3)
    early = iter(feed)
    feed.set_epoch(5)
    assert numbers(early) == epoch(5)
    feed.set_epoch(5)
    assert numbers(feed) + numbers(feed) == epoch(5) + epoch(6)


def test_two_passes_at_once_keep_their_own_epochs():
    feed = FastFeed(ROWS, 3)
    first, second = zip(*zip(feed, feed, strict=True), strict=True)
    assert (numbers(first), numbers(second)) == (epoch(0), epoch(1))


@settings(max_examples=25)
@given(stops=st.lists(st.integers(0, 9), max_size=4), drop_last=st.booleans())
def test_any_chain_of_resumes_gives_the_uninterrupted_sequence(stops, drop_last):
    feed, served = FastFeed(ROWS, 3, seed=4, drop_last=drop_last), []
    for steps in stops:
        served += draw(feed, steps)
        feed = restored(feed, drop_last=drop_last)
    served += draw(feed, 5)
    expected = [
        number for index in range(len(served) // 9 + 1) for number in epoch(index, seed=4)[: 9 if drop_last else 11]
    ]
    assert served == expected[: len(served)]


def test_resume_counts_batches_handed_out_not_prefetched(device):
    feed = FastFeed(ROWS, 3, device=device)
    assert draw(feed, 1) + numbers(restored(feed, batch_size=5)) == epoch(0)


@pytest.mark.parametrize(("steps", "left"), [(6, 5), (8, 0)])
def test_set_epoch_of_the_epoch_just_restored_keeps_the_position(steps, left):
    feed = FastFeed(ROWS, 3)
    draw(feed, steps)
    feed = restored(feed)
    feed.set_epoch(1)
    assert numbers(feed) == epoch(1)[11 - left :]
    assert numbers(feed) == epoch(2)


def test_a_version_1_state_still_opens():
    data = {"tokens": 44, "documents": 11, "seq_len": 4, "pack": False, "sample": "1d46d00cfceb9f75"}
    feed = FastFeed(ROWS, 3)
    feed.load_state_dict({"version": 1, "seed": 4, "shuffle": True, "epoch": 2, "position": 6, "data": data})
    assert numbers(feed) == epoch(2, seed=4)[6:]


@pytest.mark.parametrize(
    ("other", "change", "message"),
    [
        (FastFeed(numbered(12), 3), {}, "tokens was 44 and is 48"),
        (FastFeed(ROWS + 1, 3), {}, "sample was"),
        (FastFeed(ROWS.flatten(), 3, seq_len=4), {}, "documents was 11"),
        (FastFeed(ROWS, 3, shuffle=False), {}, "shuffle was True"),
        (FastFeed(ROWS, 3), {"version": 99}, "upgrade"),
        (FastFeed(ROWS, 3), {"position": 12}, "position"),
        (FastFeed(ROWS, 3), {"epoch": None}, "epoch"),
    ],
)
def test_a_state_for_other_data_is_refused(other, change, message):
    before = other.state_dict()
    with pytest.raises(ValueError, match=message):
        other.load_state_dict(FastFeed(ROWS, 3).state_dict() | change)
    assert other.state_dict() == before


def one_changed(values):
    """A copy that differs in one value, which lies between the evenly spaced runs of the sample."""
    changed = values.clone()
    changed.view(-1)[100] += 1
    return changed


IDS = torch.arange(16_000).view(-1, 8) % 5000
KINDS = {
    "ids": lambda ids: ids.flatten(),
    "a mask": lambda ids: {"input_ids": IDS, "loss_mask": ids % 2},
    "a column": lambda ids: (ids / 2, IDS[:, 0]),
    "a mixture": lambda ids: mix([IDS[:9], ids], [1, 1]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_is_refused_after_any_one_value_has_changed(device, kind):
    state = FastFeed(KINDS[kind](IDS), 4, device="cpu").state_dict()
    FastFeed(KINDS[kind](IDS.short()), 4, device=device).load_state_dict(state)
    with pytest.raises(ValueError, match="saved for other data"):
        FastFeed(KINDS[kind](one_changed(IDS)), 4, device=device).load_state_dict(state)


def test_a_state_moves_between_residencies_and_covers_all_of_a_text_on_the_host(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("fastfeed.feed.tokens.pipeline.SMALL_FILE", 0)
    IDS.short().numpy().tofile(tmp_path / "ids.bin")
    records = [{"prompt": "ab " * 3000, "completion": "c"}]
    for data, options in ((tmp_path / "ids.bin", {}), (records, {"tokenizer": tokenizer})):
        one, other = (FastFeed(data, 1, device="cpu", residency=place, **options) for place in ("device", "host"))
        one.load_state_dict(other.state_dict())
        other.load_state_dict(one.state_dict())
    records[0]["prompt"] = "ab " * 33 + "ax " + "ab " * 2966
    with pytest.raises(ValueError, match="saved for other data"):
        FastFeed(records, 1, device="cpu", residency="host", tokenizer=tokenizer).load_state_dict(other.state_dict())
