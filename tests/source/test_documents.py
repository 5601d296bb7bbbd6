import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastfeed import FastFeed
from tests.support.documents import served
from tests.support.oracles import IGNORE, column, numbered

X = IGNORE
DOCUMENTS = [[5, 6, 7], [8], [9, 1, 2, 3, 4]]


def padded(documents, width, pad, left=False):
    return torch.tensor([[pad] * (width - len(d)) + d if left else d + [pad] * (width - len(d)) for d in documents])


def test_documents_are_left_aligned_and_padding_is_masked(device, backend):
    [batch] = FastFeed([[5, 0, 7], [], [8]], 4, shuffle=False, pad_id=0, device=device, backend=backend)
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[5, 0, 7], [8, 0, 0]],
        "labels": [[5, 0, 7], [8, X, X]],
        "shift_labels": [[0, 7, X], [X, X, X]],
    }


def test_a_long_document_is_split_and_loses_no_target(device, backend):
    feed = FastFeed([list(range(1, 9)), [1, 2, 3, 4]], 9, seq_len=3, shuffle=False, device=device, backend=backend)
    [batch] = feed
    assert batch["labels"].tolist() == [[1, 2, 3], [4, 5, 6], [7, 8, X], [1, 2, 3]]
    assert batch["shift_labels"].tolist() == [[2, 3, 4], [5, 6, 7], [8, X, X], [2, 3, 4]]


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("pad", [0, -100, 70_000])
def test_padded_rows_give_their_documents(left, pad, monkeypatch):
    monkeypatch.setattr("fastfeed.source.slices.CHUNK", 8)
    rows = padded([*DOCUMENTS, []], 20, pad, left)
    assert served(rows, pad_id=pad, vocab_size=10) == DOCUMENTS
    assert served({"input_ids": rows, "attention_mask": rows != pad}) == DOCUMENTS
    assert served({"input_ids": rows.tolist(), "attention_mask": (rows != pad).long().tolist()}) == DOCUMENTS
    assert max(map(max, column(FastFeed(rows, 2, pad_id=pad, vocab_size=10)))) < 10


@pytest.mark.parametrize(
    ("rows", "eos", "documents"),
    [
        ([[5, 0, 0, 0], [5, 6, 7, 8]], 0, [[5, 0], [5, 6, 7, 8]]),  # the first trailing one ends the text
        ([[0, 0, 5, 0], [5, 6, 7, 0]], 0, [[5, 0], [5, 6, 7, 0]]),
        ([[0, 5, 0, 0], [0, 6, 7, 0]], 0, [[0, 5, 0], [0, 6, 7, 0]]),  # it begins the text too
        ([[5, 0, 6, 0], [0, 6, 0, 0]], None, [[5, 0, 6], [0, 6]]),
        ([[0, 0, 5, 0], [0, 0, 0, 7]], None, [[5, 0], [7]]),
        ([[0, 5, 0, 0, 0], [0, 0, 7, 0, 0]], None, [[0, 5], [0, 0, 7]]),
    ],
)
def test_a_real_token_that_equals_the_pad_id_is_kept(rows, eos, documents):
    assert served(torch.tensor(rows), pad_id=0, eos_id=eos) == documents
    assert served(torch.tensor(rows), "shift_labels", pad_id=0, eos_id=eos) == [d[1:] for d in documents]


def test_rows_padded_on_different_sides_are_served_with_a_notice():
    with pytest.warns(UserWarning, match="attention_mask"):
        assert served(torch.tensor([[0, 0, 5, 6], [7, 8, 0, 0]]), pad_id=0) == [[5, 6], [7, 8]]


def test_a_stream_is_split_after_each_end_of_text():
    assert served(np.array([1, 2, 9, 9, 3, 9, 4]), eos_id=9) == [[1, 2, 9], [9], [3, 9], [4]]
    assert served([1, 9], eos_id=9) == [[1, 9]]


@pytest.mark.parametrize("pack", [False, True])
def test_a_loss_mask_hides_the_prompt(device, backend, pack):
    table = {"input_ids": [list(range(1, 12))], "labels": [[X, X, X, 4, 5, X, 7, 8, X, 10, 11]]}
    [batch] = FastFeed(table, 1, seq_len=12, pack=pack, device=device, backend=backend)
    assert batch["labels"].tolist() == [table["labels"][0] + [X]]
    assert batch["shift_labels"].tolist() == [[*table["labels"][0][1:], X, X]]


