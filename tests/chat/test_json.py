"""A file of JSON is what it parses as, whatever its first bytes."""

import csv
import io
import json

import pytest

from fastfeed.source.text import csv_records, json_records
from tests.support.chat_samples import documents, turns
from tests.support.record_samples import TOKENIZER, conversations, messages

SHAPES = {
    "a list": json.dumps,
    "lines": lambda records: "\n\n".join(map(json.dumps, records)),
    "indented objects": lambda records: "".join(json.dumps(record, indent=2) for record in records),
    "lines of lists": lambda records: "\n".join(json.dumps([record]) for record in records),
    "wrapped": lambda records: json.dumps({"data": records}),
    "wrapped and indented": lambda records: json.dumps({"Rows": records}, indent=1),
    "by id": lambda records: json.dumps({f"id{at}": record for at, record in enumerate(records)}),
    "columns": lambda records: json.dumps({name: [record[name] for record in records] for name in records[0]}),
    "pandas' split": lambda records: json.dumps(
        {"columns": list(records[0]), "index": [0, 1], "data": [list(record.values()) for record in records]}
    ),
    "pandas' columns": lambda records: json.dumps(
        {name: dict(enumerate(record[name] for record in records)) for name in records[0]}
    ),
}
CHATS = [turns("Q1", "A1"), turns("Q2", "A2")]


@pytest.fixture
def file(tmp_path):
    def write(content, name="a.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_records(file, decoded, shape):
    write = SHAPES[shape]
    asked = [{"answer": "A1", "question": "Q1"}, {"answer": "A2", "question": "Q2"}]
    for records in (asked, [{"messages": each} for each in CHATS]):
        path = file(write(records))
        assert messages(path) == messages(file(write(records), "a.txt")) == CHATS
        assert [said for _, said in documents(path, TOKENIZER, tokenizer=TOKENIZER)] == [["A1<|end|>"], ["A2<|end|>"]]
    renamed = file(write([{"p": each["question"], "s": each["answer"]} for each in asked]))
    assert messages(renamed, fields={"question": "p", "answer": "s"}) == CHATS
    assert decoded(write([{"text": "a"}, {"text": "b"}]), "b.json") == ["a", "b"]


@pytest.mark.parametrize("style", [{}, {"indent": 2}, {"sort_keys": True}, {"separators": (" , ", " : ")}])
def test_one_record_or_one_list_of_turns_is_one_conversation(file, style):
    for whole in (CHATS[0], {"conversations": CHATS[0]}, {"prompt": CHATS[0][:1], "completion": CHATS[0][1:]}):
        assert messages(file(json.dumps(whole, **style))) == CHATS[:1]
    assert messages(file("\n".join(json.dumps(each, **style) for each in CHATS))) == CHATS


def test_a_feed_prefers_plain_text_for_json_that_can_be_that_and_points_to_chats(file):
    for path, first in ((file(json.dumps(CHATS[0], indent=1)), "Q1"), (file([{"messages": CHATS[0]}], "a.txt"), "[{")):
        with pytest.warns(UserWarning) as said:
            assert documents(path, TOKENIZER, tokenizer=TOKENIZER, seq_len=200)[0][0].startswith(first)
        assert any("pass chats(data, tokenizer)" in str(each.message) for each in said)


def test_a_key_that_an_object_has_twice_is_named(file, decoded):
    with pytest.warns(UserWarning, match="line 2 has the key 'answer' twice"):
        assert messages(file('\n{"question": "Q1", "answer": "lost",\n"answer": "A1"}')) == CHATS[:1]
    with pytest.warns(UserWarning, match="line 2 has the key 'text' twice"):
        assert decoded('{"text": "a"}\n{"text": "lost", "text": "b"}', "b.jsonl") == ["a", "b"]


def test_what_stands_beside_the_records_is_named(file, decoded):
    with pytest.warns(UserWarning, match=r"\['version'\] beside its records"):
        assert messages(file({"version": "1", "conversations": [{"messages": each} for each in CHATS]})) == CHATS
    with pytest.warns(UserWarning, match=r"\['version'\] beside its records"):
        assert decoded(json.dumps({"version": "1", "data": [{"text": "a"}]}), "b.json") == ["a"]


@pytest.mark.parametrize(
    "content",
    [SHAPES["lines"](CHATS), SHAPES["lines"]([{"messages": json.dumps(each)} for each in CHATS])],
    ids=["a list of turns on each line", "turns as a string in the only field"],
)
def test_a_feed_recognizes_lines_of_turns(file, content):
    found = documents(file(content, "a.jsonl"), TOKENIZER, tokenizer=TOKENIZER)
    assert [said for _, said in found] == [["A1<|end|>"], ["A2<|end|>"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train": [{"messages": CHATS[0]}], "test": [{"messages": CHATS[1]}]}, r"several lists.*'train', 'test'"),
        (json.dumps({"messages": [{"author": "a", "content": "b"}]}, indent=1), r"no `role` \(only \['author'"),
        ('{"question": ["a"], "answer": ["b", "c"]}\n' * 2, "line 1 of .* where text should be"),
        ('{"messages": []}\n\n{"messages": []\n{"messages": []}', "line 3 is not valid JSON"),
        ('[\n{"a": 1},\n{"a": tru}\n]', "line 3 is not valid JSON"),
        ('{"a": 1}\n{\n"a": 1,\n', "line 3 is not valid JSON"),
    ],
)
def test_a_refusal_names_the_true_cause(file, content, message):
    with pytest.raises(ValueError, match=message):
        conversations(file(content))


def test_an_empty_list_holds_no_conversation(file):
    assert messages([file([]), file(CHATS, "b.json")]) == CHATS


def test_turns_under_an_unknown_name_are_refused_and_not_read_as_texts(file):
    with pytest.raises(ValueError, match="--field messages=dialog"):
        documents(file({"dialog": CHATS[0]}), TOKENIZER, tokenizer=TOKENIZER)


def test_a_cell_past_the_limit_is_refused_with_it(file, monkeypatch):
    monkeypatch.setattr(csv_records, "LONGEST_CELL", 120)
    limit = csv.field_size_limit(120)
    try:
        with pytest.raises(ValueError, match=r"line 2 .*limit \(120\)"):
            conversations(file("question,answer\nQ," + "A" * 121, "a.csv"))
    finally:
        csv.field_size_limit(limit)


@pytest.mark.parametrize("shape", ["lines", "indented objects", "wrapped and indented"])
def test_the_text_that_is_parsed_grows_as_the_file_does(shape, monkeypatch):
    monkeypatch.setattr(json_records, "AT_ONCE", 64)
    content, parsed, decode = SHAPES[shape]([{"messages": CHATS[0]}] * 500), [], json.JSONDecoder.raw_decode

    def counting(self, text, start):
        parsed.append(len(text) - start)
        return decode(self, text, start)

    monkeypatch.setattr(json.JSONDecoder, "raw_decode", counting)
    assert list(json_records.values(io.StringIO(content))) and sum(parsed) < 8 * len(content)


def test_lines_are_read_one_at_a_time():
    file = io.StringIO('{"a": 1}\n' * 100_000)
    assert next(json_records.values(file)) == (1, {"a": 1}) and file.tell() == 9
