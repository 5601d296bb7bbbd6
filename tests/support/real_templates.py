"""The chat templates that trl ships, each with a tokenizer of one token a byte, and conversations to try them on.

In those, "CTX" stands in every text that must not be learnt, and "ANS" or "ARG" in every one that must.
"""

import importlib.util
import re
from pathlib import Path

from tests.support.oracles import byte_tokenizer

TRL = importlib.util.find_spec("trl")
FILES = {path.stem: path for path in sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja"))} if TRL else {}
SPECIAL = re.compile(
    r"<[|\uff5c][^<>\s'{}]+>|<[^<>\s'\"{}]+\|>|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_\w+>|</?(?:s|assistant|user)>"
)
NOT_SPECIAL = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")


def tokenizer_for(template):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<|begin|>"})
    tokenizer.add_tokens(sorted(set(SPECIAL.findall(template))), special_tokens=True)
    tokenizer.add_tokens([token for token in NOT_SPECIAL if token in template])
    tokenizer.chat_template = template
    tokenizer.model_max_length = 1 << 14
    return tokenizer


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


def calling(*numbers, text="", **fields):
    functions = {number: {"name": "sky", "arguments": {"town": f"ARG{number}", "days": number}} for number in numbers}
    calls = [{"type": "function", "id": f"abcdefgh{number}", "function": each} for number, each in functions.items()]
    return said("assistant", text, tool_calls=calls, **fields)


def result(number, text="CTX dry"):
    return said("tool", text, name="sky", tool_call_id=f"abcdefgh{number}")


def thought(text):
    return {"reasoning_content": text, "thinking": text}


PARAMETERS = {"town": {"type": "string", "description": "CTX"}, "days": {"type": "integer", "description": "CTX"}}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": ["town"]}
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "CTX", "parameters": SCHEMA}}]
SYSTEM, Q1, Q2 = said("system", "CTX rules"), said("user", "CTX one"), said("user", "CTX two")
A1, A2 = said("assistant", "ANS1"), said("assistant", "ANS2")
CONVERSATIONS = {
    "one round": [Q1, A1],
    "a system prompt": [SYSTEM, Q1, A1, Q2, A2],
    "reasoning": [Q1, A1 | thought("hm"), Q2, A2 | thought("well")],
    "reasoning in the text": [Q1, said("assistant", "<think>\nhm\n</think>\n\nANS1")],
    "a call before a later question": [SYSTEM, Q1, calling(1), result(1), A1, Q2, A2],
    "parallel calls": [Q1, calling(1, 2), result(1), result(2), A1],
    "a last call": [Q1, calling(1)],
    "last parallel calls": [Q1, A1, Q2, calling(1, 2)],
    "text beside a call": [Q1, calling(1, text="Wait."), result(1), A1, Q2, A2],
    "a chain of calls": [Q1, calling(1, **thought("hm")), result(1), calling(2), result(2), A1 | thought("well")],
    "empty turns": [said("user", ""), A1, Q2, calling(1), result(1, ""), A2],
    "a last question": [Q1, A1, Q2],
    "an answer after the system prompt": [SYSTEM, A1, Q2, A2],
    "two answers in a row": [Q1, A1, A2],
    "text that templates test": [
        said("user", ' CTX "a" \\ è\n<b> '),
        said("assistant", '\n ANS1 "b"\n\n<i>\n'),
        said("user", "<tool_response>\nCTX\n</tool_response>"),
        A2,
        said("user", "CTX /nothink"),
        said("assistant", "ANS3"),
    ],
}


def record(name):
    messages = CONVERSATIONS[name]
    return {"messages": messages, "tools": TOOLS if any("tool_calls" in each for each in messages) else None}
