"""Builders nest and lose nothing, and each column is padded and masked as its name asks."""

import numpy as np
import pyarrow
import pytest
import torch

from fastfeed import FastFeed, as_columns, by_length, in_16_bits, masked
from fastfeed.source.files import detect
from tests.support import writers
from tests.support.column_sources import Bert
from tests.support.oracles import IGNORE, bert_tokenizer, column, no_warnings, plain

X = IGNORE
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def only_batch(data, **options):
    [batch] = plain(FastFeed(data, 9, shuffle=False, **options))
    return batch


def unmasked(batch):
    rows = zip(batch["input_ids"], batch["labels"], strict=True)
    return [[token if label == X else label for token, label in zip(*row, strict=True)] for row in rows]


def test_as_columns_keeps_what_a_classifier_needs():
    table = {"input_ids": [[5, 6, 0]], "attention_mask": [[1, 1, 0]], "token_type_ids": [[0, 1, 0]]}
    assert only_batch(as_columns(table), pad_id=0) == table
    assert only_batch(as_columns([[5, 6], [7]])) == {"input_ids": [[5, 6], [7, 0]], "attention_mask": [[1, 1], [1, 0]]}
    assert only_batch(as_columns(torch.arange(3))) == [0, 1, 2]
    with pytest.raises(ValueError, match="seq_len is for language-model data"):
        only_batch(as_columns({"input_ids": [[5, 6, 7], [8]]}), seq_len=2)


def test_labels_that_are_shifted_already_are_served_by_the_cure_that_their_refusal_names():
    table = {"input_ids": [[1, 2, 3]], "labels": [[2, 3, 4]]}
    with pytest.raises(ValueError, match="as_columns"):
        only_batch(table)
    assert only_batch(as_columns(table)) == table


def test_by_length_keeps_a_prepared_files_loss_mask(tmp_path):
    table = {"input_ids": [[5, 6, 7], [8, 9]], "labels": [[X, X, 7], [X, 9]]}
    path = writers.prepared(tmp_path / "a", table)
    expected = {"input_ids": [[5, 6, 7], [8, 9, 0]], "labels": [[X, X, 7], [X, 9, X]]}
    expected["attention_mask"] = [[1, 1, 1], [1, 1, 0]]
    assert only_batch(by_length(path)) == only_batch(by_length([path])) == only_batch(by_length(table)) == expected
    with pytest.warns(UserWarning, match=r"leaves out \['labels'\]"):
        only_batch(masked(path, Bert()))


