"""Records on which today's reading differs from release 67afed9's.

To pin what that release makes of them, run this file with its code on the path:

    PYTHONPATH=RELEASE python tests/released/record_cases.py tests/released/67afed9/conversations.json
"""

import json
import sys
import tempfile
from pathlib import Path

ASKED, ANSWERED = QA = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
CALLS = [{"name": "f", "parameters": {"a": 1}}, {"id": 7, "name": "g", "arguments": {"a": None, "b": 2}}]
CALLING = [{"from": "function_call", "value": '{"name": "f", "arguments": {"a": null}}'}] * 2
RECORDS = {
    "marks": {"messages": [ASKED, ANSWERED | {"loss": False}, ASKED, ANSWERED | {"weight": "0"}]},
    "a false label": {"messages": QA, "label": False},
    "a pair": {"prompt": "Q", "chosen": QA, "rejected": QA, "messages": QA},
    "alternatives": {"answer": "A", "Answer": "B", "prompt": "P", "question": "Q", "input": "I", "context": "C"},
    "an answer like turns": {"instruction": "Q", "output": json.dumps(QA), "system": "S", "history": [["H", 1]]},
    "a prompt of turns": {"prompt": [*QA, ASKED], "completion": "A"},
    "a list of strings": [{"role": "user", "content": ["a", "b"]}, ANSWERED],
    "a thinking part": [ASKED, ANSWERED | {"content": [{"type": "reasoning", "text": "T"}, {"text": "A"}]}],
    "calls": {"messages": [ASKED, {"role": "assistant", "tool_calls": CALLS}], "tools": [{"name": "f", "x": None}]},
    "calls in turns": {"conversations": [ASKED, *CALLING], "functions": '{"name": "f", "input_schema": {}}'},
    "no turns": {"messages": [], "question": "Q", "answer": "A"},
    "prompts": {"prompt": "Q", "completion": "A"},
    "beside text": {"text": "T", "messages": QA},
}
FILES = {f"{name}.jsonl": json.dumps(record) + "\n" for name, record in RECORDS.items()} | {
    "an array.json": json.dumps([{"messages": QA}], indent=1),
    "twice.csv": "question;answer;answer\nQ;A;B\n",
}
PLAIN_TEXT = {  # which `chats` refused
    "turns.json": json.dumps(QA, indent=1),
    "input.jsonl": '{"input": "Q", "output": "A", "text": "T"}',
    "an array.txt": json.dumps([{"messages": QA}]),
}


def described(conversations):
    return [[each.messages, each.tools, each.first_learnt] for each in conversations]


def written(folder, name):
    (path := Path(folder) / name).write_text((FILES | PLAIN_TEXT)[name])
    return path


if __name__ == "__main__":
    from fastfeed.source.chat import builder, records

    from fastfeed.source.options import ReadOptions

    pinned = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in FILES | PLAIN_TEXT:
            path = written(folder, name)
            kind = records.kind_of(path, ReadOptions())
            found = builder.Chats([path], None, None, 4.0)._conversations(ReadOptions())[0] if name in FILES else []
            pinned[name] = {"kind": kind and kind.name, "conversations": described(found)}
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in pinned.items())
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
