"""Every field of a record is used, or counted under a reason."""

import ast
import csv
import json
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from fastfeed import FastFeed, chats, mix, split
from tests.support.chat_samples import documents, made_up_export, turns
from tests.support.oracles import no_warnings
from tests.support.record_samples import TOKENIZER, conversations, learnt, messages

QA = turns("Q", "A")
ASKED, ANSWERED = QA


def text(value, **others):
    return {"type": "text", "text": value, **others}


def as_csv(path, records, spell=json.dumps):
    with path.open("w", newline="") as file:
        cells = [[cell if isinstance(cell, str) else spell(cell) for cell in each.values()] for each in records]
        csv.writer(file).writerows([list(records[0]), *cells])
    return path


def cure_in(refusal):
    return ast.literal_eval(re.search(r"fields=(\{.*?\})", str(refusal.value))[1])


@pytest.mark.parametrize(
    "record",
    [
        {"input": "Q", "output": "A"},
        {"Messages": [{"Role": "User", "Content": "Q"}, {"CONTENT": "A", "role": "ASSISTANT"}]},
        {"messages": [json.dumps(turn) for turn in QA]},
        {"messages": repr(QA)},
        {"messages": json.dumps(json.dumps(QA))},
        {"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}},
        {"messages": [{"type": "human", "content": "Q"}, {"type": "ai", "content": "A"}]},
        {"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        {"messages": [], "question": "Q", "answer": "A"},
        {"question": [text("Q")], "answer": ["A"]},
        {"prompt": [ASKED], "completion": ANSWERED},
        {"prompt": repr([ASKED]), "completion": "A"},
        {"prompt": "Q", "completion": QA},
    ],
)
def test_each_spelling_gives_the_same_conversation(record):
    [conversation], _ = conversations([record])
    assert (conversation.messages, learnt(conversation)) == (QA, ["A"])


@pytest.mark.parametrize(
    ("record", "line"),
    [
        ({"question": "Q", "prompt": "other", "answer": "A"}, "'prompt' beside 'question'"),
        ({"question": "Q", "output": "A", "answer": "other"}, "'answer' beside 'output'"),
        ({"Answer": "other", "question": "Q", "answer": "A"}, "'Answer' beside 'answer'"),
        ({"messages": QA, "conversations": turns("x", "y")}, "'conversations' beside 'messages'"),
        ({"messages": QA, "answer": "other", "score": 0}, r"'answer' \(1 records\), 'score' \(1 records\)"),
        ([ASKED, ANSWERED | {"value": "other"}], "'value' beside 'content'"),
        ([ASKED, ANSWERED | {"from": "human"}], "'from' beside 'role'"),
        (turns([text("Q", cache_control={"type": "ephemeral"})], "A"), r"part\(s\).*'cache_control'"),
        (turns([text("Q"), {"type": "thinking", "thinking": "T"}], "A"), "reasoning outside an answer"),
        (turns("Q", [{"type": "redacted_thinking", "data": "x"}, text("A")]), "'data'"),
        ({"messages": QA, "tools": [{"type": "web_search"}]}, "tool.*no name"),
    ],
)
def test_what_is_not_read_is_counted_and_warned_of(record, line):
    [conversation], [said] = conversations([record])
    assert conversation.messages == QA and re.match(rf"1 .*{line}.*\(row 0\)", said)
    with pytest.warns(UserWarning, match=line):
        FastFeed(chats([record], TOKENIZER), 1, device="cpu")


def test_a_system_field_beside_a_system_turn_is_counted():
    [conversation], [said] = conversations([{"system": "other", "messages": turns("Q", "A", system="S")}])
    assert conversation.messages == turns("Q", "A", system="S") and "`system` field beside a system turn" in said


def test_very_many_unread_fields_make_one_warning_and_are_all_in_the_account():
    record = {"messages": QA} | {f"field{number}": 1 for number in range(30)}
    assert all(f"'field{number}'" in "".join(conversations([record])[1]) for number in range(30))
    with pytest.warns(UserWarning, match="and 10 more") as said:
        FastFeed(chats([record], TOKENIZER), 1, device="cpu")
    assert len(said) == 1


def test_other_fields_of_a_turn_stay_for_the_template():
    given = [ASKED | {"name": "Ann", "unset": None}, ANSWERED | {"Channel": {"a": None}}]
    assert messages([given]) == [[ASKED | {"name": "Ann"}, given[1]]]


NOT_TO_LEARN = [{"loss": False}, {"loss": "False"}, {"loss_mask": 0}, {"Train": "no"}, {"weight": "0"}]
NOT_TO_LEARN += [{"weight": 0.0}, {"masked": True}, {"masked": "1"}, {"loss": np.False_}, {"weight": 1, "loss": 0}]


@pytest.mark.parametrize("mark", NOT_TO_LEARN)
def test_an_answer_that_is_marked_so_is_not_learnt(mark):
    record = [ASKED | mark, ANSWERED | mark, *turns("Wrong.", "B")]
    [conversation], [said] = conversations([record])
    assert conversation.messages == [ASKED, ANSWERED | {"weight": 0}, *turns("Wrong.", "B")]
    assert said.startswith("1 answer(s) are marked not to be learnt")
    with no_warnings():
        assert documents(chats([record], TOKENIZER), TOKENIZER)[0][1] == ["B<|end|>"]


@pytest.mark.parametrize("mark", [{"loss": True}, {"masked": "false"}, {"weight": 1.0}, {"weight": float("nan")}])
def test_a_mark_that_asks_for_the_usual_is_only_removed(mark):
    assert messages([[ASKED, ANSWERED | mark]]) == [QA]


@pytest.mark.parametrize(
    ("record", "line"),
    [
        ([ASKED, ANSWERED | {"weight": 0.5}], "'weight' that is neither 0 nor 1.*learnt in full"),
        ([ASKED, ANSWERED | {"loss_mask": [0, 1]}], "'loss_mask' that is neither"),
        ([ASKED | {"train": True}, ANSWERED], "user turn.*'train'.*only answers"),
    ],
)
def test_a_mark_that_cannot_be_honoured_is_named(record, line):
    [conversation], [said] = conversations([record])
    assert conversation.messages == QA and re.search(line, said)


@pytest.mark.parametrize("labels", [(True, False), ("True", "False")])
def test_answers_that_kto_data_labels_false_are_not_learnt(labels):
    records = [{"messages": turns("Q", said), "label": label} for said, label in zip("AB", labels, strict=True)]
    found, [said] = conversations(records, system="S")
    assert list(map(learnt, found)) == [["A"], []] and re.match("1 .*'label' false.*not learnt.*row 1", said)


def test_a_label_that_is_a_number_is_no_verdict():
    [conversation], [said] = conversations([{"question": "Q", "answer": "A", "label": 0}])
    assert learnt(conversation) == ["A"] and "every answer is learnt" in said


@pytest.mark.parametrize(
    "thought",
    [
        {"type": "thinking", "thinking": "T"},
        {"type": "thinking", "thinking": [text("T")]},
        {"type": "reasoning", "text": "T"},
        {"text": "T", "thought": True},
    ],
)
def test_a_thinking_part_becomes_reasoning(thought):
    assert messages([turns("Q", [thought, text("A")])]) == [[ASKED, ANSWERED | {"reasoning_content": "T"}]]


@pytest.mark.parametrize(
    "source", ['[{"role": "CEO", "name": "Ann"}]', '[{"content": "milk"}]', json.dumps(QA), json.dumps([ASKED])]
)
def test_text_that_looks_like_turns_stays_text(source):
    records = [{"instruction": "Write JSON", "output": source}, {"input": source, "output": "A"}, turns(source, source)]
    found, _ = conversations(records)
    assert [each.messages for each in found] == [turns("Write JSON", source), turns(source, "A"), turns(source, source)]


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_turns_in_the_cells_of_a_csv_are_read_as_turns(tmp_path, spell):
    record = {"prompt": turns("Q0", "A0", "Q"), "completion": [ANSWERED]}
    [conversation], _ = conversations(as_csv(tmp_path / "a.csv", [record], spell))
    assert (conversation.messages, learnt(conversation)) == (turns("Q0", "A0", "Q", "A"), ["A"])
    assert documents(tmp_path / "a.csv", TOKENIZER, tokenizer=TOKENIZER)[0][1] == ["A<|end|>"]


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Q", "answer": ["Paris", "paris"]},
        {"question": "Q", "context": ["one", "two"], "answer": "A"},
        {"question": "Q", "answer": {"text": ["A"], "answer_start": [0]}},
        {"question": "Q", "answer": "A", "system": [{"role": "system", "content": "S"}]},
        turns(["one", "two"], "A"),
        turns(QA, "A"),
    ],
)
def test_a_list_where_text_should_be_is_refused_and_never_glued(record):
    with pytest.raises(ValueError, match=r"row 0 holds .* where text should be"):
        conversations([record])


