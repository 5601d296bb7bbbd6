"""--system, --field and --overflow, in `fastfeed show`, `prepare` and `train`."""

import json
import re
import shlex

import pytest

from tests.support.chat_samples import chat_tokenizer, documents
from tests.support.oracles import tiny_llama
from tests.support.runs import no_plot_or_sample, settings_of  # noqa: F401

pytestmark = pytest.mark.model

RECORDS = [{"problem": f"Q{number}", "solution": "A" * (60 if number == 3 else 2)} for number in range(12)]
FIELDS = ("--field", "question=problem", "--field", "answer=solution")


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ends = {"vocab_size": 259, "eos_token_id": 256, "bos_token_id": 256}
    tiny_llama(hidden_size=32, max_position_embeddings=256, **ends).save_pretrained("llama")
    chat_tokenizer().save_pretrained("llama")
    for name, records in (("a.jsonl", RECORDS), ("held.jsonl", RECORDS[:2]), ("text.jsonl", [{"text": "ab"}] * 3)):
        (tmp_path / name).write_text("\n".join(map(json.dumps, records)))
    return lambda *arguments: command(*arguments, "--model", "llama")


def test_the_error_for_unknown_columns_gives_options_that_work(run):
    status, _, error = run("show", "a.jsonl")
    options = shlex.split(error[error.index("--field") :])
    status, out, _ = run("show", "a.jsonl", *options, "--system", "Be brief.")
    assert status == 0 and "system\nBe brief.<|end|>\n<|turn|>user\nQ0<|end|>\n<|turn|>assistant\n[[AA<|end|>]]" in out


def test_show_prints_the_whole_account(run, tmp_path):
    marked = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "loss": False}]
    records = [{"messages": marked, "id": 1}, {"input": "Q", "output": "A"}]
    (tmp_path / "b.json").write_text(json.dumps(records))
    out = run("show", "b.json")[1]
    assert "1 answer(s) are marked not to be learnt" in out and "'id' (1 records)" in out


@pytest.mark.parametrize(
    ("rule", "total"), [("drop", "of 11 ---"), ("truncate", "of 12 ---"), ("split", "(?s)of 12 ---.*13 rows")]
)
def test_overflow_decides_what_becomes_of_a_long_conversation(run, rule, total):
    status, out, error = run("show", "a.jsonl", *FIELDS, "--seq-len", 48, "--no-pack", "--overflow", rule)
    assert status == 0 and re.search(total, out)
    assert ("1 of 12 documents are longer" in error) == (rule != "split")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("show", "a.jsonl", "--field", "problem"), "error: --field problem is not ROLE=NAME"),
        (("show", "a.jsonl", "--field", "qestion=problem"), "error: 'qestion' is no role"),
        (("show", "a.jsonl", *FIELDS, "--field", "answer=x"), "error: --field names two columns for 'answer'"),
        (("show", "a.jsonl", *FIELDS, "--plain"), "error: --field is for conversations, and --plain"),
        (("show", "a.jsonl", *FIELDS, "--overflow", "cut"), "error: --overflow cut is unknown"),
        (("show", "a.jsonl", *FIELDS, "--overflow", "error", "--seq-len", 48), "error: 1 of 12 .* --seq-len 83"),
        (("show", "a.jsonl", *FIELDS, "--overflow", "drop"), "note: --overflow drop has no effect"),
        (("show", "text.jsonl", "--system", "S"), "note: --system has no effect"),
        (("prepare", "text.jsonl", "--overflow", "drop"), "note: --overflow has no effect"),
    ],
)
def test_an_option_that_is_wrong_or_has_no_effect_is_named(run, arguments, message):
    assert re.match(message, run(*arguments)[2])


def test_prepare_writes_the_conversations_with_their_system_prompt(run, tmp_path):
    assert run("prepare", "a.jsonl", *FIELDS, "--system", "S")[::2] == (0, "")
    text, learnt = documents(tmp_path / "a.safetensors", chat_tokenizer())[0]
    assert text.startswith("<|turn|>system\nS<|end|>") and learnt == ["AA<|end|>"]


@pytest.mark.slow
@pytest.mark.parametrize("validation", [(), ("--validation", "held.jsonl")])
def test_a_run_remembers_the_options_and_refuses_others(run, tmp_path, validation):
    options = (*FIELDS, "--system", "S", "--overflow", "drop", "--seq-len", 48, "--device", "cpu", "--out", "run")
    status, _, error = run("train", "a.jsonl", *options, *validation, "--steps", 1)
    assert status == 0, error
    saved = settings_of(tmp_path / "run")
    assert [saved[name] for name in ("system", "overflow", "reasoning")] == ["S", "drop", False]
    assert run("train", "--resume", "--out", "run", "--device", "cpu", "--steps", 2)[0] == 0
    assert run("train", "--resume", *options, "--steps", 3)[0] == 0
    for option, value in (("--system", ""), ("--field", "answer=problem"), ("--overflow", "split")):
        status, _, error = run("train", "--resume", "--out", "run", option, value)
        assert status == 1 and f"the run began with {option}" in error
