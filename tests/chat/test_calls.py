"""Tool calls, their results and lists of tools have one form, whoever wrote them."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.chat_samples import turns
from tests.support.record_samples import conversations, messages

[ASKED] = turns("Q")
ARGUMENTS = {"town": "Oslo", "unit": None}
SKY = {"name": "sky", "arguments": ARGUMENTS}
TIDE = {"name": "tide", "arguments": {}}


def calling(*functions, content="", **identifier):
    called = [{"type": "function", "function": function, **identifier} for function in functions]
    return {"role": "assistant", "content": content, "tool_calls": called}


@pytest.mark.parametrize(
    "turn",
    [
        *({"role": "assistant", "tool_calls": [{"name": "sky", name: ARGUMENTS}]} for name in ("parameters", "args")),
        {"role": "assistant", "tool_calls": [{"function": {"name": "sky", "arguments": json.dumps(ARGUMENTS)}}]},
        {"role": "assistant", "tool_calls": [{"name": "sky", "arguments": json.dumps(json.dumps(ARGUMENTS))}]},
        {"role": "assistant", "tool_calls": [{"function": "sky", "input": ARGUMENTS}]},
        {"role": "assistant", "tool_calls": json.dumps([SKY])},
        {"role": "assistant", "tool_calls": [json.dumps(SKY)]},
        {"role": "assistant", "content": None, "tool_calls": [], "function_call": SKY},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "sky", "input": ARGUMENTS}]},
        {"role": "model", "parts": [{"functionCall": {"name": "sky", "args": ARGUMENTS}}]},
        {"role": "tool_call", "content": json.dumps(SKY)},
        {"from": "function_call", "value": repr(SKY)},
        {"type": "function_call", **SKY},
    ],
)
def test_each_spelling_of_a_call_keeps_its_arguments_and_their_nulls(turn):
    assert messages([[ASKED, turn]]) == [[ASKED, calling(SKY)]]


@pytest.mark.parametrize(
    "called",
    [
        [{"from": "function_call", "value": json.dumps([SKY, TIDE])}],
        [{"from": "function_call", "value": f"{json.dumps(SKY)}\n{json.dumps(TIDE)}"}],
        [{"from": "function_call", "value": "".join(f"<tool_call>{json.dumps(c)}</tool_call>" for c in (SKY, TIDE))}],
        [{"role": "tool_call", "content": json.dumps(call)} for call in (SKY, TIDE)],
    ],
)
def test_several_calls_are_one_answer_with_the_text_before_them(called):
    assert messages([[ASKED, *called]]) == [[ASKED, calling(SKY, TIDE)]]
    assert messages([[*turns("Q", "Wait."), *called]]) == [[ASKED, calling(SKY, TIDE, content="Wait.")]]


def test_a_call_that_is_not_to_be_learnt_is_not_joined_to_one_that_is():
    called = [{"role": "tool_call", "content": SKY, "loss": False}, {"role": "tool_call", "content": TIDE}]
    assert conversations([[ASKED, *called]])[0][0].messages == [ASKED, calling(SKY) | {"weight": 0}, calling(TIDE)]


def test_results_in_a_users_turn_become_turns_of_the_tool():
    use = {"type": "tool_use", "id": "t1", "name": "sky", "input": ARGUMENTS}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "rain"}]}
    [found] = messages([turns("Q", [{"type": "text", "text": "Wait."}, use], [result, {"type": "text", "text": "Q"}])])
    told = {"role": "tool", "content": "rain", "tool_call_id": "t1"}
    assert found == [ASKED, calling(SKY, content="Wait.", id="t1"), told, ASKED]


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "user", "parts": [{"functionResponse": {"name": "sky", "response": {"mm": 3}}}]},
        {"role": "function", "name": "sky", "content": '{"mm": 3}'},
        {"role": "tool_response", "name": "sky", "content": {"mm": 3}},
        {"type": "function_call_output", "name": "sky", "output": '{"mm": 3}'},
    ],
)
def test_each_spelling_of_a_result_is_the_tools_text(turn):
    assert messages([[turn]]) == [[{"role": "tool", "content": '{"mm": 3}', "name": "sky"}]]


def test_only_the_nulls_that_arrow_fills_in_are_dropped(tmp_path):
    datasets = pytest.importorskip("datasets")
    given = [[ASKED, calling({"name": "f", "arguments": arguments})] for arguments in ({"x": 1}, {"y": {"z": 2}})]
    spelt = [ASKED, calling({"name": "sky", "arguments": json.dumps(ARGUMENTS)})]
    for records, expected in ((given, given), ([spelt], [[ASKED, calling(SKY)]])):
        table = pyarrow.table({"messages": records})
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
        for data in (table, table.to_pandas(), datasets.Dataset(table), tmp_path / "a.parquet"):
            assert messages(data) == expected


SCHEMA = {"type": "object", "properties": {"unit": {"type": "string", "default": None}}}
TOOL = {"type": "function", "function": {"name": "sky", "description": "D", "parameters": SCHEMA}}


@pytest.mark.parametrize(
    "tools",
    [
        [TOOL],
        json.dumps([TOOL["function"]]),
        [json.dumps(TOOL)],
        [{"type": "function", **TOOL["function"]}],
        [{"name": "sky", "description": "D", "input_schema": SCHEMA}],
        [{"name": "sky", "description": "D", "parameters": json.dumps(SCHEMA), "unset": None}],
        [{"functionDeclarations": [TOOL["function"]]}],
    ],
)
def test_each_spelling_of_a_tool_is_printed_alike(tools):
    [conversation], lines = conversations([{"messages": turns("Q", "A"), "tools": tools}])
    assert (json.dumps(conversation.tools), lines) == (json.dumps([TOOL]), [])


def test_other_keys_of_a_call_or_a_tool_are_counted():
    turn = {"role": "assistant", "tool_calls": [SKY | {"index": 0}], "function_call": TIDE}
    [conversation], lines = conversations([{"messages": [ASKED, turn], "tools": [TOOL["function"] | {"strict": True}]}])
    assert conversation.messages == [ASKED, calling(SKY)]
    assert len(lines) == 3
    assert all(name in "".join(lines) for name in ("'function_call' beside 'tool_calls'", "'strict'", "'index'"))


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "[1]"}]}, "give an object"),
        ({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "a=1"}]}, "arguments should be JSON"),
        ({"role": "function_call", "content": "sky()"}, "call should be JSON"),
        ({"role": "user", "tool_calls": [SKY]}, "move it to the assistant's turn"),
        ({"role": "user", "content": [{"type": "tool_result", "content": [{"type": "image"}]}]}, "such as an image"),
    ],
)
def test_a_call_that_cannot_be_read_is_refused_by_place(turn, message):
    with pytest.raises(ValueError, match=f"row 0.*{message}"):
        conversations([[ASKED, turn]])
