"""What is learnt under templates that move, drop or rewrite text, and what is said when a mask cannot be trusted."""

import itertools
import warnings

import pytest

from fastfeed import FastFeed, chats, source
from fastfeed.chat import control_tokens
from fastfeed.chat.template import Template
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.text import passages
from tests.support.chat_samples import QUIRKS, TEMPLATES, chat_tokenizer, documents, quirky_tokenizer, turns
from tests.support.oracles import no_warnings, spacing_tokenizer
from tests.support.real_templates import TOOLS, calling, result, said

pytestmark = pytest.mark.model

Q, A, LATER, LAST = turns("Rain?", "No.", "Sure?", "Yes.")
CALL = '<call>{"name": "sky", "arguments": {"town": "ARG1", "days": 1}}'


def read(records, template, **options):
    tokenizer = quirky_tokenizer(QUIRKS.get(template, template))
    return documents(chats(records, tokenizer), tokenizer, **options)


def account_of(records, template, **options):
    reading = Reading()
    with warnings.catch_warnings(record=True, action="always") as caught:
        source.read(chats(records, quirky_tokenizer(QUIRKS.get(template, template))), ReadOptions(**options), reading)
    lines = reading.chats.account.lines()
    assert all(any(line in str(warning.message) for line in lines) for warning in caught)
    return lines


@pytest.mark.parametrize(
    ("template", "messages", "learnt"),
    [
        (
            "lists tools before the last question",
            [Q, calling(1), result(1), A, LATER, LAST],
            [f"{CALL}<|end|>", "No.<|end|>", "Yes.<|end|>"],
        ),
        (
            "closes a call with several tokens",
            [Q, calling(1), result(1), A],
            ["<call>sky{town:<quote>ARG1<quote>days:<quote>1<quote>}</call><result>", "No.<|end|>"],
        ),
        ("ends a turn with the next role", [Q, A, LATER, LAST], ["No.<user>", "Yes.<user>"]),
        ("ends a turn with the next role", [Q, calling(1)], [f"{CALL}</call><result>"]),
        ("wants arguments as text", [Q, calling(1)], ['<call>sky {"town": "ARG1", "days": 1}<|end|>']),
        ("wants content in parts", [Q, A], ["No.<|end|>"]),
        ("adds an empty thought", [Q, A], ["No.<|end|>"]),
        ("adds an empty thought", [Q, A | {"reasoning_content": "Hm."}], ["Hm.</think>No.<|end|>"]),
        ("adds an empty thought", [Q, A | {"thinking": "Hm."}], ["Hm.</think>No.<|end|>"]),
    ],
)
def test_an_answer_is_learnt_from_its_prompt_through_its_stop(template, messages, learnt):
    tools = TOOLS if "tools" in QUIRKS[template] else None
    with no_warnings():
        assert [each for _, each in read([{"messages": messages, "tools": tools}], template)] == [learnt]


def test_calls_that_a_template_takes_one_at_a_time_each_get_their_result():
    results = [result(2, "wet"), result(1, "dry")]
    with pytest.warns(UserWarning, match="each call gets a turn of its own"):
        [(text, learnt)] = read([[Q, calling(1, 2), *results, A]], "lists tools before the last question")
    second = CALL.replace("1", "2")
    assert text == f"<user>Rain?<|turn|>{CALL}<|end|><result>dry<|turn|>{second}<|end|><result>wet<|turn|>No.<|end|>"
    assert learnt == [f"{CALL}<|end|>", f"{second}<|end|>", "No.<|end|>"]


def test_ids_that_a_template_refuses_are_replaced_in_calls_and_results():
    template = (
        "{% for m in messages %}<|turn|>{{ m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ raise_exception('nine') if c.id | length != 9 }}{{ c.function | tojson }}{{ c.id }}{% endfor %}<|end|>"
        "{% endfor %}"
    )
    call = calling(1)
    call["tool_calls"][0]["id"] = "call_abcdefghijk"
    [(text, _)] = read([[Q, call, result(1) | {"tool_call_id": "call_abcdefghijk"}, A]], template)
    assert text.count("call00100") == 2


def test_results_that_came_out_of_order_follow_the_order_of_their_calls():
    [(text, _)] = read([[Q, calling(1, 2), result(2, "wet"), result(1, "dry"), A]], "ends a turn with the next role")
    assert "<result>dry<result>wet" in text


