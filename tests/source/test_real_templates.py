"""On every template that trl ships, a mask holds what must hold. The oracle is transformers' own rendering."""

import itertools
import re
import warnings

import numpy as np
import pytest

from fastfeed import chats, source
from fastfeed.source.options import ReadOptions
from fastfeed.source.text.chat.template import Template
from tests.support.real_templates import CONVERSATIONS, FILES, record, tokenizer_for

pytestmark = [pytest.mark.model, pytest.mark.skipif(not FILES, reason="needs trl")]

QUICK = ("gemma4", "glm4moe", "gptoss", "llama3_1", "mistral_v3", "qwen3_training", "deepseekv3", "cohere2")
SWITCHES = ({}, {"enable_thinking": False, "thinking": False}, {"enable_thinking": True, "thinking": True})


def stock(tokenizer, messages, tools, **options):
    try:
        return tokenizer.apply_chat_template(messages, tools=tools, **{"tokenize": False} | options)
    except Exception:
        return None


def read(tokenizer, records):
    """Each document's ids and mask, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        tokens = source.read(chats(records, tokenizer), ReadOptions())
    edges = itertools.pairwise(tokens.boundaries().tolist())
    return [(tokens.ids[a:b], tokens.loss_mask[a:b] != 0) for a, b in edges], [str(each.message) for each in caught]


def stretches(mask):
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def faults(tokenizer, stops, messages, tools, ids, mask):
    text = tokenizer.decode(ids)
    learnt = tokenizer.decode(ids[mask])
    if "CTX" in learnt or text.count("CTX") < sum("CTX" in each["content"] for each in messages):
        yield "the context is learnt, or lost"
    if re.findall(r"ANS\d|ARG\d", learnt) != re.findall(r"ANS\d|ARG\d", str(messages)):
        yield "an answer is not learnt"
    if any(ids[stop - 1] not in stops for _, stop in stretches(mask)):
        yield "an answer ends in no stop"
    if messages[-1]["role"] == "assistant" and messages[-2]["role"] != "assistant":
        asked = (stock(tokenizer, messages[:-1], tools, add_generation_prompt=True, **switch) for switch in SWITCHES)
        prompts = [prompt for prompt in asked if prompt and text.startswith(prompt)]
        has_prompt = prompts and prompts[0] != stock(tokenizer, messages[:-1], tools)
        if has_prompt and tokenizer.decode(ids[: stretches(mask)[-1][0]]) not in prompts:
            yield "the last answer does not begin after a prompt"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FILES]
)
def test_only_and_all_answers_are_learnt_from_a_prompt_to_a_stop(name):
    tokenizer = tokenizer_for(FILES[name].read_text("utf-8"))
    records = {kind: record(kind) for kind in CONVERSATIONS if stock(tokenizer, **record(kind)) is not None}
    documents, said = read(tokenizer, list(records.values()))
    assert len(documents) == len(records), said
    assert not [line for line in said if "generation marks" in line or "learns no stop" in line]
    # gpt-oss ends an earlier answer with the token that also ends a thought, and so cannot stop generation.
    stops = Template(tokenizer).stop_ids + tokenizer.convert_tokens_to_ids(["<|end|>"] * name.startswith("gptoss"))
    found = {
        kind: list(faults(tokenizer, stops, **each, ids=ids, mask=mask))
        for (kind, each), (ids, mask) in zip(records.items(), documents, strict=True)
    }
    assert {kind: each for kind, each in found.items() if each} == {}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name, path in FILES.items()
        if "endgeneration" in path.read_text("utf-8")
    ],
)
def test_generation_marks_agree_on_each_answers_text_and_stop(name):
    tokenizer = tokenizer_for(FILES[name].read_text("utf-8"))
    compared = 0
    for kind in ("a system prompt", "reasoning", "a call before a later question", "parallel calls"):
        marked = stock(tokenizer, **record(kind), tokenize=True, return_assistant_tokens_mask=True)
        if marked is None:
            continue
        [(ids, mask)], _ = read(tokenizer, [record(kind)])
        size = len(marked["input_ids"])
        if ids[:size].tolist() != marked["input_ids"] or not any(marked["assistant_masks"]):
            continue  # it was adapted to the template
        theirs = np.array(marked["assistant_masks"], bool)
        ids, mask = ids[:size], mask[:size]
        only_ours, only_theirs = (tokenizer.decode(ids[part]) for part in (mask & ~theirs, theirs & ~mask))
        headers = r"<[^<>]*>|assistant|model|\s"  # where these belong, the templates disagree among themselves
        assert re.sub(headers, "", only_ours + only_theirs) == ""
        assert all(mask[stop - 1] or tokenizer.decode(ids[stop - 1]).isspace() for _, stop in stretches(theirs))
        compared += 1
    if not compared:
        pytest.skip("transformers gives no marks for plain text under this template")
