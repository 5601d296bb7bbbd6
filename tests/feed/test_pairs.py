"""Pairs of inputs and next tokens, for a model of the user's own, and the notes on rows that are mostly padding."""

import itertools
import pickle

import pytest
import torch

from fastfeed import FastFeed, StreamFeed, mix, split
from tests.support.oracles import IGNORE, no_warnings

DOCUMENTS = [[100 * n + at for at in range(2 + n * 5 % 11)] for n in range(1, 41)]
TEXT = list(itertools.chain(*DOCUMENTS))
JOINED = {"seq_len": 32, "output": "pair", "pack": True}


def pairs(feed):
    return [pair for x, y in feed for pair in zip(x.flatten().tolist(), y.flatten().tolist(), strict=True)]


@pytest.mark.parametrize("residency", ["device", "host"])
def test_packed_pairs_are_the_documents_end_to_end_in_full_rows(device, residency):
    with no_warnings():
        feed = FastFeed(DOCUMENTS, 3, shuffle=False, device=device, residency=residency, **JOINED)
    served = (len(TEXT) - 1) // 32 * 32
    assert pairs(feed) == list(itertools.pairwise(TEXT))[:served]
    assert "fill 100.0%" in repr(feed) and f"{len(TEXT) - 1 - served} left out" in repr(feed)


def test_packed_pairs_keep_a_loss_mask_and_lose_their_padding():
    rows = torch.tensor([[1, 2, 3, 0], [4, 5, 0, 0], [6, 7, 8, 9]])
    table = {"input_ids": rows, "loss_mask": rows != 5}
    feed = FastFeed(table, 2, pad_id=0, shuffle=False, ignore_index=-1, **JOINED | {"seq_len": 4})
    assert pairs(feed) == list(zip(range(1, 9), [2, 3, 4, -1, 6, 7, 8, 9], strict=True))


def test_packed_pairs_name_their_documents_and_resume():
    feed = FastFeed(split(DOCUMENTS, 4)[0], 2, **JOINED)
    inputs, _ = next(iter(feed))
    expected = [sorted({token // 100 - 1 for token in row}) for row in inputs.tolist()]
    assert [[origin.index for origin in row] for row in feed.origins(0)] == expected
    resumed = pickle.loads(pickle.dumps(feed))
    resumed.load_state_dict(feed.state_dict())
    assert pairs(resumed) == pairs(FastFeed(split(DOCUMENTS, 4)[0], 2, **JOINED))[64:]
    with pytest.raises(ValueError, match="documents"):
        FastFeed(split(DOCUMENTS, 4)[0], 2, seq_len=32, pack=True).load_state_dict(feed.state_dict())


def test_a_mixture_joins_each_source_and_data_shorter_than_a_row_is_padded():
    feed = FastFeed(mix([DOCUMENTS, torch.arange(9000, 9065)], [4, 1]), 2, **JOINED)
    assert set(pairs(feed)) <= {*itertools.pairwise(TEXT), *itertools.pairwise(range(9000, 9065))}
    assert pairs(FastFeed([[1, 2], [3]], 1, **JOINED))[:4] == [(1, 2), (2, 3), (3, IGNORE), (0, IGNORE)]


def test_a_stream_of_packed_pairs_loses_no_target_of_any_document():
    with no_warnings():
        served = pairs(StreamFeed(lambda: iter(DOCUMENTS), 2, window=150, **JOINED))
    learnt = [pair for pair in served if pair[1] != IGNORE]
    within = {pair for document in DOCUMENTS for pair in itertools.pairwise(document)}
    assert within <= set(learnt) <= set(itertools.pairwise(TEXT))
    assert len(set(learnt)) == len(learnt) > len(served) - 2 * 32


def test_pairs_that_are_mostly_padding_get_one_note():
    for build in (FastFeed, lambda data, *args, **options: StreamFeed(lambda: iter(data), *args, window=99, **options)):
        with pytest.warns(UserWarning, match="% of the rows' tokens are padding; pass pack=True") as caught:
            list(build(DOCUMENTS, 2, seq_len=32, output="pair"))
        assert len(caught) == 1
    with no_warnings():
        FastFeed(DOCUMENTS, 2, output="pair")


PADDED = torch.tensor([document + [9999] * (32 - len(document)) for document in DOCUMENTS])
FORMS = {
    "rows": (PADDED, {}),
    "on the left": (PADDED.flip(1), {}),
    "lists": (PADDED.tolist(), {}),
    "a table": ({"input_ids": PADDED, "labels": PADDED}, {}),
    "another pad_id": (PADDED, {"pad_id": 0}),
    "flattened": (PADDED.flatten(), {"seq_len": 32}),
    "flattened, with eos_id": (PADDED.flatten(), {"seq_len": 32, "eos_id": 9999}),
}


@pytest.mark.parametrize("form", FORMS)
def test_padding_that_no_one_declared_gets_one_note(form):
    data, options = FORMS[form]
    with pytest.warns(UserWarning, match=r"pad_id=9999.*pack=True") as caught:
        FastFeed(data, 4, **options)
    assert len(caught) == 1


def test_the_notes_cure_works_and_a_few_repeats_get_no_note():
    with no_warnings():
        assert f"{len(TEXT)} tokens served" in repr(FastFeed(PADDED, 4, pad_id=9999, pack=True))
        FastFeed([[*range(50), 7, 7, 7]] * 9, 4), FastFeed([[3] * 20] * 9, 4), FastFeed([3] * 99, 4, seq_len=8)