def test_a_loss_mask_takes_one_bit_a_token_in_any_form():
    rows = numbered(100, 64)
    mask = rows % 3 > 0
    for extra in ({"labels": rows.masked_fill(~mask, X)}, {"loss_mask": mask}, {"completion_mask": mask.tolist()}):
        assert FastFeed({"input_ids": rows} | extra, 2).nbytes == 6400 * 2 + 800
        assert served({"input_ids": rows} | extra) == [row[keep].tolist() for row, keep in zip(rows, mask, strict=True)]
    assert FastFeed({"input_ids": rows, "labels": rows}, 2).nbytes == 6400 * 2


def test_labels_beside_left_padding_stay_with_their_tokens():
    table = {
        "input_ids": padded(DOCUMENTS, 6, 0, True),
        "labels": padded([[X, 6, 7], [8], [X, X, X, 3, 4]], 6, X, True),
    }
    assert served(table, pad_id=0) == [[6, 7], [8], [3, 4]]


ROWS = padded([[5, 6, 7, 8], [9, 1, 2]], 5, 0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"input_ids": ROWS, "labels": ROWS.roll(-1, 1)}, {}, "shift them twice"),
        ({"input_ids": ROWS, "labels": padded([[6, 7, 8], [1, 2]], 5, X)}, {"pad_id": 0}, "shift them twice"),
        ({"input_ids": [[1, 2, 3], [4, 5]], "labels": [[2, 3, 0], [5, 0]]}, {}, "shift them twice"),
        ({"input_ids": ROWS, "labels": padded([[6, 7, 8, 3], [1, 2, 4]], 5, X)}, {}, "shift them twice"),
        ({"input_ids": ROWS, "labels": padded([[6, 7, 8, 3], [1, 2, 4]], 5, 0)}, {}, "shift them twice"),
        ({"input_ids": ROWS, "labels": ROWS * 2}, {"pack": True}, "10 at row 0, column 0, where input_ids has 5"),
        ({"input_ids": ROWS, "labels": torch.full((2, 5), X)}, {}, "no token to learn"),
        ({"input_ids": ROWS, "attention_mask": ROWS % 2}, {}, "gap in row 0"),
        ({"input_ids": ROWS, "attention_mask": ROWS}, {}, "takes 0 and 1"),
        ({"input_ids": ROWS, "loss_mask": ROWS[:, 1:]}, {}, "one value for each token"),
        ({"input_ids": ROWS, "labels": ROWS[:1]}, {}, "number of rows"),
        ({"input_ids": ROWS / 2}, {}, "2.5 at row 0, column 0"),
        ({"input_ids": [[1, 2], None]}, {}, "row 1 of column 'input_ids'"),
        ({"input_ids": []}, {}, "empty"),
        (ROWS * 0, {"pad_id": 0}, "no token"),
        (torch.arange(9), {"pack": True, "seq_len": 2}, "eos_id"),
    ],
)
def test_bad_documents_are_refused(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        FastFeed(data, 2, **options)


def test_printing_a_feed_accounts_for_every_token():
    assert repr(FastFeed(DOCUMENTS, 2, device="cpu")) == (
        "FastFeed(on cpu, 54 bytes, 3 samples, 2 steps of 2, rows of 5 tokens, fill 60.0%, "
        "9 tokens served, 6 padded, 0 left out)"
    )
    assert "8 tokens served, 0 padded, 3 left out" in repr(FastFeed(torch.arange(12), 2, seq_len=4))


@given(lengths=st.lists(st.integers(1, 9), min_size=9, max_size=30), pack=st.booleans())
def test_the_printed_counts_are_those_of_the_next_epoch(lengths, pack):
    feed = FastFeed([[1] * length for length in lengths + [9] * 3], 3, pack=pack, drop_last=True)
    for _ in range(2):
        printed = [int(n) for n in re.findall(r"(\d+) (?:tokens served|padded|left out)", repr(feed))]
        ids = torch.tensor(column(feed))
        assert printed == [ids.sum(), (ids == 0).sum(), sum(lengths) + 27 - ids.sum()]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_many_documents_are_read_in_bulk_and_still_checked(kind, monkeypatch):
    monkeypatch.setattr("fastfeed.source.slices.CHUNK", 504)
    documents = [list(range(n, n + 1 + n % 5)) for n in range(600)]
    assert served([kind(d) for d in documents]) == served([kind(d) for d in documents] + [[]] * 70) == documents
    documents[300] = [1, 2.5]
    with pytest.raises(TypeError, match="document 300"):
        served([kind(d) for d in documents])
