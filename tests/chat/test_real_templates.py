"""Masks follow the three rules on every template that trl ships. The oracle is transformers' own rendering."""

import itertools
import re
import warnings

import numpy as np
import pytest

from fastfeed import chats, source
from fastfeed.chat.conversation import Conversation
from fastfeed.chat.template import Template
from fastfeed.source.options import ReadOptions
from tests.support.real_templates import A1, CONVERSATIONS, FILES, Q1, record, thought, tokenizer_for

pytestmark = [pytest.mark.model, pytest.mark.skipif(not FILES, reason="needs trl")]

QUICK = ("gemma4", "glm4moe", "gptoss", "llama3_1", "mistral_v3", "qwen3_training", "deepseekv3", "cohere2")
SWITCHES = ({}, {"enable_thinking": False, "thinking": False}, {"enable_thinking": True, "thinking": True})


def reference(tokenizer, messages, tools, **options):
    """Returns transformers' own rendering, or None if it refuses. Some vision templates show only text in parts."""
    as_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    for formatted in (messages, as_parts):
        try:
            if "CTX" in tokenizer.apply_chat_template(formatted, tools=tools, tokenize=False):
                return tokenizer.apply_chat_template(formatted, tools=tools, **{"tokenize": False} | options)
        except Exception:
            continue
    return None


def read(tokenizer, records):
    """Returns each document's ids and mask, and the warnings."""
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
    # gpt-oss ends an earlier answer with a token that does not stop generation. Learning ends just before it.
    ends = [
        stop
        for _, stop in stretches(mask)
        if "<|channel|>" not in text or tokenizer.decode(ids[stop : stop + 1]) != "<|end|>"
    ]
    if any(ids[stop - 1] not in stops for stop in ends):
        yield "an answer ends in no stop"
    is_one_turn = len(messages[-1].get("tool_calls", ())) < 2 or "<|call|>" not in text  # gpt-oss has no parallel calls
    if messages[-1]["role"] == "assistant" and messages[-2]["role"] != "assistant" and is_one_turn:
        asked = (
            reference(tokenizer, messages[:-1], tools, add_generation_prompt=True, **switch) for switch in SWITCHES
        )
        prompts = [prompt for prompt in asked if prompt and text.startswith(prompt)]
        has_prompt = prompts and prompts[0] != reference(tokenizer, messages[:-1], tools)
        if has_prompt and tokenizer.decode(ids[: stretches(mask)[-1][0]]) not in prompts:
            yield "the last answer does not begin after a prompt"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in FILES]
)
def test_answers_are_learnt_from_their_prompt_to_a_stop_and_are_prompted_for_as_trained(name):
    """All checks of a template are in one test, since compiling it takes longer than they do."""
    tokenizer = tokenizer_for(FILES[name].read_text("utf-8"))
    template = Template(tokenizer)
    check_only_and_all_answers_are_learnt(name, tokenizer, template)
    if "endgeneration" in tokenizer.chat_template:
        check_generation_marks_agree_on_each_answers_text_and_stop(tokenizer)
    if not name.endswith("_training"):
        documents, _ = read(tokenizer, [[Q1, A1], [Q1, A1 | thought("hm")]])
        assert len(documents) == 2
        for ids, mask in documents:
            check_chat_and_export_prompt_as_training_did(tokenizer, template, ids, mask)


def check_only_and_all_answers_are_learnt(name, tokenizer, template):
    records = {kind: record(kind) for kind in CONVERSATIONS if reference(tokenizer, **record(kind)) is not None}
    documents, said = read(tokenizer, list(records.values()))
    assert len(documents) == len(records), said
    assert any("learns no stop" in line for line in said) == name.startswith("gptoss")  # before a last question
    found = {
        kind: list(faults(tokenizer, template.stop_ids, **each, ids=ids, mask=mask))
        for (kind, each), (ids, mask) in zip(records.items(), documents, strict=True)
    }
    assert {kind: each for kind, each in found.items() if each} == {}


def check_generation_marks_agree_on_each_answers_text_and_stop(tokenizer):
    compared = 0
    for kind in ("a system prompt", "reasoning", "a call before a later question", "parallel calls"):
        marked = reference(tokenizer, **record(kind), tokenize=True, return_assistant_tokens_mask=True)
        if marked is None:
            continue
        [(ids, mask)], said = read(tokenizer, [record(kind)])
        size = len(marked["input_ids"])
        if ids[:size].tolist() != marked["input_ids"] or not any(marked["assistant_masks"]):
            continue  # it was adapted to the template
        theirs = np.array(marked["assistant_masks"], bool)
        ids, mask = ids[:size], mask[:size]
        only_ours, only_theirs = (tokenizer.decode(ids[part]) for part in (mask & ~theirs, theirs & ~mask))
        headers = r"<[^<>]*>|assistant|model|\s"  # where these belong, the templates disagree among themselves
        difference = re.sub(headers, "", only_ours + only_theirs)
        assert difference == ("hmwell" if any("generation marks" in line for line in said) else "")  # the reasoning
        assert all(theirs[stop - 1] for _, stop in stretches(mask))
        compared += 1
    assert compared


def check_chat_and_export_prompt_as_training_did(tokenizer, template, ids, mask):
    reasons = "hm" in tokenizer.decode(ids[mask])
    start = int(mask.argmax())
    prompt = template.prompt(Conversation([Q1], "a question"), reasons)
    assert prompt == ids[: len(prompt)].tolist() and len(prompt) >= start
    assert "hm" in tokenizer.decode(ids[len(prompt) :]) if reasons else tokenizer.decode(ids[len(prompt)]) == "A"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exported = template.source_as_trained(reasons)
    asked = reference(tokenizer, [Q1], None, add_generation_prompt=True, chat_template=exported)
    assert not caught and asked.rstrip() == tokenizer.decode(ids[:start]).rstrip()