def test_each_part_of_a_cut_conversation_has_a_system_prompt_that_was_put_in_its_first_message():
    with pytest.warns(UserWarning, match="put before the first message"):
        found = read([turns("Q1", "A1", "Q2", "A2", system="S")], TEMPLATES["alternates"], seq_len=12)
    assert found == [(f"[S\n\nQ{n}]A{n}<|end|>", [f"A{n}<|end|>"]) for n in (1, 2)]


def each_turn(body):
    return f"{{% for m in messages %}}<|turn|>{{{{ m.role }}}}:{body}{{% endfor %}}"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{{ m.content[:60] }}<|end|>", "rewrites their text"),
        ("{{ m.content if 'bad' not in m.content }}<|end|>", "leaves out one of their answers"),
        ("{{ m.content }}{{ '<|end|>' if 'bad' not in m.content }}", "ends one of their answers with no stop"),
    ],
)
def test_a_conversation_whose_mask_fails_a_check_is_left_out_with_its_row_and_the_cause(body, cause):
    bad = turns("Q", "bad " * 20, "Q", "A")
    with pytest.warns(UserWarning, match=rf"1 conversation\(s\) are left out, since .*{cause}.*\(row 1\)"):
        assert [learnt for _, learnt in read([[Q, A], bad], each_turn(body))] == [["No.<|end|>"]]
    with pytest.raises(ValueError, match=f"no conversation is left.*{cause}"):
        read([bad], each_turn(body))


def test_an_answer_that_follows_no_prompt_is_left_out():
    template = "{% for m in messages %}{{ '<|turn|>' if 'bad' not in m.content }}{{ m.content }};{% endfor %}"
    with pytest.raises(ValueError, match="begins one of their answers without its usual prompt"):
        read([turns("Q", "bad")], template)


def test_generation_marks_that_disagree_are_named():
    only_last = (
        "{% if loop.last %}{% generation %}{{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
    )
    with no_warnings():
        read([[Q, A]], each_turn(only_last + "<|end|>"))
    with pytest.warns(UserWarning, match=r"generation marks.*\(row 1\)"):
        found = read([[Q, A], [Q, A, LATER, LAST]], each_turn(only_last + "<|end|>"))
    assert found[1][1] == ["No.<|end|>", "Yes.<|end|>"]


@pytest.mark.parametrize(
    ("template", "messages", "line"),
    [
        (
            TEMPLATES["tags"],
            [Q | {"mood": "sad"}, A],
            "1 user turn(s) have the field 'mood', which is not read (row 0)",
        ),
        (TEMPLATES["tags"], [Q, A | {"thinking": "Hm."}], "their reasoning is left out"),
        (TEMPLATES["tags"], [A, Q, A], "come before any other turn"),
        (TEMPLATES["tags"], turns("Q", " ", "Q", "A"), "are empty"),
        (TEMPLATES["forgets earlier thoughts"], turns("Q", "<think>T</think>A", "Q", "A"), "from earlier turns"),
        (TEMPLATES["no control tokens"], [Q, A], "learns no stop"),
        ("{% for m in messages %}\n\n{{ m.role }}: {{ m.content }}{% endfor %}", [Q, A, LATER, LAST], "learns no stop"),
        (
            each_turn("{{ m.content }}<|end|>") + "{{ '<|turn|>assistant:<think>' if add_generation_prompt }}",
            [Q, A],
            "does not follow the chat template's own generation prompt",
        ),
        ("ends a turn with the next role", [Q, A], "get <user> after their last answer"),
        ("lists tools before the last question", [Q, calling(1, text="Wait.")], "1 assistant turn(s) have text that"),
        (each_turn("{{ m.content if m.role != 'system' }}<|end|>"), [Q, said("system", "S"), A], "1 system turn(s)"),
    ],
)
def test_what_is_not_shown_or_not_learnt_is_counted(template, messages, line):
    assert [each for each in account_of([messages], template) if line in each]


def test_a_field_that_the_template_shows_is_not_counted():
    assert account_of([[Q | {"name": "Ann"}, A]], each_turn("{{ m.name }} {{ m.content }}<|end|>")) == []