@pytest.mark.parametrize("depth", [600, 5000])
def test_deep_nesting_is_refused_with_the_limit(depth, tmp_path):
    deep = "[" * depth + "]" * depth
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": f'{{"a": {deep}}}'}]}
    (tmp_path / "a.jsonl").write_text(json.dumps([ASKED | {"x": "?"}, ANSWERED]).replace('"?"', deep))
    for data in (tmp_path / "a.jsonl", [[ASKED, call]]):
        with pytest.raises(ValueError, match="nested too deeply, past the limit of 100 levels"):
            conversations(data)


MATHS = [{"id": "7", "Task": "Q", "worked out": "A"}]


def test_the_error_for_unknown_columns_has_a_cure_that_works(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(MATHS[0]))
    for data in (MATHS, tmp_path / "a.jsonl", as_csv(tmp_path / "a.csv", MATHS)):
        for attempt in (chats(data, TOKENIZER), data):
            with pytest.raises(ValueError, match="--field question=Task --field 'answer=worked out'") as refusal:
                FastFeed(attempt, 1, tokenizer=TOKENIZER)
            assert conversations(data, fields=cure_in(refusal))[0][0].messages == QA
    with pytest.raises(ValueError, match="--field messages=dialog"):
        conversations([{"dialog": QA}])


