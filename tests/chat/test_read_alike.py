"""The same records teach the same, whatever holds them and whichever feed reads them."""

import csv
import json
import re
import warnings

import pyarrow
import pyarrow.parquet
import pytest

from fastfeed import FastFeed, chats
from tests.support.chat_samples import chat_tokenizer, documents, turns
from tests.support.oracles import IGNORE, no_warnings

pytestmark = pytest.mark.filterwarnings("ignore:.*(looks like|fields are left out)")

END, EOS = "<|end|>", "<|endoftext|>"
HOLDERS = ("list", "JSON Lines", "CSV", "Dataset", "Dataset's file", "saved Dataset", "Parquet")


def learnt(feed, tokenizer):
    return [tokenizer.decode(row[row != IGNORE]) for batch in feed for row in batch["labels"]]


@pytest.fixture(params=HOLDERS)
def holder(request):
    return request.param


@pytest.fixture
def teach(holder, tmp_path):
    """Returns what a feed learns of each record, once they are in the holder."""

    def held(records):
        if holder == "list":
            return records
        path = tmp_path / ("a.csv" if holder == "CSV" else "a.jsonl")
        with path.open("w", newline="", encoding="utf-8") as file:
            if holder == "CSV":
                writer = csv.DictWriter(file, dict.fromkeys(name for record in records for name in record))
                writer.writeheader()
                writer.writerows(records)
            else:
                file.writelines(json.dumps(record) + "\n" for record in records)
        if holder in ("CSV", "JSON Lines"):
            return path
        dataset = pytest.importorskip("datasets").Dataset.from_json(str(path), cache_dir=str(tmp_path / "cache"))
        if holder == "saved Dataset":
            dataset.save_to_disk(tmp_path / "saved", num_shards=2)
            return tmp_path / "saved"
        if holder == "Parquet":
            pyarrow.parquet.write_table(dataset.data.table, tmp_path / "a.parquet")
            return tmp_path / "a.parquet"
        return dataset if holder == "Dataset" else dataset.cache_files[0]["filename"]

    def run(records, template="tags", **arguments):
        tokenizer = chat_tokenizer(template)
        data = chats(held(records), tokenizer, **arguments) if arguments else held(records)
        return learnt(FastFeed(data, 2, seq_len=200, tokenizer=tokenizer, shuffle=False, device="cpu"), tokenizer)

    return run


def test_content_of_mixed_types_is_learnt_as_it_is_and_not_as_json(teach):
    questions = ["Hi", [{"type": "text", "text": "Hey"}]]
    assert teach([{"messages": turns(question, 'Sì,\n"x"')} for question in questions]) == [f'Sì,\n"x"{END}'] * 2


@pytest.mark.parametrize("first", [0, 1, 2])
@pytest.mark.parametrize("arguments", [{}, {"system": "S"}], ids=["recognized", "with chats()"])
def test_text_and_conversations_in_one_table_are_both_learnt(teach, first, arguments):
    records = [{"text": "~one", "score": 1}, {"messages": turns("Q", "A")}, {"content": "~two"}]
    expected = [f"~one{EOS}", f"A{END}", f"~two{EOS}"]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of the score
        assert teach(records[first:] + records[:first], **arguments) == expected[first:] + expected[:first]


def test_text_and_prompts_in_one_table_are_both_learnt(teach):
    assert teach([{"text": "one"}, {"prompt": "Q", "completion": "A"}]) == [f"one{EOS}", f"A{EOS}"]


@pytest.mark.parametrize("label", ["label", "kto_tag"])
def test_a_bad_example_is_left_out_of_plain_text_and_counted(teach, label):
    records = [{"prompt": "Q", "completion": text, label: text == "good"} for text in ("bad", "good", "worse")]
    with pytest.warns(UserWarning, match=r"2 record\(s\) are labelled false"):
        assert teach(records, template=None) == [f"good{EOS}"]


def test_the_label_of_a_text_is_its_class(teach):
    assert teach([{"text": "a", "label": False}, {"text": "b", "label": True}]) == [f"a{EOS}", f"b{EOS}"]