def test_by_length_reads_with_the_feeds_tokenizer_and_ids(tokenizer, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Q", "answer": "A"}\n{"text": "b"}')
    [question, answer, other], end = tokenizer("QAb")["input_ids"], tokenizer.eos_token_id
    batch = only_batch(by_length(tmp_path / "a.jsonl"), tokenizer=tokenizer)
    assert batch["input_ids"][0] == [question, answer, end] and batch["labels"] == [[X, answer, end], [other, end, X]]
    assert only_batch(by_length({"text": ["b", "bb"]}), tokenizer=tokenizer)["labels"][0] == [other, end, X]
    assert only_batch(by_length([[5, 6, 0], [7, 0, 0]]), pad_id=0)["attention_mask"] == [[1, 1], [1, 0]]
    assert only_batch(by_length(np.array([5, 6, 9, 7, 9])), eos_id=9)["input_ids"] == [[5, 6, 9], [7, 9, 9]]
    with pytest.raises(ValueError, match=r"one stream.*eos_id"):
        only_batch(by_length(np.arange(5)))


def test_by_length_strips_and_cuts_a_table_as_it_does_a_list():
    rows = [[5, 6, 7, 0], [8, 0, 0, 0]]
    for options in ({"pad_id": 0}, {"pad_id": 0, "seq_len": 2}, {"pad_id": 0, "seq_len": 2, "overflow": "truncate"}):
        assert only_batch(by_length({"input_ids": rows}), **options) == only_batch(by_length(rows), **options)
    table = {"input_ids": rows, "labels": [[5, X, 7, X], [8, X, X, X]]}
    assert only_batch(by_length(table), pad_id=0, seq_len=2) == {
        "input_ids": [[5, 6], [7, 0], [8, 0]],
        "labels": [[5, X], [7, X], [8, X]],
        "attention_mask": [[1, 1], [1, 0], [1, 0]],
    }
    classified = by_length({"input_ids": rows, "label": [1, 0]})
    assert only_batch(classified, pad_id=0)["attention_mask"] == [[1, 1, 1], [1, 0, 0]]
    for data in (classified, masked([[5, 6, 7], [8]], Bert())):
        with pytest.raises(ValueError, match=r"seq_len is for language-model data.*a builder"):
            only_batch(data, pad_id=0, seq_len=2)


@pytest.mark.parametrize("piece", [2, 999])
@pytest.mark.parametrize(("overflow", "rows"), [("truncate", ["a b c", "h", "a b c"]), ("drop", ["h", "a b c"])])
def test_masked_truncates_or_drops_long_text_and_adds_no_special_token_twice(monkeypatch, piece, overflow, rows):
    monkeypatch.setattr("fastfeed.source.text.passages.PIECE", piece)
    tokenizer = bert_tokenizer()
    data = masked(["a b c d e f g", "[CLS] h [SEP]", "a b c"], tokenizer)
    assert unmasked(only_batch(data, seq_len=5, overflow=overflow)) == tokenizer(rows, padding=True)["input_ids"]
    with pytest.raises(ValueError, match="longer than a row"):
        only_batch(data, seq_len=5, overflow="error")


def test_a_mask_is_padded_with_0_whatever_else_its_name_holds(tmp_path):
    masks = dict.fromkeys(["labels_mask", "input_ids_mask"], ([1, 1], [1]))
    batch = only_batch({"input_ids": [[5, 6], [7]], "label": [0, 1]} | masks, pad_id=3)
    assert batch["labels_mask"] == batch["input_ids_mask"] == [[1, 1], [1, 0]]


def test_json_lines_of_other_ids_are_a_table(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"chosen_input_ids": [5, 6]}\n{"chosen_input_ids": [7]}')
    assert only_batch(tmp_path / "a.jsonl", pad_id=3)["chosen_input_ids"] == [[5, 6], [7, 3]]


def test_masked_tokenizes_text_as_its_own_tokenizer_does(tmp_path):
    tokenizer, texts = bert_tokenizer(model_max_length=6), ["a b c", "d"]
    (tmp_path / "a.csv").write_text("\n".join(["text", *texts]))
    expected = tokenizer(texts, padding=True)
    for data in (texts, {"text": texts}, tmp_path / "a.csv", by_length(tmp_path / "a.csv")):
        batch = only_batch(masked(data, tokenizer, 0.9))
        assert unmasked(batch) == expected["input_ids"] and batch["attention_mask"] == expected["attention_mask"]
        assert tokenizer.mask_token_id in batch["input_ids"][0]


@pytest.mark.parametrize(("seq_len", "rows"), [(None, ["a b c d", "e f g"]), (5, ["a b c", "d e f", "g"])])
def test_masked_cuts_a_long_text_into_rows_that_each_have_their_special_tokens(tmp_path, seq_len, rows):
    tokenizer = bert_tokenizer(model_max_length=6)
    (tmp_path / "a.txt").write_text("a b c d e f g")
    batch = only_batch(masked(tmp_path / "a.txt", tokenizer), seq_len=seq_len)
    assert unmasked(batch) == tokenizer(rows, padding=True)["input_ids"]


def test_feeds_that_share_a_description_read_it_once(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(detect, "load", lambda *given, real=detect.load: reads.append(given) or real(*given))
    shared = by_length(writers.parquet(tmp_path / "a", [[1, 2], [3]]))
    assert only_batch(shared) == only_batch(shared) and len(reads) == 1


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: by_length({"input_ids": [[1, 0], [2, 3]], "label": [0, 1]}), {}, "by_length has no effect"),
        (lambda: in_16_bits({"x": [1, 2]}), {}, "in_16_bits has no effect"),
        (lambda: {"x": [1, 2]}, {"vocab_size": 9}, "vocab_size has no effect"),
        (lambda: (torch.ones(2, 3, dtype=torch.int64),), {"pad_id": 0}, "pad_id has no effect"),
        (lambda: (torch.ones(2),), {"ignore_index": -1}, "ignore_index has no effect"),
        (lambda: masked([[5, 6, 0, 0]], Bert()), {}, "run of the id 0"),
        (lambda: masked({"input_ids": [[1, 5]], "special_tokens_mask": [[1, 1]]}, Bert()), {}, "special_tokens_mask"),
        (lambda: masked({"input_ids": [[5, 6]], "loss_mask": [[0, 1]]}, Bert()), {}, "does not look at"),
        (lambda: masked([{"prompt": "a", "answer": " b"}], bert_tokenizer()), {}, "prompts are learnt too"),
        (lambda: masked([[5, 6]], Bert()), {"tokenizer": bert_tokenizer()}, "its own tokenizer"),
        (lambda: [[1, 2]], {"token_dtype": "uint32"}, "token_dtype='uint32' has no effect"),
    ],
)
def test_what_takes_no_effect_is_named(make, options, message):
    with pytest.warns(UserWarning, match=message):
        only_batch(make(), **options)


