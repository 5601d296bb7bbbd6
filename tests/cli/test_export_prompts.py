"""Outside fastfeed, an exported model gets the prompts on which it was trained."""

import ast
import json
import re
from pathlib import Path

import jinja2
import pytest
from tokenizers import processors
from transformers import AutoTokenizer, GenerationConfig

from fastfeed.cli.export import modelfile, prompting
from fastfeed.cli.settings import Settings
from tests.support import exports, runs
from tests.support.chat_samples import TEMPLATES, chat_tokenizer, turns
from tests.support.exports import END

pytestmark = pytest.mark.model

no_plot_or_sample = runs.no_plot_or_sample
train = exports.train

SYSTEM = 'You are "B" {{ 1 }} {% if %} \\n è 🙂\nSYSTEM\tof #1 "'
SYSTEM_LAST = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[{% if loop.last and messages[0].role == "
    "'system' %}{{ messages[0].content }}\n\n{% endif %}{{ m.content }}]{% else %}{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}"
)
CONVERSATIONS = [turns(*"abcdefg"[:count]) for count in (1, 3, 7)]
# Go's actions, as Jinja's
ACTIONS = {
    "$first := true": "{% set go = namespace(first=true) %}",
    "$first = false": "{% set go.first = false %}",
    "range $i, $_ := .Messages": "{% for m in messages %}",
    "$last := eq (len (slice $.Messages $i)) 1": "",
    'if eq .Role "user"': "{% if m.role == 'user' %}",
    'else if and (eq .Role "assistant") (not $first)': "{% elif m.role == 'assistant' and not go.first %}",
    "if $first": "{% if go.first %}",
    "if $last": "{% if loop.last %}",
    "if $.System": "{% if system %}",
    "else": "{% else %}",
    "end": "{% endif %}",
    "$.System": "{{ system }}",
    ".Content": "{{ m.content }}",
}


def by_ollama(template, messages):
    """Runs the few actions of Go's that a Modelfile uses."""
    action = re.compile(r'\s*\{\{- ("(?:[^"\\]|\\.)*"|.*?) \}\}')
    assert not action.sub("", template)
    *body, _ = [
        ACTIONS[text] if text[0] != '"' else f"{{{{ {ast.literal_eval(text)!r} }}}}"
        for text in action.findall(template)
    ]
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    return jinja2.Template("".join(body) + "{% endfor %}").render(messages=messages, system=system)


def prompt(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def with_system(text, messages):
    return [{"role": "system", "content": text}, *messages]


def as_trained(source, system):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = source
    prompting.prompt_as_trained(tokenizer, Settings(1, 32, system=system))
    return tokenizer


def test_the_runs_system_prompt_is_the_default_in_transformers_and_ollama(train, command):
    train("--system", SYSTEM, "--seq-len", 128)
    assert command("export", "run", "out")[::2] == (0, "")
    exported, text = AutoTokenizer.from_pretrained("out"), Path("out/Modelfile").read_text("utf-8")
    assert text.startswith("FROM ./model.gguf\n") and f'\nSYSTEM """{SYSTEM}"""\n' in text
    template = re.search(r'^TEMPLATE """(.*?)"""$', text, re.DOTALL | re.MULTILINE)[1]
    for messages in CONVERSATIONS:
        usual, other = with_system(SYSTEM, messages), with_system("Other.", messages)
        assert prompt(exported, messages) == by_ollama(template, messages) == prompt(chat_tokenizer(), usual)
        assert prompt(exported, other) == by_ollama(template, other) == prompt(chat_tokenizer(), other)


@pytest.mark.parametrize("system", [None, SYSTEM], ids=["none", "a system prompt"])
def test_a_template_without_a_system_turn_gets_it_before_the_first_message(system):
    tokenizer = as_trained(TEMPLATES["alternates"], system)
    template = modelfile.chat_template(tokenizer, adds_bos=False)
    opening = f"{system}\n\n" if system else ""
    assert prompt(tokenizer, turns(*"abc")) == by_ollama(template, turns(*"abc")) == f"[{opening}a]b<|end|>[c]"
    assert by_ollama(template, turns(*"abc", system="Other.")) == "[Other.\n\na]b<|end|>[c]"


@pytest.mark.parametrize("source", [TEMPLATES["no control tokens"], TEMPLATES["tools"], SYSTEM_LAST])
def test_ollamas_template_writes_what_the_models_own_does(source):
    tokenizer = as_trained(source, None)
    template = modelfile.chat_template(tokenizer, adds_bos=False)
    for messages in [*CONVERSATIONS, *(with_system("S", each) for each in CONVERSATIONS)]:
        assert by_ollama(template, messages) == prompt(tokenizer, messages)


def test_a_template_that_numbers_its_turns_is_not_put_wrongly_in_ollamas_syntax():
    tokenizer = as_trained("{% for m in messages %}{{ loop.index }}:{{ m.content }}<|end|>{% endfor %}", None)
    assert modelfile.chat_template(tokenizer, adds_bos=False) is None


@pytest.mark.parametrize("system", ['a """\nFROM other', "joined 👩\u200d💻", "no\xa0break"])
def test_a_system_prompt_that_a_modelfile_cannot_quote_comes_from_the_template(system):
    tokenizer = as_trained(TEMPLATES["tags"], system)
    template = modelfile.chat_template(tokenizer, adds_bos=False)
    text = modelfile.text(template, Settings(1, 32, system=system), GenerationConfig(), tokenizer, 64)
    assert "\nSYSTEM" not in text and text.count('"""') == 2 and text.replace("\n", "").isprintable()
    assert by_ollama(template, turns("a")) == prompt(chat_tokenizer(), turns("a", system=system))


@pytest.mark.parametrize("has_system_turn", [True, False])
def test_a_template_that_takes_only_lists_of_parts_gets_the_system_prompt_too(has_system_turn):
    shown = "messages" if has_system_turn else "messages if m.role != 'system'"
    source = "{% for m in SHOWN %}<|turn|>{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>{% endfor %}"
    asked = [{"role": "user", "content": [{"type": "text", "text": "a"}]}]
    between = "<|end|><|turn|>" if has_system_turn else "\n\n"
    assert prompt(as_trained(source.replace("SHOWN", shown), "S"), asked) == f"<|turn|>S{between}a<|end|>"


@pytest.mark.parametrize("system", ["", "End with <|end|>."], ids=["empty", "with a control token"])
def test_the_default_prompt_has_the_tokens_that_were_trained(train, command, system):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = "{{ '<|turn|>own<|end|>' if messages[0].role != 'system' }}" + TEMPLATES["tags"]
    tokenizer.save_pretrained("base")
    train("--system", system, "--seq-len", 64)
    status, out, _ = command("export", "run", "out")
    ids = AutoTokenizer.from_pretrained("out").apply_chat_template(turns("a"), add_generation_prompt=True)["input_ids"]
    assert status == 0 and ids.count(END) == 2
    assert tokenizer.decode(ids) == prompt(tokenizer, with_system(system, turns("a")))
    if system:  # GGUF has no way to keep it text
        assert "gguf" not in out and not Path("out/Modelfile").exists()
    else:
        assert "own" not in Path("out/Modelfile").read_text()


def test_a_template_with_no_generation_prompt_gets_the_trained_one(train, command):
    chat_tokenizer("trims").save_pretrained("base")
    train()
    assert command("export", "run", "out")[::2] == (0, "")
    assert prompt(AutoTokenizer.from_pretrained("out"), turns("a")) == "<|turn|>user\na<|end|><|turn|>assistant\n"


@pytest.mark.parametrize("is_in_template", [True, False])
def test_servers_add_a_bos_only_if_the_trained_prompts_had_one(train, command, is_in_template):
    tokenizer = chat_tokenizer()
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.chat_template = "{{ bos_token }}" * is_in_template + TEMPLATES["tags"]
    adding = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)])
    tokenizer.backend_tokenizer.post_processor = adding
    tokenizer.save_pretrained("base")
    train()
    assert command("export", "run", "out")[::2] == (0, "")
    assert json.loads(Path("out/tokenizer_config.json").read_text())["add_bos_token"] == is_in_template
    assert (AutoTokenizer.from_pretrained("out").encode("a")[0] == 256) == is_in_template


