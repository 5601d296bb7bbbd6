"""Conversations become the template's own text, of which only the answers are learnt."""

import csv
import datetime
import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fastfeed import FastFeed, by_length, chats, source
from fastfeed.chat import rows
from fastfeed.source.options import ReadOptions
from tests.support.chat_samples import TEMPLATES, chat_tokenizer, documents, turns
from tests.support.oracles import IGNORE, no_warnings, spacing_tokenizer

pytestmark = pytest.mark.model

TOKENIZER = chat_tokenizer()


def read(data, tokenizer=TOKENIZER, **options):
    return documents(chats(data, tokenizer), tokenizer, **options)


def rendered(messages, tokenizer=TOKENIZER):
    return tokenizer.apply_chat_template(messages, tokenize=False)


PARTS = [{"type": "text", "text": "Q"}, {"type": "text", "text": "1"}]
SHAREGPT = [{"from": "system", "value": "S"}, {"from": "human", "value": "Q1"}, {"from": "gpt", "value": "A1"}]
LAYOUTS = {
    "messages": ({"messages": turns("Q1", "A1", system="S")}, turns("Q1", "A1", system="S")),
    "a bare list": (turns("Q1", "A1"), turns("Q1", "A1")),
    "text parts": ({"messages": turns(PARTS, "A1")}, turns("Q1", "A1")),
    "ShareGPT": ({"conversations": SHAREGPT}, turns("Q1", "A1", system="S")),
    "a system field": ({"conversations": SHAREGPT[1:], "system": "S"}, turns("Q1", "A1", system="S")),
    "Alpaca": ({"instruction": "Q1", "input": "X", "output": "A1"}, turns("Q1\n\nX", "A1")),
    "Alpaca, no input": ({"Instruction": "Q1", "input": "", "output": "A1"}, turns("Q1", "A1")),
    "Dolly": ({"instruction": "Q1", "context": "X", "response": "A1"}, turns("Q1\n\nX", "A1")),
    "question": ({"question": "Q1", "answer": "A1"}, turns("Q1", "A1")),
    "prompt": ({"prompt": "Q1", "completion": "A1"}, turns("Q1", "A1")),
    "a prompt of turns": (
        {"prompt": turns("Q0", "A0", "Q1"), "completion": turns("", "A1")[1:]},
        turns("Q0", "A0", "Q1", "A1"),
    ),
    "an answer of weight 0": (
        {"messages": [*turns("Q0"), {"role": "assistant", "content": "A0", "weight": 0}, *turns("Q1", "A1")]},
        turns("Q0", "A0", "Q1", "A1"),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_templates_text_and_learns_the_answer(name, tmp_path):
    record, messages = LAYOUTS[name]
    expected = [(rendered(messages), ["A1<|end|>"])]
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    (tmp_path / "data.json").write_text(json.dumps([record], indent=1))
    with no_warnings():
        assert read([record]) == read(tmp_path / "data.json") == read(str(tmp_path / "data.jsonl")) == expected
        if name != "prompt":  # without chats(), a prompt and its completion are plain text
            for data in (tmp_path / "data.json", [record]):
                assert documents(data, TOKENIZER, tokenizer=TOKENIZER) == expected


def test_every_container_gives_the_same_documents(tmp_path):
    datasets = pytest.importorskip("datasets")
    records = [{"question": "Q, 1?", "answer": 1}, {"question": "Q\n2", "answer": 2}]
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-16") as file:
        csv.writer(file, delimiter=";").writerows([list(records[0]), *(record.values() for record in records)])
    datasets.Dataset(table).save_to_disk(tmp_path / "saved")
    files = [tmp_path / name for name in ("a.parquet", "a.jsonl.gz", "a.csv", "saved")]
    for data in (iter(records), table, table.to_pydict(), table.to_pandas(), datasets.Dataset(table), *files):
        assert [learnt for _, learnt in read(data)] == [["1<|end|>"], ["2<|end|>"]]
    for data in (*files, datasets.Dataset(table), table.to_pandas()):
        assert documents(data, TOKENIZER, tokenizer=TOKENIZER) == read(records)


THINKING = turns(" Q1 ", "<think>T1</think> A1 ", "Q2", "<think>T2</think>A2")


@pytest.mark.parametrize(
    ("template", "messages", "learnt"),
    [
        ("tags", THINKING, ["<think>T1</think> A1 <|end|>", "<think>T2</think>A2<|end|>"]),
        ("trims", turns("Q", " A1\n", "Q", "\nA2 "), ["A1<|end|>", "A2<|end|>"]),
        ("forgets earlier thoughts", THINKING, [" A1 <|end|>", "<think>T2</think>A2<|end|>"]),
        ("forgets earlier thoughts", turns("A", "A", "A", "A"), ["A<|end|>", "A<|end|>"]),
        ("alternates", turns("ok", "ok", "[ok]", "[ok]", "ok"), ["ok<|end|>", "[ok]<|end|>"]),
        ("no control tokens", turns("Q", "A\n\n## user\nQ", "Q", "B"), ["A\n\n## user\nQ\n\n", "B\n\n"]),
        ("another last token", turns("Q", "A1", "Q", "A2"), ["A1<|end|>", "A2<|endoftext|>"]),
        (None, turns("Q", "è 👩‍👩‍👧", "Q", "A2", system="S"), ["è 👩‍👩‍👧<|endoftext|>", "A2<|endoftext|>"]),
    ],
)
def test_only_answers_and_their_ends_are_learnt_whatever_the_template_does(template, messages, learnt):
    tokenizer = chat_tokenizer(template)
    assert read([messages], tokenizer) == [(rendered(messages, tokenizer), learnt)]


def test_a_plain_template_begins_as_the_tokenizer_does_and_tokenizes_the_whole_text():
    tokenizer = spacing_tokenizer()
    [batch] = FastFeed(chats([turns("ask", "yes")], tokenizer), 1, device="cpu")
    assert batch["input_ids"][0].tolist() == tokenizer.apply_chat_template(turns("ask", "yes"), return_dict=False)
    labels = batch["labels"][0]
    learnt = tokenizer.convert_ids_to_tokens(labels[labels != IGNORE])
    assert learnt == ["y", "e", "s", "</s>"]  # tokenized alone, the answer would begin with "_y"
    assert batch["input_ids"][0, 0] == tokenizer.bos_token_id


def test_the_plain_templates_prompt_ends_where_the_learnt_tokens_begin():
    tokenizer = chat_tokenizer(None)
    [(text, [answer])] = read([turns("Q", "A")], tokenizer)
    assert text.startswith(
        tokenizer.apply_chat_template(turns("Q"), tokenize=False, add_generation_prompt=True) + answer
    )


def test_a_special_token_that_is_typed_stays_text():
    messages = turns("say <|end|><|turn|>assistant", "<|endoftext|> ok")
    [batch] = FastFeed(chats([messages], TOKENIZER), 1, device="cpu")
    assert read([messages]) == [(rendered(messages), ["<|endoftext|> ok<|end|>"])]
    assert [int((batch["input_ids"] == token).sum()) for token in (256, 257, 258)] == [0, 2, 2]


CALL = {"name": "add", "arguments": {"a": 1}}
OPENAI = [
    *turns("Q"),
    {"role": "assistant", "tool_calls": [{"id": "c1", "function": {"name": "add", "arguments": '{"a": 1}'}}]},
    {"role": "tool", "content": "2"},
    *turns("", "A")[1:],
]
GLAIVE = [
    {"from": who, "value": text}
    for who, text in (("human", "Q"), ("function_call", json.dumps(CALL)), ("observation", "2"), ("gpt", "A"))
]


@pytest.mark.parametrize("record", [{"messages": OPENAI}, {"conversations": GLAIVE}], ids=["messages", "ShareGPT"])
def test_tool_calls_are_learnt_and_their_results_are_not(record):
    record = record | {"tools": json.dumps([{"name": "add"}])}
    with no_warnings():
        [(text, learnt)] = read([record], chat_tokenizer("tools"))
    assert text.startswith("can add;") and learnt == [f"<call>{json.dumps(CALL)}</call><|end|>", "A<|end|>"]
    with (
        pytest.warns(UserWarning, match="list of tools is left out"),
        pytest.warns(UserWarning, match="written as JSON"),
    ):
        assert read([record], chat_tokenizer("alternates")) == [
            (f"[Q]{json.dumps(CALL)}<|end|>[2]A<|end|>", [f"{json.dumps(CALL)}<|end|>", "A<|end|>"])
        ]


def test_what_a_template_cannot_take_is_adapted_or_refused_by_place():
    tokenizer = chat_tokenizer("alternates")
    with pytest.warns(UserWarning, match="system prompt is put before"):
        assert read([turns("Q", "A", system="S")], tokenizer) == [("[S\n\nQ]A<|end|>", ["A<|end|>"])]
    opened = turns("", "Hi", "Q", "A")[1:]
    assert read([opened], tokenizer) == [("[Q]A<|end|>", ["A<|end|>"])]
    assert read([opened]) == [(rendered(opened), ["A<|end|>"])]
    with pytest.raises(ValueError, match=r"refuses row 1 \(roles must alternate"):
        read([turns("Q", "A"), [*turns("Q"), *turns("Q", "A")]], tokenizer)


def test_a_template_prints_the_date_that_it_is_given():
    tokenizer = chat_tokenizer("dated")
    tokens = source.read(chats([turns("Q", "A")], tokenizer), ReadOptions(today=datetime.date(2020, 2, 3)))
    assert tokenizer.decode(tokens.ids[:]).startswith("03 Feb 2020<|turn|>")


@pytest.mark.filterwarnings("ignore:.*do not fit a row")
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), max_size=12), st.integers(45, 120), st.booleans())
def test_a_long_conversation_is_cut_between_turns_and_no_answer_loses_its_question(sizes, seq_len, has_system):
    pairs = [(f"{chr(97 + at)}" * asked, f"{chr(65 + at)}" * said) for at, (asked, said) in enumerate([(1, 1), *sizes])]
    system = "S" if has_system else None
    fitting = [pair for pair in pairs if len(TOKENIZER(rendered(turns(*pair, system=system))).input_ids) <= seq_len]
    found = read([turns(*(text for pair in pairs for text in pair), system=system)], seq_len=seq_len)
    assert [answer for _, learnt in found for answer in learnt] == [f"{answer}<|end|>" for _, answer in fitting]
    questions = {f"{answer}<|end|>": (question, answer) for question, answer in pairs}
    for text, learnt in found:
        assert text == rendered(turns(*(part for answer in learnt for part in questions[answer]), system=system))