def test_only_bad_examples_are_refused():
    with pytest.raises(ValueError, match="every record is labelled false"):
        FastFeed([{"prompt": "Q", "completion": "A", "label": False}], 1, tokenizer=chat_tokenizer())


@pytest.mark.parametrize("mark", [EOS, f" {END}\n", "</s>", "<|eot_id|><|eot_id|>"])
def test_a_token_that_ends_every_answer_is_its_end(mark):
    tokenizer = chat_tokenizer()
    with no_warnings():
        found = documents(chats([turns("Q", f"A{n}{mark}") for n in range(2)], tokenizer), tokenizer)
    assert [answers for _, answers in found] == [[f"A0{END}"], [f"A1{END}"]]


def test_a_token_that_ends_one_answer_was_typed_and_a_strike_is_no_end():
    tokenizer = chat_tokenizer()
    answers = [f"It is {EOS}", *["<s>no</s>"] * 3]
    found = documents(chats([turns("Q", answer) for answer in answers], tokenizer), tokenizer)
    assert [each for _, each in found] == [[answer + END] for answer in answers]


def test_another_models_end_token_is_not_spelt_in_plain_text():
    tokenizer = chat_tokenizer()
    records = [{"text": "a</s>"}, {"prompt": "Q", "completion": "b<|im_end|>\n"}, {"text": f"c{EOS}"}]
    assert learnt(FastFeed(records, 3, tokenizer=tokenizer, shuffle=False), tokenizer) == [text + EOS for text in "abc"]


@pytest.mark.parametrize(
    ("line", "end"),
    [
        ('{"question": "Q", "answer": N}', END),
        ('{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": N}]}', END),
        ('{"messages": "[{\\"from\\": \\"human\\", \\"value\\": 1}, {\\"from\\": \\"gpt\\", \\"value\\": N}]"}', END),
        ('{"prompt": "Q", "completion": N}', EOS),
    ],
)
def test_a_number_in_json_is_learnt_as_it_is_written(tmp_path, line, end):
    written = ["1.10", "1e3", "0.00001", "12345678901234567890.5", "7"]
    first = '{"prompt": "Q", "completion": "A"}\n' * (end == EOS)
    (tmp_path / "a.jsonl").write_text(first + "".join(line.replace("N", number) + "\n" for number in written))
    tokenizer = chat_tokenizer()
    feed = FastFeed(tmp_path / "a.jsonl", 4, tokenizer=tokenizer, shuffle=False)
    assert learnt(feed, tokenizer)[-5:] == [number + end for number in written]


def test_every_noncharacter_is_learnt_beside_a_typed_token_too():
    tokenizer = chat_tokenizer()
    answer = f"{END} " + "".join(map(chr, range(0xFDD0, 0xFDF0)))
    assert documents(chats([turns("Q", answer)], tokenizer), tokenizer)[0][1] == [answer + END]


@pytest.mark.parametrize(
    ("record", "is_advised"),
    [
        ({"instruction": "Double it.", "instances": [{"input": "1", "output": "2"}]}, False),
        ({"problem": "Q", "choices": ["a", "b"]}, False),
        ({"problem": "Q", "dialog": [{"role": "narrator", "content": "a"}]}, False),
        ({"problem": "Q", "steps": [{"n": 1}], "solution": "A"}, True),
        ({"problem": "Q", "solution": 4}, True),
    ],
)
def test_an_error_advises_fields_only_if_they_read_the_record(record, is_advised):
    tokenizer = chat_tokenizer()
    with pytest.raises(ValueError, match="--field" if is_advised else "rewrite each record") as error:
        FastFeed(chats([record], tokenizer), 1)
    fields = dict(re.findall(r"--field (\w+)=(\w+)", str(error.value)))
    assert bool(fields) == is_advised
    if fields:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            assert documents(chats([record], tokenizer, fields=fields), tokenizer)[0][1] == [
                f"{record['solution']}{END}"
            ]


def test_a_tables_only_text_is_read_beside_its_class_whatever_its_name():
    tokenizer = chat_tokenizer()
    feed = FastFeed({"review": ["a", "b"], "label": [0, 1]}, 2, tokenizer=tokenizer, shuffle=False)
    assert learnt(feed, tokenizer) == [f"a{EOS}", f"b{EOS}"]