def test_ollama_is_not_offered_where_it_would_show_thoughts_that_training_hid(train, command):
    chat_tokenizer("forgets earlier thoughts").save_pretrained("base")
    Path("chats.json").write_text(json.dumps([{"messages": turns(f"Q{n}", "<think>a</think>b")} for n in range(40)]))
    train("--seq-len", 64)
    status, out, _ = command("export", "run", "out")
    assert status == 0 and "llama-cli" in out and "ollama" not in out and not Path("out/Modelfile").exists()


def test_a_prompt_starts_with_one_bos():
    tokenizer = as_trained("{{ bos_token }}" + TEMPLATES["tags"], None)
    tokenizer.bos_token = "<|endoftext|>"
    assert not prompting.should_add_bos(tokenizer, is_chat=True)
    adding = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 256)])
    tokenizer.backend_tokenizer.post_processor = adding
    assert prompting.should_add_bos(tokenizer, is_chat=True)
    template = modelfile.chat_template(tokenizer, adds_bos=True)
    assert f"<|endoftext|>{by_ollama(template, turns('a'))}" == prompt(tokenizer, turns("a"))


def test_a_template_that_prints_the_end_of_text_still_does():
    tokenizer = as_trained("{{ eos_token }}" + TEMPLATES["tags"], None)
    before = prompt(tokenizer, turns("a"))
    prompting.name_end_of_turn(tokenizer, [258])
    assert tokenizer.eos_token == "<|end|>" and prompt(tokenizer, turns("a")) == before