def test_fields_give_each_column_its_role_and_win_over_the_usual_names():
    record = {"answer": "Q", "question": "A", "Doc": "C", "why": "T", "persona": "S"}
    fields = {"question": "answer", "answer": "question", "context": "doc", "reasoning": "why", "system": "persona"}
    expected = [*turns("Q\n\nC", system="S"), ANSWERED | {"reasoning_content": "T"}]
    assert messages([record, {"answer": "Q", "question": "A"}], fields=fields) == [expected, QA]
    assert messages([{"prompt": "Q", "gold": "A"}], fields={"answer": "gold"}) == [QA]
    assert messages([{"gold": QA}], fields={"answer": "gold"}) == [QA]


def test_a_field_whose_role_the_layout_has_no_place_for_is_counted():
    [said] = conversations([{"messages": QA, "doc": "C"}], fields={"context": "doc"})[1]
    assert "not read: 'doc'" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fields": {"questoin": "Task"}}, "'questoin' is no role.*question, answer"),
        ({"fields": {"Task": "question"}}, "role comes first.*--field question=Task"),
        ({"fields": {"question": "Tsak", "answer": "id"}}, "no field 'Tsak' for the question.*'Task'"),
        ({"fields": {"question": "Task", "answer": "id", "system": "s"}}, "no field 's' for the system"),
        ({"fields": {"question": "Task", "answer": "Task"}}, "two roles"),
        ({"fields": {"answer": "id"}}, "no conversation.*question=Task"),
        ({"fields": ["Task"]}, "fields is a list"),
        ({"system": 1}, "system is a int"),
    ],
)
def test_bad_fields_are_refused_by_name(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        conversations(MATHS, **arguments)


def test_input_with_output_is_a_conversation_unless_the_table_has_a_text(tmp_path):
    records = [{"input": "Q", "output": "A"}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    for data in (records, tmp_path / "a.json", as_csv(tmp_path / "a.csv", records), pyarrow.Table.from_pylist(records)):
        with no_warnings():
            assert documents(data, TOKENIZER, tokenizer=TOKENIZER)[0][1] == ["A<|end|>"]
    for table in ({"input": ["T"], "output": [1]}, {"input": ["Q"], "output": ["A"], "text": ["T"]}):
        with pytest.warns(UserWarning):
            assert documents(table, TOKENIZER, tokenizer=TOKENIZER)[0][0] == "T<|endoftext|>"


def test_a_question_whose_answer_is_a_number_is_a_conversation_in_a_table_too():
    with no_warnings():
        assert documents({"question": ["2 + 2?"], "answer": [4]}, TOKENIZER, tokenizer=TOKENIZER)[0][1] == ["4<|end|>"]


@pytest.mark.parametrize("system", ["S", ""])
def test_system_replaces_each_conversations_own_and_changes_no_answer(system):
    opened = turns("", "Hi", "Q", "A")[1:]
    records = [QA, turns("Q", "A", system="own"), {"prompt": turns("Q0", "A0", "Q"), "completion": [ANSWERED]}, opened]
    found, [said] = conversations(records, system=system)
    rests = [QA, QA, turns("Q0", "A0", "Q", "A"), opened]
    assert [each.messages for each in found] == [[{"role": "system", "content": system}, *rest] for rest in rests]
    assert list(map(learnt, found)) == [["A"]] * 4 and re.match("1 .*of their own, which is replaced.*row 1", said)


def test_an_export_gets_the_system_prompt_and_has_no_fields(tmp_path):
    (tmp_path / "chat.txt").write_text("".join(made_up_export(30)), encoding="utf-8")
    with pytest.warns(UserWarning, match="`fields` and --field have no effect"):
        found, _ = conversations(tmp_path / "chat.txt", me="B", system="S", fields={"answer": "a"})
    assert {each.messages[0]["content"] for each in found} == {"S"}


def test_equal_fields_are_one_reading_of_a_split_and_reach_each_source_of_a_mix():
    records = [{"p": f"Q{number}", "s": f"A{number}"} for number in range(8)]
    sides = [chats(side, TOKENIZER, system="S", fields={"question": "p", "answer": "s"}) for side in split(records, 2)]
    assert sides[0].whole is sides[1].whole
    texts = [text for side in sides for text, _ in documents(side, TOKENIZER)]
    assert len(set(texts)) == 8 and all(each.startswith("<|turn|>system\nS") for each in texts)
    mixed = chats(mix([records[:1], records[1:2]], [1, 1]), TOKENIZER, fields={"question": "p", "answer": "s"})
    assert sorted(answer for _, [answer] in documents(mixed, TOKENIZER)) == ["A0<|end|>", "A1<|end|>"]


BAD = {"role": "assistant", "content": "B"}
PAIRS = [
    {"prompt": "Q", "chosen": "A", "rejected": "B"},
    {"Question": "Q", "Response_Chosen": "A", "Response_Rejected": "B"},
    {"problem": "Q", "chosen_response": "A", "rejected_response": "B"},
    {"question": "Q", "response_j": "A", "response_k": "B"},
    {"instruction": "Q", "output": "A", "rejected": "B"},
    {"prompt": [ASKED], "chosen": [ANSWERED], "rejected": [BAD]},
    {"chosen": QA, "rejected": [ASKED, BAD]},
    {"prompt": "Q", "chosen": QA, "rejected": [ASKED, BAD], "messages": QA},
    {"conversations": [ASKED], "chosen": ANSWERED, "rejected": BAD},
    {"messages": QA, "rejected_response": "B"},
    {"prompt": "Q", "response": "A", "rejected_response": "B"},
    {"input": {"messages": [ASKED]}, "preferred_output": [ANSWERED], "non_preferred_output": [BAD]},
]


@pytest.mark.parametrize("record", PAIRS)
def test_preference_pairs_are_refused_with_a_cure_that_learns_the_chosen_answer(record, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    files = [tmp_path / "a.jsonl", tmp_path / "a.parquet"]
    for data in ([record], *files, *([] if "input" in record else [as_csv(tmp_path / "a.csv", [record])])):
        for attempt in (chats(data, TOKENIZER), data):
            with pytest.raises(ValueError, match="is preference data") as refusal:
                FastFeed(attempt, 1, tokenizer=TOKENIZER)
        [conversation], _ = conversations(data, fields=cure_in(refusal))
        assert (conversation.messages, learnt(conversation)) == (QA, ["A"])


def test_a_pair_is_refused_wherever_it_stands_and_a_reviewers_flag_is_no_pair():
    with pytest.raises(ValueError, match="row 1 is preference data"):
        conversations([{"messages": QA}, PAIRS[8]])
    for flag in (False, "no", 0):
        assert learnt(conversations([{"messages": QA, "rejected": flag}])[0][0]) == ["A"]
