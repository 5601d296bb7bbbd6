import collections
import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastfeed import FastFeed, fuse
from fastfeed.feed.tokens import packing
from fastfeed.source.slices import offsets_of
from tests.support.documents import distinct, message_lengths
from tests.support.oracles import IGNORE, column, error, gradients, plain, tiny_gpt2, tiny_llama


def test_a_packed_row_keeps_its_documents_apart(device, backend):
    [batch] = FastFeed([[0, 1, 2], [7, 8, 9]], 1, seq_len=8, pack=True, pad_id=4, device=device, backend=backend)
    a, b = (0, 7) if batch["input_ids"].tolist()[0][0] == 0 else (7, 0)
    assert plain(batch) == {
        "input_ids": [[a, a + 1, a + 2, b, b + 1, b + 2, 4, 4]],
        "labels": [[IGNORE, a + 1, a + 2, IGNORE, b + 1, b + 2, IGNORE, IGNORE]],
        "shift_labels": [[a + 1, a + 2, IGNORE, b + 1, b + 2, IGNORE, IGNORE, IGNORE]],
        "position_ids": [[0, 1, 2, 0, 1, 2, 0, 1]],
        "use_cache": False,
    }


@given(st.lists(st.integers(0, 40), min_size=1, max_size=60).filter(any), st.integers(1, 24), st.integers(0, 9))
def test_every_target_is_served_once_after_its_own_token(lengths, seq_len, seed):
    documents = distinct(lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "GROUP", 4)  # many groups, and some of them empty
        batches = list(FastFeed(documents, 3, seq_len=seq_len, pack=True, seed=seed))
    ids, targets, positions = (np.array(column(batches, n)) for n in ("input_ids", "shift_labels", "position_ids"))
    pairs = zip(ids[targets != IGNORE], targets[targets != IGNORE], strict=True)
    assert sorted(pairs) == [pair for document in documents for pair in itertools.pairwise(document)]
    goes_on = positions[:, 1:] == positions[:, :-1] + 1
    assert np.array_equal(goes_on[ids[:, :-1] > 0], (targets[:, :-1] != IGNORE)[ids[:, :-1] > 0])


@pytest.mark.parametrize(("seq_len", "longest"), [(1, 3), (33, 80), (64, 1), (1100, 300)])
def test_every_backend_packs_the_same_bits(device, backend, seq_len, longest):
    documents = distinct(np.random.default_rng(0).integers(1, longest + 1, 70))
    table = {"input_ids": documents, "loss_mask": [[token % 5 > 0 for token in document] for document in documents]}
    options = {"batch_size": 4, "seq_len": seq_len, "pack": True}
    options |= {"overflow": "split"}
    expected = plain(FastFeed(table, **options, device="cpu", backend="numba"))
    assert plain(FastFeed(table, **options, device=device, backend=backend)) == expected


@pytest.mark.parametrize("count", [5574, 200_000])
def test_messages_fill_over_99_percent_with_random_companions(count):
    lengths = np.sort(message_lengths(count))  # sorted: neighbours in the file also have one length
    starts, spans, firsts, _ = packing.plan(offsets_of(lengths)[:-1], lengths, 512, seed=0)
    assert lengths.sum() / (512 * (len(firsts) - 1)) > 0.99
    same_row = np.ones(count - 1, bool)
    same_row[firsts[1:-1] - 1] = False
    for values in (starts, spans):
        assert abs(np.corrcoef(values[:-1][same_row], values[1:][same_row])[0, 1]) < 0.1


def test_documents_as_long_as_a_row_still_pack_well():
    lengths = np.random.default_rng(0).integers(1, 513, 5000, dtype=np.int32)
    assert lengths.sum() / (512 * (len(packing.plan(offsets_of(lengths)[:-1], lengths, 512, 0)[2]) - 1)) > 0.97


def test_golden_values_pin_the_plan():
    lengths = (np.arange(100_000, dtype=np.int32) * 7 % 23) + 1
    starts, _, firsts, _ = packing.plan(np.arange(100_000), lengths, 64, seed=3)
    assert (starts[:6].tolist(), starts[-3:].tolist(), len(firsts)) == (
        [84297, 92423, 32628, 75403, 96696, 65746],
        [43608, 59478, 66194],
        18751,
    )


def test_a_state_brings_its_own_plan(device):
    documents, options = distinct(message_lengths(60)), {"batch_size": 2, "seq_len": 64, "pack": True, "device": device}
    feed, other = FastFeed(documents, seed=1, **options), FastFeed(documents, seed=2, **options)
    assert collections.Counter(map(tuple, column(feed))) != collections.Counter(map(tuple, column(other)))
    batches = iter(feed)
    next(batches)
    other.load_state_dict(feed.state_dict())
    assert plain(other) == plain(batches)


@pytest.mark.model
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("prepare", [fuse, lambda model: model], ids=["fused", "unmodified"])
@pytest.mark.parametrize("build", [tiny_gpt2, tiny_llama])
def test_the_loss_is_that_of_the_documents_one_by_one(hardware, build, attention, prepare):
    unmodified, documents = build(attention), distinct([5, 1, 9, 3, 12, 2, 7, 4])
    model, targets, losses = prepare(copy.deepcopy(unmodified)).to(hardware), 35, []
    for each, batches in (
        (model, FastFeed(documents, 2, seq_len=16, pack=True, device=hardware)),
        (unmodified, ({"input_ids": torch.tensor([d]), "labels": torch.tensor([d])} for d in documents)),
    ):
        losses.append(sum(each(**batch, num_items_in_batch=targets).loss for batch in batches))
        losses[-1].backward()
    assert error(*losses) < 1e-5 and error(gradients(model), gradients(unmodified)) < 2e-5
