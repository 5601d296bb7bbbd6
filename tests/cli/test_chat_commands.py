"""From an export to a model that answers: `fastfeed train`, `show` and `chat`."""

import io
import json
import math
import re
import zipfile
from dataclasses import replace

import pytest
import torch
import transformers

from fastfeed import FastFeed, chats
from fastfeed.chat.conversation import Conversation
from fastfeed.cli import chat as replies
from fastfeed.cli.settings import Settings
from fastfeed.cli.train import command as training
from fastfeed.cli.train import held_out
from fastfeed.cli.train.model import enable_checkpointing, load_model
from tests.support import runs
from tests.support.chat_samples import QUIRKS, chat_tokenizer, made_up_export, turns
from tests.support.oracles import error, tiny_gpt2, tiny_llama
from tests.support.runs import as_version, checkpoint, interrupt_at

pytestmark = [pytest.mark.model, pytest.mark.slow]

no_plot_or_sample = runs.no_plot_or_sample

RECORDS = [{"messages": turns(f"Q{n % 3}", "Yes.", "And?" * (n % 5), "Yes.")} for n in range(40)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Works in a folder with a model that has a template, one that has none, records, and an export."""
    monkeypatch.chdir(tmp_path)
    ends = {"vocab_size": 259, "eos_token_id": 256, "bos_token_id": 256, "initializer_range": 0.05}
    tiny_llama(hidden_size=32, max_position_embeddings=256, **ends).save_pretrained("llama")
    chat_tokenizer().save_pretrained("llama")
    tiny_gpt2(n_positions=128, n_embd=48, **ends).save_pretrained("gpt2")
    chat_tokenizer(None).save_pretrained("gpt2")
    (tmp_path / "data.json").write_text(json.dumps(RECORDS))
    with zipfile.ZipFile("Chat con A.zip", "w") as archive:
        archive.writestr("Chat con A.txt", "".join(made_up_export(200)))
    return tmp_path


@pytest.fixture
def train(command, folder):
    def run(data, *options, model="llama", out="run"):
        return command("train", data, "--model", model, "--device", "cpu", "--out", out, "--lr", 0.01, *options)

    return run


@pytest.fixture
def talk(command, monkeypatch):
    def run(lines, *options):
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        return command("chat", "run", "--device", "cpu", "--temperature", 0, *options)

    return run


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_two_commands_give_a_model_that_answers_and_stops(train, talk, model):
    status, out, _ = train("data.json", "--steps", 150, "--patience", 0, "--eval-every", 50, model=model)
    before, after = map(float, re.search(r"validation loss ([\d.]+) -> ([\d.]+)", out).groups())
    assert status == 0 and f"perplexity {math.exp(before):.1f} -> {math.exp(after):.1f}" in out
    assert re.search(r"sample:\nmessage: Q\d\nmodel: .*\nreal answer: Yes\.", out, re.DOTALL)
    assert transformers.AutoTokenizer.from_pretrained("run").chat_template
    assert talk("Q1\n\nAnd?And?\n") == (0, "Yes.\nYes.\n", "")


def test_lora_saves_only_adapters_that_from_pretrained_opens(train, talk, folder):
    (folder / "held.json").write_text(json.dumps(RECORDS[:4]))
    status, out, _ = train("Chat con A.zip", "--me", "B", "--lora", 4, "--steps", 6, "--validation", "held.json")
    assert status == 0 and "LoRA of rank 4" in out and "message: Q0" in out
    assert (
        all("lora" in name for name in checkpoint(folder / "run")["model"])
        and not (folder / "run/model.safetensors").exists()
    )
    [batch] = FastFeed(chats(RECORDS[:4], "run"), 4, device="cpu")
    loss = transformers.AutoModelForCausalLM.from_pretrained("run")(**batch).loss.item()
    assert loss == pytest.approx(float(re.search(r"loss [\d.]+ -> ([\d.]+)", out)[1]), abs=2e-4)
    assert talk("ciao\n", "--max-tokens", 3)[0] == 0
    status, out, _ = train("held.json", "--validation", "held.json", "--steps", 1, model="run", out="on")
    assert status == 0 and f"step 0/1: validation loss {loss:.3f}"[:-1] in out


def test_a_lora_run_resumes_to_the_same_weights_and_refuses_what_would_change_it(train, command, folder, monkeypatch):
    options = ("Chat con A.zip", "--me", "B", "--lora", 2, "--steps", 6, "--eval-every", 2)
    train(*options, out="whole")
    with monkeypatch.context() as patch:
        interrupt_at(patch, 3)
        assert train(*options)[0] == 130
    for change, message in ((("--lora", 3), "began with --lora 2"), (("--me", "A"), "other data")):
        assert message in command("train", "--resume", "--out", "run", "--device", "cpu", *change)[2]
    assert command("train", "--resume", "--out", "run", "--device", "cpu")[0] == 0
    resumed, whole = (checkpoint(folder / name)["model"].values() for name in ("run", "whole"))
    assert max(error(*pair) for pair in zip(resumed, whole, strict=True)) < 1e-5
    assert "cannot be the base" in train(*options, "--resume", model="whole")[2]
    assert "stay as it is" in train(*options, "--overwrite", out="llama")[2]


def test_checkpointing_gives_the_same_weights(train, folder, monkeypatch):
    options = ("data.json", "--lora", 2, "--steps", 2, "--seq-len", 256, "--batch-size", 5)
    checkpointed = []
    monkeypatch.setattr(
        training, "enable_checkpointing", lambda it: checkpointed.append(it) or enable_checkpointing(it)
    )
    assert train(*options, out="plain")[0] == 0 and not checkpointed
    assert train(*options, "--checkpointing")[::2] == (0, "")
    assert checkpointed[0].get_base_model().model.gradient_checkpointing
    pairs = zip(*(checkpoint(folder / name)["model"].values() for name in ("run", "plain")), strict=True)
    assert max(error(*pair) for pair in pairs) < 1e-4


@pytest.mark.kernels
@pytest.mark.parametrize(("capability", "dtype"), [((9, 0), torch.bfloat16), ((7, 5), torch.float16)])
def test_on_a_gpu_the_frozen_base_is_in_16_bits_and_the_adapters_in_fp32(folder, capability, dtype):
    from tests.gpusim.cuda import Card

    with Card(capability):
        model = runs.add_adapters(load_model(Settings(model="llama", lora=2), torch.device("cuda", 1)), 2)
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, dtype)}


def test_rows_fit_the_examples_and_whole_conversations_are_held_out(train, folder, monkeypatch):
    parts, split = [], held_out.split
    monkeypatch.setattr(held_out, "split", lambda *args: parts.append(split(*args)) or parts[-1])
    (folder / "long.json").write_text(json.dumps([turns(*[f"{n:02}" * 10] * 6) for n in range(30)]))
    assert "rows of 192 tokens" in train("long.json", "--steps", 1)[1]
    train("long.json", "--steps", 1, "--seq-len", 70, out="cut")
    numbers = [set(re.findall(r"\d\d", chat_tokenizer().decode(part.ids[:]))) for part in parts[1][:2]]
    assert numbers[1] == {"24"} and len(numbers[0] - numbers[1]) == len(numbers[0]) == 29
    (folder / "one.json").write_text(json.dumps([turns(*"QA" * 20)]))
    assert "only its end is held out" in train("one.json", "--steps", 1, "--seq-len", 50, out="one")[2]


def test_an_export_needs_me_unless_the_run_reads_it_as_plain_text(train, command, folder, monkeypatch):
    (folder / "chat.txt").write_text("".join(made_up_export(60)), encoding="utf-8")
    assert re.search(r"--me NAME.*'[AB]' \(\d+ messages", train("chat.txt")[2])
    assert "--me is for" in train("llama/tokenizer_config.json", "--me", "B")[2]
    with monkeypatch.context() as patch:  # runs of version 1 held out the end of their data
        split = held_out.split
        patch.setattr(held_out, "split", lambda data, settings: split(data, replace(settings, holds_out_end=True)))
        assert train("chat.txt", "--plain", "--steps", 2)[::2] == (0, "")
    as_version(folder / "run", 1)
    status, out, _ = command("train", "--resume", "--out", "run", "--steps", 3, "--device", "cpu")
    assert status == 0 and "resuming after step 2 of 3" in out


def test_show_marks_what_is_learnt_and_needs_no_weights(command, folder):
    (folder / "llama/model.safetensors").unlink()
    status, out, _ = command("show", "Chat con A.zip", "--model", "llama", "--me", "B", "--seq-len", 128)
    assert status == 0 and "<|turn|>assistant\n[[" in out and "<|end|>]]" in out and "\x1b" not in out
    assert "omessi" not in out and "/23" not in out and out.count("--- document") == 3
    assert re.search(r"\d+ #+\n.*fill of \d+\.\d%.*are cut between turns.*Left out: 0", out, re.DOTALL)
    (folder / "llama/config.json").unlink()
    (folder / "book.txt").write_text("It was \x1b[31m a night. " * 50)
    out = command("show", "book.txt", "--model", "llama", "--seq-len", 64)[1]
    assert "[[It was \\x1b[31m" in out and "1 documents are cut into several rows" in out


def test_plain_is_named_where_the_data_is_still_read_as_conversations(train, command):
    assert "--plain has no effect" in train("data.json", "--plain", "--steps", 1)[2]
    assert "--plain has no effect" in command("show", "data.json", "--model", "llama", "--plain")[2]
    assert command("prepare", "data.json", "--model", "llama")[::2] == (0, "")


@pytest.mark.parametrize("options", [(), ("--plain",)])
def test_prepare_reads_prompts_as_train_and_show_do(command, folder, options):
    (folder / "a.json").write_text(json.dumps([{"prompt": f"Q{n}", "completion": "Yes."} for n in range(9)]))
    assert command("prepare", "a.json", "--model", "llama", *options)[::2] == (0, "")
    direct, prepared = (
        command("show", *given, "--model", "llama", "--seq-len", 64)[1].partition("Tokens in a document")[0]
        for given in (("a.json", *options), ("a.safetensors",))
    )
    assert prepared == direct and ("<|turn|>assistant" in prepared) == (not options)


@pytest.mark.parametrize("name", ["data.json", "book.txt", "stream.pt", "rows.pt"])
def test_pad_id_strips_rows_or_is_named(command, folder, name):
    (folder / "book.txt").write_text("It was a night. " * 50)
    torch.save(torch.arange(10, 200), "stream.pt")
    torch.save(torch.tensor([[4, 5, 6, 3, 3]] * 4), "rows.pt")
    status, out, err = command("prepare", name, "--model", "llama", "--pad-id", 3)
    is_rows = name == "rows.pt"
    assert (status, "wrote 12 tokens" in out, f"--pad-id has no effect on {name}" in err) == (0, is_rows, not is_rows)


def test_the_history_stays_within_the_context_and_keeps_its_system_prompt(folder, talk):
    tokenizer = chat_tokenizer()
    replier = replies.Replier(tiny_gpt2(n_positions=100, vocab_size=259), tokenizer, 30)
    conversation = Conversation(turns(*"abcdefg", system="S"), "a chat")
    assert tokenizer.decode(replier.prompt(conversation)) == tokenizer.apply_chat_template(
        turns(*"efg", system="S"), tokenize=False, add_generation_prompt=True
    )
    (folder / "gpt2").rename("run")
    status, out, err = talk("x" * 500 + "\nhi\n" * 9, "--max-tokens", 5, "--system", "S")
    assert status == 0 and out.endswith("\n") and "send a shorter one" in err and "has no chat template" in err


@pytest.mark.parametrize(("reasoning", "opening"), [({}, "<think></think>"), ({"reasoning_content": "Hm"}, "<think>")])
def test_chat_prompts_with_the_runs_system_prompt_and_thinks_only_if_the_run_did(
    folder, train, talk, monkeypatch, reasoning, opening
):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = QUIRKS["adds an empty thought"]
    tokenizer.save_pretrained("llama")
    records = [[*turns(f"Q{n}"), {"role": "assistant", "content": "Yes.", **reasoning}] for n in range(20)]
    (folder / "data.json").write_text(json.dumps(records))
    assert train("data.json", "--steps", 1, "--system", "Be B.")[0] == 0
    prompt, prompts = replies.Replier.prompt, []
    monkeypatch.setattr(replies.Replier, "prompt", lambda *given: prompts.append(prompt(*given)) or prompts[-1])
    assert talk("Hi\n", "--max-tokens", 1)[0] == talk("Hi\n", "--max-tokens", 1, "--system", "Be C.")[0] == 0
    expected = "<|turn|>system:Be {}.<|end|><|turn|>user:Hi<|end|><|turn|>assistant:" + opening
    assert [tokenizer.decode(ids) for ids in prompts] == [expected.format("B"), expected.format("C")]


def test_conversations_that_fit_no_row_are_not_what_is_held_out(folder, train):
    records = [turns("Q", "Yes." * (1 if n in (17, 31) else 50)) for n in range(40)]
    (folder / "data.json").write_text(json.dumps(records))
    status, _, err = train("data.json", "--steps", 1, "--seq-len", 64)
    assert status == 0 and "38 answer(s) do not fit" in err


def test_a_run_on_prepared_chats_has_their_system_prompt(folder, command, train):
    assert command("prepare", "data.json", "--model", "llama", "--system", "Be B.")[0] == 0
    assert train("data.safetensors", "--steps", 1)[0] == 0
    settings = json.loads((folder / "run/run.json").read_text())["settings"]
    assert (settings["system"], settings["reasoning"]) == ("Be B.", False)
    status, _, err = command("train", "--resume", "--out", "run", "--device", "cpu", "--steps", 2)
    assert status == 0 and "--system" not in err


@pytest.mark.parametrize("data", [("data.json", "--system", "Be B." * 4), ("Chat con A.zip", "--me", "B")])
@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_prepare_and_then_train_give_the_run_that_train_gives_alone(folder, command, train, model, data):
    assert command("prepare", *data, "--model", model, "--out", "any.name")[0] == 0
    assert (
        train(*data, "--steps", 2, model=model, out="alone")[0] == train("any.name", "--steps", 2, model=model)[0] == 0
    )
    alone, run = (json.loads((folder / name / "run.json").read_text())["settings"] for name in ("alone", "run"))
    assert {name for name in run if run[name] != alone[name]} <= {"data", "me"}
    for name in ("chat_template.jinja", "generation_config.json", "model.safetensors"):
        assert (folder / "run" / name).read_bytes() == (folder / "alone" / name).read_bytes(), name


def test_a_run_has_the_template_of_its_prepared_chats_even_if_they_differ_in_their_system_prompt(
    folder, command, train
):
    for system in "AB":
        assert command("prepare", "data.json", "--model", "llama", "--system", system, "--out", system)[0] == 0
    status, _, err = train("A", "B", "--steps", 1, model="gpt2")
    assert status == 0 and "only what they share is kept" in err
    assert (folder / "run/chat_template.jinja").read_text() == chat_tokenizer().chat_template
    assert json.loads((folder / "run/run.json").read_text())["settings"]["system"] is None