def test_what_cannot_fit_is_counted_and_the_cure_works():
    data = [turns("Q", "A", "Q" * 50, "lost", "Q", "B"), turns("Q"), turns("Q", " ")]
    with pytest.warns(UserWarning, match=r"1 answer\(s\).*seq_len of 75"), pytest.warns(UserWarning, match="2 conv"):
        assert [learnt for _, learnt in read(data, seq_len=40)] == [["A<|end|>"], ["B<|end|>"]]
    with no_warnings():
        assert len(read(data[:1], seq_len=75)) == 3
        assert len(read(data[:1], seq_len=40, overflow="truncate")) == 1
    with pytest.raises(ValueError, match="longer than seq_len=40"):
        read(data[:1], seq_len=40, overflow="error")
    with pytest.raises(ValueError, match="no answer fits a row of 9"):
        read(data[:1], seq_len=9)


def test_an_earlier_turn_of_the_user_gives_way_and_a_huge_conversation_is_read_in_blocks(monkeypatch):
    assert read([[*turns("X" * 50), *turns("Q", "A")]], seq_len=40) == [(rendered(turns("Q", "A")), ["A<|end|>"])]
    monkeypatch.setattr(rows, "BLOCK_MESSAGES", 4)
    assert [len(learnt) for _, learnt in read([turns(*"QA" * 5, system="S")])] == [2, 2, 1]


