"""Text is read as it was written: its tokens, its fields, its quotation marks and its files."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile

import pyarrow
import pytest
import transformers

from fastfeed import FastFeed
from fastfeed.source.text import passages
from tests.support.documents import served
from tests.support.oracles import IGNORE, byte_tokenizer, no_warnings, spacing_tokenizer

TOKENIZERS = {"spacing": spacing_tokenizer, "bytes": byte_tokenizer, "in Python": transformers.ByT5Tokenizer}


def whole(tokenizer, text):
    return [token for token in tokenizer(text)["input_ids"] if token != tokenizer.eos_token_id] + [
        tokenizer.eos_token_id
    ]


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize(("prompt", "completion"), [("ask:\n", "yes"), ("ask:", " yes"), ("a", "b")])
def test_a_prompt_and_its_completion_get_the_tokens_of_the_whole_text(kind, prompt, completion):
    tokenizer = TOKENIZERS[kind]()
    [batch] = FastFeed({"prompt": [prompt], "completion": [completion]}, 1, tokenizer=tokenizer)
    ids, unlearnt = whole(tokenizer, prompt + completion), len(whole(tokenizer, prompt)) - 1
    assert batch["input_ids"].tolist() == [ids] and batch["labels"].tolist() == [[IGNORE] * unlearnt + ids[unlearnt:]]


def test_a_token_that_holds_any_of_the_answer_is_learnt():
    tokenizer = spacing_tokenizer()
    [learnt] = served({"prompt": ["ask: "], "completion": ["yes"]}, tokenizer=tokenizer)
    assert tokenizer.convert_ids_to_tokens(learnt) == ["_y", "e", "s", "</s>"]


@pytest.mark.parametrize("text", ["<s>ab</s>", "<s>ab", "ab</s>", "ab"])
def test_special_tokens_that_the_text_has_are_not_added_again(text):
    [ids] = served([text, " "], tokenizer=spacing_tokenizer())
    assert (ids[0], ids[-1], ids.count(1), ids.count(2)) == (1, 2, 1, 1)


def test_an_end_of_text_before_a_last_line_end_is_not_added_again(tokenizer):
    assert served(["ab<|endoftext|>\n"], tokenizer=tokenizer)[0].count(tokenizer.eos_token_id) == 1


@pytest.mark.parametrize("kind", ["spacing", "bytes"])
@pytest.mark.parametrize("text", ["ab yes\ncd\n" * 20, "abc" * 100], ids=["words", "no spaces"])
def test_long_text_is_tokenized_in_pieces_and_gets_the_tokens_of_the_whole(kind, text, tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "PIECE", 8)
    monkeypatch.setattr(passages, "LONGEST_WORD", 40)
    tokenizer = TOKENIZERS[kind]()
    (tmp_path / "a.txt").write_text(text)
    ids = whole(tokenizer, text)
    assert served(tmp_path / "a.txt", tokenizer=tokenizer) == served({"text": [text]}, tokenizer=tokenizer) == [ids]
    record = {"prompt": [text[:102]], "completion": [text[102:]]}
    assert served(record, tokenizer=tokenizer) == [ids[len(whole(tokenizer, text[:102])) - 1 :]]


def test_fields_that_are_left_out_are_counted_in_one_warning_whose_cure_works(decoded, tmp_path):
    records = [{"prompt": "Q", "input": text, "completion": "A"} for text in ("acorns", "")]
    for name in ("a.jsonl", "b.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    for data in (tmp_path, records * 2):
        with pytest.warns(UserWarning, match=r"'input' \([24] records\).*into `text` or `prompt`") as said:
            decoded(data)
        assert len(said) == 1
    with no_warnings():
        assert decoded([{"prompt": "Q acorns", "completion": "A"}]) == ["A"]


@pytest.mark.filterwarnings("ignore:.*fields are left out")
@pytest.mark.parametrize(
    "texts",
    [
        ['"Soon" is what he said', "fine"],
        ['"Never closed', "second message", 'the rod is 12"'],
        ['"Hello"', "there, you"],
        ['"a, b"', 'say "hi"'],
    ],
)
def test_a_tsv_that_does_not_quote_is_read_as_written(decoded, texts):
    assert decoded("label\ttext\n" + "".join(f"ham\t{text}\n" for text in texts), "a.tsv") == texts
    assert decoded("text|label\n" + "".join(f"{text}|ham\n" for text in texts), "a.csv") == texts


@pytest.mark.filterwarnings("ignore:.*fields are left out")
def test_a_tsv_that_does_quote_is_unquoted(decoded):
    assert decoded('id\ttext\n1\t"say ""hi"""\n2\t"a, b"\n', "a.tsv") == ['say "hi"', "a, b"]
    assert decoded('"id"\t"text"\n1\t"Hello"\n', "a.tsv") == ["Hello"]
    assert decoded('text\n"Soon" he said, twice\nfine\n', "a.tsv") == ['"Soon" he said, twice', "fine"]
    with pytest.warns(UserWarning, match="span several lines.*add a second column"):
        assert decoded('text\n"two\nlines"\n', "a.tsv") == ["two\nlines"]


@pytest.mark.filterwarnings("ignore:.*fields are left out")
@pytest.mark.parametrize("header", ["id\ttext\t", "id\ttext", "text\t"])
@pytest.mark.parametrize("texts", [["two\nlines"], ["plain", 'say "hi"\n\ntwice', "last"]])
def test_a_quoted_tsv_whose_rows_end_in_a_tab_keeps_cells_of_several_lines(decoded, header, texts):
    out = io.StringIO()
    rows = [[at, text, ""] if "id" in header else [text, ""] for at, text in enumerate(texts)]
    csv.writer(out, delimiter="\t").writerows(rows)
    assert decoded(f"{header}\n{out.getvalue()}", "a.tsv") == texts