@pytest.mark.parametrize("printed", ["| tojson", "| tojson(ensure_ascii=True)", "| string"])
def test_a_typed_control_token_is_text_in_keys_arguments_and_tools(printed):
    body = f"{{{{ m.content }}}}{{{{ m.tool_calls[0].function {printed} if m.tool_calls }}}}"
    tokenizer = quirky_tokenizer(f"{{{{ tools {printed} if tools }}}}" + each_turn(body + "<|end|>"))
    call = said("assistant", "", tool_calls=[{"name": "f", "arguments": {"<|end|>": ["<|turn|>"]}}])
    tools = [{"name": "f", "description": "<|end|>", "parameters": {"<|turn|>": 1}}]
    [batch] = FastFeed(chats([{"messages": [Q, call], "tools": tools}], tokenizer), 1, device="cpu")
    ids, text = batch["input_ids"][0].tolist(), tokenizer.decode(batch["input_ids"][0])
    assert [ids.count(token) for token in tokenizer.convert_tokens_to_ids(["<|turn|>", "<|end|>"])] == [2, 2]
    assert (text.count("<|turn|>"), text.count("<|end|>")) == (4, 4)


def test_a_typed_token_of_a_role_is_text_even_if_the_tokenizer_does_not_call_it_special():
    tokenizer = chat_tokenizer()
    tokenizer.add_tokens(["<Human>"])
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '<Human>' if m.role == 'user' }}{{ m.content }}<|end|>{% endfor %}"
    )
    [batch] = FastFeed(chats([turns("Q", "I say <Human>")], tokenizer), 1, device="cpu")
    assert (batch["input_ids"] == tokenizer.convert_tokens_to_ids("<Human>")).sum() == 1


def test_text_that_looks_like_a_sentinel_is_text():
    messages = turns("zqx0zqx zqjx", "zqx1zqx")
    assert read([messages], TEMPLATES["tags"])[0][1] == ["zqx1zqx<|end|>"]


@pytest.mark.parametrize("answer", ["ask yes " * 400, "yes" * 4000], ids=["words", "no spaces"])
def test_a_huge_message_is_tokenized_in_pieces_with_the_same_result(monkeypatch, answer):
    def tokens():
        found = source.read(chats([turns("ask", answer)], spacing_tokenizer()), ReadOptions(overflow="split"))
        return found.ids[:].tolist(), found.loss_mask[:].tolist()

    whole = tokens()
    monkeypatch.setattr(passages, "PIECE", 256)
    monkeypatch.setattr(passages, "LONGEST_WORD", 4096)
    monkeypatch.setattr(control_tokens, "MAX_WHOLE_TEXT", 1000)
    assert tokens() == whole


@pytest.mark.filterwarnings("ignore:.*(have the field 'name'|do not fit a row)")
@pytest.mark.parametrize(
    "conversation",
    [
        lambda rounds: [Q, A | {"name": "B"}] * rounds,
        lambda rounds: [Q, calling(1), result(1), A] * rounds,
        lambda rounds: [Q, *[calling(1), result(1)] * rounds, A],
    ],
    ids=["a field", "calls", "a chain of calls"],
)
def test_the_turns_that_are_rendered_grow_with_the_conversation_and_no_faster(monkeypatch, conversation):
    tokenizer = chat_tokenizer("tools")
    render, sizes = tokenizer.apply_chat_template, []
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda chat, **k: sizes.append(len(chat)) or render(chat, **k)
    )
    totals = []
    for rounds in (0, 30, 300):
        sizes.clear()
        source.read(chats([[Q, A], conversation(rounds) or [Q, A]], tokenizer), ReadOptions(seq_len=400))
        totals.append(sum(sizes))
    small, large = (later - earlier for earlier, later in itertools.pairwise(totals))
    assert large < 11 * small


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (TEMPLATES["another last token"], {"<|end|>", "<|endoftext|>"}),
        (TEMPLATES["no control tokens"], set()),
        (QUIRKS["closes a call with several tokens"], {"<|end|>", "<result>"}),
        (QUIRKS["ends a turn with the next role"], {"<user>", "<result>"}),
    ],
)
def test_the_stops_are_the_tokens_that_end_answers_and_calls(template, stops):
    tokenizer = quirky_tokenizer(template)
    assert set(tokenizer.convert_ids_to_tokens(Template(tokenizer).stop_ids)) == stops
