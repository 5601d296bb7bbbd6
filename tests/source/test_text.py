import copy
import csv
import io
import json
import pydoc_data.topics
import tracemalloc

import pyarrow
import pytest
import safetensors
import transformers

from fastfeed import FastFeed
from fastfeed.source import ReadOptions, read
from fastfeed.source.text import passages
from tests.support.oracles import byte_tokenizer, column

pytestmark = pytest.mark.filterwarnings("ignore:.*(fields are left out. '[iI][dD]'|taken for a title)")

TEXTS = ["Café, naïve; “quoted”", 'two\nlines and "quotes"', "text", " 5 € "]


def table(rows, delimiter=","):
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(rows)
    return out.getvalue()


ROWS = [["id", "text"], *enumerate(TEXTS)]
JSONL = "".join(json.dumps({"id": 1, "text": each}, ensure_ascii=False) + "\n" for each in TEXTS)
CLEAN = {"a.csv": (table(ROWS), TEXTS), "a.jsonl": (JSONL, TEXTS), "a.txt": ("\n".join(TEXTS), ["\n".join(TEXTS)])}


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends_give_the_same_tokens(decoded, name, encoding):
    content, expected = CLEAN[name]
    for newline in ("\n", "\r\n", "\r"):
        assert decoded(content.replace("\n", newline).encode(encoding), name) == expected


@pytest.mark.filterwarnings("ignore:.*Windows-1252")
@pytest.mark.parametrize(
    "text",
    [
        "a",
        "café",
        "ÉTÉ À LA MAISON",
        "Hyvää päivää kaikille",
        "1;£5 ± 2° each",
        "“ and then plain text",
        "plain\n" * 4000 + "é",
    ],
    ids=len,
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_with_little_sign_of_its_encoding_gives_the_clean_files_tokens(decoded, text, encoding):
    assert decoded(text.encode(encoding), "a.txt", seq_len=30_000) == [text]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(ROWS, ";")),
        ("a.TSV", table(ROWS, "\t")),
        ("a.csv", "sep=;\n" + table(ROWS, ";")),
        ("a.csv", table([["Text"], ["Exported, today", ""], [], *ROWS])),
        ("a.csv", table([["ID", "TEXT "], [], *ROWS[1:], ["", ""]])),
        ("a.csv", table(ROWS[:3] + ROWS[:1] + ROWS[3:])),
        ("a.csv", table([["Message"], *([each] for each in TEXTS)])),
        ("a.csv", table([["My export"], ["text"], *([each] for each in TEXTS)], ";")),
        ("a.jsonl", "\n" + JSONL.replace("\n", "\n \n").replace('"text":', '"Text":')),
        ("a.jsonl", JSONL + '{"text": " "}'),
        ("a.dat", JSONL),
        ("a.json", json.dumps([{"text": each} for each in TEXTS], indent=1)),
    ],
)
def test_ordinary_variations_give_the_same_documents(decoded, name, content):
    assert decoded(content, name) == TEXTS


def test_strings_tables_and_emoji_are_tokenized(decoded, tiny_model):
    texts = ["👩‍👩‍👧 ok", "a\u2028b", "see notes.txt"]
    with pytest.warns(UserWarning, match="text alone"):
        assert decoded(texts) == decoded({"Text": texts, "label": [0, 1, 0]}) == texts
    assert decoded("\n".join(json.dumps({"text": t}, ensure_ascii=False) for t in texts), "a.jsonl") == texts
    assert decoded("one string") == ["one string"]
    assert len(FastFeed(texts, 1, tokenizer=tiny_model)) == 3
    for typo in ("my typo.txt", "./corpsu/", "corpus/*", "~/corpsu", [__file__ + "x", __file__]):
        with pytest.raises(FileNotFoundError):
            decoded(typo)


def test_rows_default_to_no_more_than_the_tokenizers_context(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "model_max_length", 8)
    assert (
        next(iter(FastFeed(["a long piece of text", "b"], 2, tokenizer=tokenizer, pack=True)))["labels"].shape[1] == 8
    )