def test_columns_that_only_repeat_the_ids_leave_masked_without_a_word():
    table = {"input_ids": [[1, 5, 2]], "labels": [[1, 5, 2]], "special_tokens_mask": [[1, 0, 1]]}
    assert unmasked(only_batch(masked(table, Bert()))) == [[1, 5, 2]]


def test_preference_columns_are_padded_by_their_kind_and_each_mask_fits_its_ids():
    table = {"chosen_input_ids": [[5], [6, 7]], "chosen_labels": [[5], [X, 7]], "rejected_input_ids": [[1, 2, 3], [4]]}
    with pytest.warns(UserWarning, match=r"fits 'chosen_input_ids' alone.*'rejected_attention_mask'"):
        batch = only_batch(table, pad_id=9)
    assert batch == {
        "chosen_input_ids": [[5, 9], [6, 7]],
        "chosen_labels": [[5, X], [X, 7]],
        "rejected_input_ids": [[1, 2, 3], [4, 9, 9]],
        "attention_mask": [[1, 0], [1, 1]],
    }
    mended = only_batch(table | {"rejected_attention_mask": [[1, 1, 1], [1]]}, pad_id=9)
    assert mended["rejected_attention_mask"] == [[1, 1, 1], [1, 0, 0]]
    with pytest.raises(ValueError, match="'rejected_attention_mask' are not as long"):
        only_batch(table | {"rejected_attention_mask": [[1], [1, 1]]})
    with pytest.raises(ValueError, match="outside the vocabulary"):
        FastFeed(table, 1, vocab_size=7)


def test_the_attention_mask_never_follows_the_decoder(device):
    decoder = {"decoder_input_ids": [[1], [1, 2]], "labels": [[2], [2, 3]]}
    batch = only_batch({"input_ids": torch.tensor([[5, 6, 7]] * 2)} | decoder, pad_id=9, device=device)
    assert batch["attention_mask"] == [[1, 1, 1]] * 2 and batch["decoder_input_ids"] == [[1, 9], [1, 2]]
    assert "attention_mask" not in only_batch({"input_features": torch.zeros(2, 3, 4)} | decoder, device=device)


HUGE = 2**63 + 5


@pytest.mark.parametrize(
    "make",
    [
        lambda: pyarrow.table({"x": pyarrow.array([1, HUGE], pyarrow.uint64())}),
        lambda: {"x": [-1, HUGE]},
        lambda: {"x": [[-1, HUGE], [1]]},
        lambda: {"x": [np.array([HUGE], np.uint64), np.array([-1, 2])]},
        lambda: {"x": [2**70, 1]},
        lambda: [np.array([HUGE], np.uint64), np.array([1, 2])],
    ],
)
def test_an_integer_that_does_not_fit_in_int64_is_refused(make):
    with pytest.raises(ValueError, match=r"does not fit in (the int64|int64|32 bits)"):
        only_batch(make())


def test_large_integers_that_do_fit_keep_every_digit(tmp_path):
    large = 2**62 + 1
    with no_warnings():
        assert only_batch({"x": [np.array([large], np.uint64), np.array([-1])]}) == {"x": [[large], [-1]]}
    np.savez(tmp_path / "a", x=np.array([HUGE], np.uint64), y=[0])
    assert column(FastFeed(tmp_path, 1), "x") == [HUGE]
    np.savez(tmp_path / "b", x=np.array([-1]), y=[0])
    with pytest.raises(ValueError, match="does not fit"):
        FastFeed(tmp_path, 1)