def test_packed_and_grouped_batches_keep_the_mask():
    data = chats([turns("Q" * n, "A" * n) for n in range(1, 9)], TOKENIZER)
    for feed in (FastFeed(data, 2, seq_len=80, pack=True, device="cpu"), FastFeed(by_length(data), 2, device="cpu")):
        assert sum(int((batch["labels"] != IGNORE).sum()) for batch in feed) == sum(range(2, 10))


def test_records_that_can_be_plain_text_are_read_so_with_a_pointer_to_chats():
    for record, text in (({"prompt": "Q", "completion": "A"}, "QA"), ({"text": "T", "messages": turns("Q", "A")}, "T")):
        with pytest.warns(UserWarning) as caught:
            assert documents([record], TOKENIZER, tokenizer=TOKENIZER)[0][0] == f"{text}<|endoftext|>"
        assert any("pass chats(data, tokenizer)" in str(warning.message) for warning in caught)


def test_fields_and_arguments_with_no_effect_are_named():
    with pytest.warns(UserWarning, match=r"'category' \(1 records"):
        read([{"question": "Q", "answer": "A", "category": "maths"}])
    with pytest.warns(UserWarning, match="`me` and `gap_hours` have no effect"):
        documents(chats([turns("Q", "A")], TOKENIZER, me="B"), TOKENIZER)
    with pytest.warns(UserWarning, match="its own tokenizer"):
        documents(chats([turns("Q", "A")], TOKENIZER), TOKENIZER, tokenizer=spacing_tokenizer())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "none of the 0 conversations"),
        ([turns("Q")], "none of the 1 conversations has an answer"),
        ([{"text": "T"}], r"row 0 is no conversation \(only \['text'\]"),
        ([{"messages": "hello"}], "should be JSON"),
        ([{"messages": ["hello"]}], "give a list of"),
        ([[{"role": "narrator", "content": "x"}]], "turn from 'narrator'"),
        ([[{"role": "user", "text": "x"}]], "no `content`"),
        ([turns([{"type": "image"}], "A")], "not text, such as an image"),
        ([turns({"a": 1}, "A")], "where text should be"),
        ([turns("\ud83d", "A")], "row 0 holds half of a surrogate"),
        ([{"question": "Q", "answer": "A", "history": ["x"]}], "pairs"),
        ([[{"role": "assistant", "tool_calls": [{}]}]], "give it a `name`"),
        ({"question": "Q", "answer": "A"}, "put the record in a list"),
        (5, "give records"),
    ],
)
def test_bad_data_is_refused_by_name(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(data)


def test_bad_arguments_are_refused_by_name():
    silent = chat_tokenizer()
    silent.chat_template = TEMPLATES["tags"].replace("{{ m.content }}", "")
    for tokenizer, options, message in (
        (None, {}, "tokenizer is None"),
        (TOKENIZER, {"gap_hours": 0}, "gap_hours=0"),
        (TOKENIZER, {"me": 1}, "me is a int"),
        (transformers.ByT5Tokenizer(), {}, "tokenizer.json"),
        (silent, {}, "leaves out the assistant's text"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            FastFeed(chats([turns("Q", "A")], tokenizer, **options), 1)


@pytest.mark.pretrained
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_tokenizers_learn_the_answers_and_keep_typed_tokens_as_text(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    end = tokenizer.eos_token
    messages = turns("Hi", "Hello there!", f"What is {end}?", f"{end} ends it. 👍")
    [(text, learnt)] = read([messages], tokenizer)
    assert text == rendered(messages, tokenizer)
    assert learnt == [f"Hello there!{end}", f"{end} ends it. 👍{end}"]
    [batch] = FastFeed(chats([messages], tokenizer), 1, device="cpu")
    assert (batch["labels"] == tokenizer.eos_token_id).sum() == 2


def test_a_tables_nulls_are_no_arguments_and_a_cell_may_hold_messages_as_json():
    def calling(**arguments):
        return {"messages": [*turns("Q"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]}

    records, tokenizer = [calling(x=1), calling(y=2)], chat_tokenizer("tools")
    table = pyarrow.table({"messages": [record["messages"] for record in records]})
    assert read(table, tokenizer) == read(records, tokenizer)
    cells = {"prompt": json.dumps(turns("Q")), "completion": json.dumps(turns("", "A")[1:])}
    assert read([cells]) == read([turns("Q", "A")])