def test_a_prompt_is_read_but_not_learnt(decoded, tokenizer, tmp_path):
    assert decoded('{"prompt": "Q: ", "completion": "A"}', "a.jsonl") == ["A"]
    assert tokenizer.decode(column(FastFeed(tmp_path / "a.jsonl", 1, tokenizer=tokenizer))[0][:-1]) == "Q: A"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "empty"),
        ("a.txt", "Привет, это обычный текст".encode("cp1251"), "line 1 is not UTF-8"),
        ("a.txt", "é and é\n".encode() + b"\xff", "line 2 is not UTF-8"),
        ("a.txt", "cut short".encode("utf-16")[:-1], "not valid utf-16"),
        ("a.txt", bytes(range(256)), "damaged"),
        ("a.csv", "id,words\n1,a\n", "no header names a column 'text'.*words"),
        ("a.csv", "My export\nid;words\n1;a\n", r"no header names a column 'text'.*\['id', 'words'\]"),
        ("a.csv", "id,text\n1,é and é\n".encode() + b"2,\xff", "line 3 is not UTF-8"),
        ("a.csv", "id,text\n1,a, b\n", "line 2 has 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "check its quotes"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", "id,text\n", "empty"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": null}', "line 3 holds None"),
        ("a.jsonl", '{"text": "a"}\n{"id": "7"}', "line 2 has no 'text'"),
        ("a.jsonl", '["Q1", "A1"]\n["Q2", "A2"]', "line 1 holds .* where text should be"),
        ("a.jsonl", '{"id": 1, "words": "a"}', "line 1 has no 'text'"),
        ("a.jsonl", r'{"text": "\ud83d"}', "surrogate"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_cause(decoded, name, content, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        decoded(content, name)


@pytest.mark.pretrained
def test_a_file_read_in_pieces_has_the_tokens_of_the_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(passages, "PIECE", 300)
    tokenizer, content = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2"), pydoc_data.topics.topics
    (tmp_path / "a.txt").write_text(content := content["specialnames"], encoding="utf-8")
    tokens = read(tmp_path / "a.txt", ReadOptions(tokenizer=tokenizer))
    assert tokens.ids[:].tolist() == [*tokenizer(content)["input_ids"], 50256] and tokens.row_length() == 1024


@pytest.fixture
def prepare(command, tiny_model, tmp_path):
    (tmp_path / "a.jsonl").write_text(JSONL + '{"prompt": "Q", "response": "A"}', encoding="utf-8")
    return lambda *options: command("prepare", tmp_path / "a.jsonl", "--model", tiny_model, *options)


def test_prepare_writes_one_file_that_records_its_tokenizer(prepare, decoded, tmp_path, tiny_model):
    assert prepare()[0] == 0 and sorted(path.name for path in tmp_path.iterdir()) == ["a.jsonl", "a.safetensors"]
    assert decoded(tmp_path / "a.safetensors") == [*TEXTS, "A"]
    with safetensors.safe_open(tmp_path / "a.safetensors", "np") as file:
        assert (file.metadata()["version"], file.metadata()["tokenizer"]) == ("1", str(tiny_model))
    with pytest.raises(ValueError, match="tokenized by"):
        FastFeed(tmp_path / "a.safetensors", 1, tokenizer=transformers.ByT5Tokenizer())


def test_prepare_never_harms_what_is_there(prepare, tmp_path):
    prepare()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "--overwrite" in prepare()[2]
    assert "one of the inputs" in prepare("--overwrite", "--out", tmp_path / "a.jsonl")[2]
    assert "has no 'words'" in prepare("--overwrite", "--column", "words")[2]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_tokenizing_takes_no_more_memory_for_more_text(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("fastfeed.source.text.tokenizing.BATCH_CHARACTERS", 1000)
    monkeypatch.setattr("fastfeed.source.text.decoding.BLOCK", 1000)
    monkeypatch.setattr(passages, "PIECE", 1000)
    peaks = []
    for words in (10_000, 60_000):
        (tmp_path / "a.txt").write_text("word " * words)
        tracemalloc.start()
        assert len(read(tmp_path / "a.txt", ReadOptions(tokenizer=tokenizer)).ids) == 5 * words + 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_an_arrow_table_of_text_is_tokenized(decoded):
    assert decoded(pyarrow.table({"id": range(4), "Text": TEXTS})) == TEXTS


def test_a_copy_of_a_feed_that_reads_tokenized_shards_from_disk_serves_the_same_rows(tokenizer, tmp_path):
    for name in ("first", "second"):
        (tmp_path / f"{name}.txt").write_text(name)
    feed = FastFeed(tmp_path, 1, tokenizer=tokenizer, shuffle=False, residency="host")
    rows = column(copy.deepcopy(feed))
    assert [tokenizer.decode(row, skip_special_tokens=True) for row in rows] == ["first", "second"]


@pytest.mark.parametrize("content", [b"", b" \r\n", b"\xef\xbb\xbf", b"\xff\xfe"])
def test_an_empty_file_among_others_is_skipped_and_named(tmp_path, content):
    tokenizer = byte_tokenizer()
    (tmp_path / "a.txt").write_text("abc")
    (tmp_path / "b.txt").write_bytes(content)
    for data in (tmp_path, [tmp_path / "a.txt", tmp_path / "b.txt"]):
        with pytest.warns(UserWarning, match=r"1 file\(s\) are empty, and are skipped.*b\.txt"):
            [batch] = FastFeed(data, 1, tokenizer=tokenizer, device="cpu")
        assert tokenizer.decode(batch["input_ids"][0]).startswith("abc")
    with pytest.raises(ValueError, match="empty"):
        FastFeed(tmp_path / "b.txt", 1, tokenizer=tokenizer)


def test_a_tokenizer_of_the_tokenizers_library_gives_the_batches_of_its_wrapper_and_is_left_alone():
    tokenizer = byte_tokenizer()
    bare = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
    bare.enable_truncation(2)
    texts = {"text": ["one two", "three"]}
    ours, theirs = (next(iter(FastFeed(texts, 2, tokenizer=each, device="cpu"))) for each in (bare, tokenizer))
    assert ours["labels"].tolist() == theirs["labels"].tolist() and tokenizer.eos_token_id in ours["shift_labels"]
    assert bare.truncation["max_length"] == 2
