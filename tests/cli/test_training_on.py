"""Adapters that `--model` names go on training on new data, and stay adapters."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from fastfeed import FastFeed, chats
from tests.support import exports, runs, toys
from tests.support.chat_samples import chat_tokenizer, turns
from tests.support.exports import END, llama, save_base
from tests.support.runs import after_step, checkpoint, files, interrupt_at, refusal, settings_of

pytestmark = [pytest.mark.model, pytest.mark.slow]

no_plot_or_sample = runs.no_plot_or_sample
train = exports.train

ON_NEW_DATA = ("--validation", "held.json")


@pytest.fixture(autouse=True)
def _held_out(tmp_path):
    (tmp_path / "held.json").write_text(json.dumps([{"messages": turns(f"R{n}", "Yes.")} for n in range(4)]))


def pefts_loss(folder, rows=None):
    base = AutoModelForCausalLM.from_pretrained("base")
    base.resize_token_embeddings(rows, mean_resizing=False)
    [batch] = FastFeed(chats("held.json", "base"), 4, device="cpu")
    return peft.PeftModel.from_pretrained(base, folder)(**batch).loss.item()


def assert_goes_on(first, second, rows=None):
    (_, before), (_, after) = checkpoint(second)["history"]["validation"]
    assert after < before and not (second / "model.safetensors").exists()
    assert [before, after] == pytest.approx([pefts_loss(first, rows), pefts_loss(second, rows)], abs=1e-4)


@pytest.mark.parametrize("options", [(), ("--lora", 2, "--lora-dropout", 0.1)])
def test_a_runs_adapters_go_on_from_where_they_stand(train, command, options):
    first = train("--lora", 2, "--lora-alpha", 8, "--lora-targets", "q_proj,v_proj", data="text.txt", out="first")
    before = files(first)
    second = train(*ON_NEW_DATA, *options, model="first")
    assert_goes_on(first, second)
    assert files(first) == before and peft.PeftConfig.from_pretrained(second).lora_dropout == (0.1 if options else 0)
    shutil.rmtree(first)
    assert command("export", second, "exported")[0] == 0


@pytest.mark.parametrize("flag", [("--lora", 4), ("--lora-alpha", 1), ("--lora-targets", "q_proj")])
def test_an_option_that_would_change_the_adapters_is_refused(train, command, flag):
    train("--lora", 2)
    assert f"leave {flag[0]} out" in refusal(command("train", "chats.json", "--model", "run", "--out", "next", *flag))


def test_dropout_is_refused_for_adapters_on_experts(train, command):
    save_base(toys.toy("Qwen3MoeForCausalLM", vocab_size=320))
    train("--lora", 2)
    arguments = "train", "chats.json", "--model", "run", "--out", "next", "--lora-dropout", 0.1
    assert "--lora-dropout cannot apply to the experts" in refusal(command(*arguments))


def test_show_takes_the_bases_tokenizer_for_adapters_that_have_none(train, command):
    runs.add_adapters(AutoModelForCausalLM.from_pretrained("base"), 2).save_pretrained("adapters")
    assert command("show", "chats.json", "--model", "adapters") == command("show", "chats.json", "--model", "base")


def test_such_a_run_resumes_exactly_without_its_first_adapters_but_only_on_their_base(train, command, monkeypatch):
    first = train("--lora", 2, "--lora-dropout", 0.1, "--4bit", data="text.txt", out="first")
    whole = train("--steps", 4, model="first", out="whole")
    interrupt_at(monkeypatch, 2)
    again = ("train", "chats.json", "--model", "first", "--out", "run", "--device", "cpu")
    assert command(*again, "--lr", 0.01, "--seq-len", 32, "--steps", 4)[0] == 130
    assert command(*again, "--resume", "--dry-run")[0] == 0
    shutil.rmtree(first)
    resume = ("train", "--resume", "--out", "run", "--device", "cpu")
    save_base(llama(seed=1))
    assert "trained on another model" in refusal(command(*resume))
    save_base(llama())
    assert command(*resume)[0] == 0 and settings_of(whole)["four_bit"]
    torch.testing.assert_close(checkpoint(whole.parent / "run")["model"], checkpoint(whole)["model"], rtol=0, atol=0)


def test_in_place_the_first_adapters_stay_until_a_step_beats_them(train, monkeypatch):
    run = train("--lora", 2, "--steps", 6)
    before = files(run, "adapter_model.safetensors")
    after_step(monkeypatch, 1, lambda model: [each.mul_(0.9) for each in model.parameters() if each.requires_grad])
    train("--overwrite", "--steps", 1, "--lr", 0, model="run")
    assert files(run, *before) == before
    train("--overwrite", model="run")
    assert files(run, *before) != before


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("has_rows", [False, True])
def test_they_gain_the_rows_of_stop_tokens_that_the_base_never_learnt(train, monkeypatch, is_tied, has_rows):
    save_base(llama(tie_word_embeddings=is_tied))
    monkeypatch.setattr("fastfeed.cli.stops.untrained", lambda *_: ["Y"] * has_rows)
    first = train("--lora", 2, out="first")
    monkeypatch.setattr("fastfeed.cli.stops.untrained", lambda *_: ["<|end|>"])
    second = train(*ON_NEW_DATA, model="first")
    assert_goes_on(first, second)
    [rows] = peft.PeftConfig.from_pretrained(second).trainable_token_indices.values()
    assert rows == [chat_tokenizer().convert_tokens_to_ids("Y")] * has_rows + [END]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("rows", "options"),
    [(None, {}), (336, {}), (336, {"modules_to_save": ["embed_tokens", "lm_head"]})],
    ids=["with no tokenizer", "with added tokens", "with trained embeddings"],
)
def test_another_programs_adapters_go_on_too(train, command, rows, options):
    base = AutoModelForCausalLM.from_pretrained("base")
    base.resize_token_embeddings(rows, mean_resizing=False)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    peft.get_peft_model(base, config).save_pretrained("adapters")
    if rows:
        tokenizer = chat_tokenizer()
        tokenizer.add_tokens([f"<{n}>" for n in range(70)])
        tokenizer.save_pretrained("adapters")
    assert_goes_on("adapters", train(*ON_NEW_DATA, model="adapters"), rows)
    assert command("train", "--resume", "--out", "run", "--device", "cpu", "--steps", 3)[0] == 0
    assert command("export", "run", "exported")[::2] == (0, "")


@pytest.mark.filterwarnings("ignore:.*tie")
def test_adapters_on_a_tied_output_layer_go_on_and_are_exported_untied(train, command):
    save_base(llama(tie_word_embeddings=True))
    first = train("--lora", 2, "--lora-targets", "q_proj,lm_head", out="first")
    assert_goes_on(first, train(*ON_NEW_DATA, model=first))
    assert command("export", "run", "exported")[::2] == (0, "")
    [batch] = FastFeed(chats("held.json", "base"), 4, device="cpu")
    loss = AutoModelForCausalLM.from_pretrained("exported")(**batch).loss.item()
    assert loss == pytest.approx(pefts_loss("run"), abs=1e-4)


def test_adapters_of_another_kind_are_merged_and_the_model_is_trained_whole(train):
    config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config).save_pretrained("adapters")
    run = train(*ON_NEW_DATA, model="adapters")
    assert checkpoint(run)["history"]["validation"][0][1] == pytest.approx(pefts_loss("adapters"), abs=1e-4)
    assert (run / "model.safetensors").exists()