@pytest.mark.filterwarnings("ignore:.*fields are left out")
@pytest.mark.parametrize(
    ("name", "header", "content", "texts"),
    [
        ("a.tsv", "label\ttext", 'ham\tyes, soon, I think\nspam\t"call" now\n', ["yes, soon, I think", '"call" now']),
        ("a.csv", "text,id", '"Hi, you",1\nBye now,2\n', ["Hi, you", "Bye now"]),
        ("a.tsv", "text", "one, two\nthree\n", ["one, two", "three"]),
    ],
)
def test_a_table_with_no_header_is_asked_for_one(decoded, name, header, content, texts):
    with pytest.raises(ValueError, match="put a line of names above it"):
        decoded(content, name)
    assert decoded(f"{header}\n{content}", name) == texts


def test_every_file_in_a_folder_is_read_or_named_and_none_twice(decoded, tmp_path):
    skipped = ["license-plates.txt", "_b.txt", "chat.log", "a.py", ".notes.txt", "README.md"]
    (tmp_path / "v1").mkdir()
    for name in [*skipped, "v1/c.txt", ".DS_Store"]:
        (tmp_path / name).write_text(name)
    (tmp_path / "latest").symlink_to("v1")
    (tmp_path / "v1/up").symlink_to("..")
    with pytest.warns(UserWarning, match="pass its own path") as said:
        assert decoded(tmp_path) == ["v1/c.txt"]
    assert len(said) == 1 and all(name in str(said[0].message) for name in [*skipped, "latest/c.txt", "v1/up"])
    assert decoded([tmp_path / name for name in skipped]) == skipped


@pytest.mark.parametrize("held_out", ["eval.txt", "holdout.txt", "held_out.txt"])
def test_a_held_out_file_beside_the_training_file_is_left_out_and_named(decoded, tmp_path, held_out):
    for name in ("train.txt", held_out):
        (tmp_path / name).write_text(name)
    with pytest.warns(UserWarning, match=f"not read as training data.*{held_out}"):
        assert decoded(tmp_path) == ["train.txt"]


@pytest.mark.parametrize("texts", [["."], ["", "a"], ["/"], ["..", "?"], ["~"]])
def test_punctuation_is_text_and_never_the_working_folder(decoded, texts):
    assert decoded(texts) == [text for text in texts if text]


def test_an_empty_string_is_never_the_working_folder(decoded):
    for data in ("", [""]):
        with pytest.raises(ValueError, match="text is empty"):
            decoded(data)
        with pytest.raises(ValueError, match="path is empty"):
            FastFeed(data, 1)


def test_text_that_looks_like_paths_is_told_how_to_pass_it(decoded):
    texts = ["Please open notes.txt", "I saved data.json"]
    with pytest.raises(FileNotFoundError, match=r"pass it as a column: \{'text'"):
        decoded(texts)
    assert decoded({"text": texts}) == texts


COMPRESS = {
    "gz": gzip.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_text_is_read_and_a_cut_file_refused(decoded, tmp_path, suffix):
    compress = COMPRESS[suffix]
    lines = compress(b'{"text": "a"}\n') + compress('{"text": "é"}\n'.encode())  # as `cat` joins them
    assert decoded(lines, f"a.jsonl.{suffix}") == ["a", "é"]
    assert decoded(compress("one\r\ntwo".encode("utf-16")), f"a.txt.{suffix}") == ["one\ntwo"]
    assert decoded(compress(b'text\n"a, b"\n'), f"a.csv.{suffix}") == ["a, b"]
    (tmp_path / f"ids.jsonl.{suffix}").write_bytes(compress(b'{"input_ids": [1, 2]}'))
    assert served(tmp_path / f"ids.jsonl.{suffix}") == [[1, 2]]
    with pytest.raises(ValueError, match="truncated or damaged"):
        decoded(lines[:-5], f"a.jsonl.{suffix}")
    with pytest.raises(ValueError, match="decompress it first"):
        decoded(compress(bytes(range(200))), f"a.bin.{suffix}", token_dtype="uint16")


def test_deep_json_is_one_line(decoded):
    with pytest.raises(ValueError, match="line 2 is nested too deeply"):
        decoded('{"text": "a"}\n' + "[" * 200_000, "a.jsonl")


def test_many_files_hash_the_vocabulary_once_and_leave_no_named_temporary_file(tmp_path, monkeypatch):
    tokenizer, calls = byte_tokenizer(), []
    monkeypatch.setattr(type(tokenizer), "get_vocab", lambda self, real=tokenizer.get_vocab: calls.append(1) or real())
    for folder in ("data", "temporary"):
        (tmp_path / folder).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    for number in range(20):
        (tmp_path / f"data/{number}.txt").write_text(f"file {number}")
    feed = FastFeed(tmp_path / "data", 20, tokenizer=tokenizer, residency="host", shuffle=False)
    assert len(calls) == 1 and list((tmp_path / "temporary").iterdir()) == []
    texts = tokenizer.batch_decode(next(iter(feed))["input_ids"], skip_special_tokens=True)
    assert texts == [f"file {number}" for number in range(20)]


@pytest.mark.parametrize("terminal", [False, True])
def test_tokenizing_and_packing_show_progress_on_a_terminal_alone(tokenizer, monkeypatch, capsys, terminal):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    FastFeed(["one text", "another"], 1, tokenizer=tokenizer, pack=True)
    out, err = capsys.readouterr()
    assert out == "" and (("tokenizing" in err and "planning the packs" in err) if terminal else err == "")
