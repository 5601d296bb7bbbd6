"""`fastfeed train --lora` and its frozen base: in 4 bits, changed since, or with a stop token that it never learnt."""

import io
import json
import re
import sys

import peft
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from fastfeed import FastFeed, chats, pretrained
from fastfeed.cli import chat, stops, weights
from fastfeed.cli.train.command import INTERRUPTED
from fastfeed.source.tokens import Tokens
from tests.support import runs
from tests.support.chat_samples import chat_tokenizer, turns
from tests.support.oracles import tiny_gpt2, tiny_llama
from tests.support.runs import as_version, checkpoint, files, interrupt_at, refusal, settings_of

pytestmark = [pytest.mark.model, pytest.mark.slow]

no_plot_or_sample = runs.no_plot_or_sample

RECORDS = [{"messages": turns(f"Q{n}", "Yes.")} for n in range(40)]
IDS = {"vocab_size": 320, "eos_token_id": 256, "bos_token_id": 256, "initializer_range": 0.2}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
STOP = "<|end|>"


def llama(seed=0, **options):
    torch.manual_seed(seed)
    return tiny_llama(hidden_size=64, intermediate_size=64, num_hidden_layers=1, **IDS, **options)


def save(model, name="base"):
    model.save_pretrained(name)
    chat_tokenizer().save_pretrained(name)


def in_nf4():
    return AutoModelForCausalLM.from_pretrained("base", quantization_config=BitsAndBytesConfig(**NF4), device_map="cpu")


@pytest.fixture
def train(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(llama())
    (tmp_path / "data.json").write_text(json.dumps(RECORDS))
    (tmp_path / "held.json").write_text(json.dumps([{"messages": turns(f"Q{n}", "Yes.")} for n in range(50, 54)]))
    usual = ("data.json", "--validation", "held.json", "--device", "cpu", "--lr", 0.01, "--seq-len", 32)
    return lambda *options, model="base", out="run": command("train", *usual, "--model", model, "--out", out, *options)


@pytest.fixture
def resume(command):
    return lambda *options: command("train", "--resume", "--out", "run", "--device", "cpu", *options)


@pytest.fixture
def talk(command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Q7\n"))
    return lambda: command("chat", "run", "--device", "cpu", "--temperature", 0, "--max-tokens", 12)


def held_out_loss(model):
    [batch] = FastFeed(chats("held.json", "base"), 4, device="cpu")
    return model.train()(**batch).loss.item()


def losses_in(out):
    return tuple(map(float, re.search(r"validation loss ([\d.]+) -> ([\d.]+)", out).groups()))


@pytest.mark.parametrize("is_saved_so", [False, True], ids=["--4bit", "a 4-bit checkpoint"])
def test_adapters_learn_over_an_nf4_base_and_chat_uses_that_base(train, talk, monkeypatch, is_saved_so):
    save(in_nf4(), "q4")
    options = ("--model", "q4") if is_saved_so else ("--4bit",)
    status, out, err = train("--lora", 8, "--steps", 60, "--eval-every", 30, *options)
    before, after = losses_in(out)
    assert (status, err) == (0, "") and after < 0.2 * before
    assert before == pytest.approx(held_out_loss(in_nf4()), abs=2e-3)
    assert before != pytest.approx(held_out_loss(llama()), abs=2e-2)
    assert after == pytest.approx(held_out_loss(PeftModel.from_pretrained(in_nf4(), "run")), abs=2e-3)

    asked, replier = [], chat.Replier
    monkeypatch.setattr(chat, "Replier", lambda model, *rest: asked.append(model) or replier(model, *rest))
    assert talk() == (0, "Yes.\n", "")
    assert asked[0].is_loaded_in_4bit and held_out_loss(asked[0]) == pytest.approx(after, abs=2e-3)


@pytest.mark.parametrize("family", ["Llama", "GPT-2"])
def test_a_4_bit_run_resumes_to_the_weights_of_an_uninterrupted_one(train, resume, tmp_path, monkeypatch, family):
    if family == "GPT-2":
        save(tiny_gpt2(n_embd=64, n_positions=64, **IDS))
    options = ("--lora", 2, "--4bit", "--checkpointing", "--steps", 6, "--eval-every", 2)
    assert train(*options, out="whole")[0] == 0
    interrupt_at(monkeypatch, 3)
    assert train(*options)[0] == INTERRUPTED
    status, out, _ = resume()
    assert status == 0 and "in 4 bits" in out
    torch.testing.assert_close(checkpoint(tmp_path / "run")["model"], checkpoint(tmp_path / "whole")["model"])


def test_what_4_bits_cannot_do_is_refused_before_any_weight_is_read(train, resume, tmp_path, monkeypatch):
    save(in_nf4(), "q4")
    assert train("--lora", 2, "--steps", 1)[0] == 0
    monkeypatch.setattr(pretrained, "model", None)
    assert "leave --4bit out" in refusal(resume("--4bit"))
    assert "add --lora 16" in refusal(train("--4bit", out="other"))
    assert "pass --lora 16" in refusal(train(model="q4", out="other"))
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    for options in (("--4bit",), ("--model", "q4")):
        assert "pip install bitsandbytes" in refusal(train("--lora", 2, *options, out="other"))
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("version", [3, 4])
def test_a_resume_on_a_base_that_has_changed_where_it_lies_is_refused(train, resume, tmp_path, version):
    assert train("--lora", 2, "--steps", 2)[0] == 0
    as_version(tmp_path / "run", version)
    before = files(tmp_path / "run")
    trained_on = llama()
    trained_on.lm_head.weight.data *= 1.01
    for other in (llama(seed=1), trained_on):
        save(other)
        assert "trained on another model" in refusal(resume("--steps", 4)) and files(tmp_path / "run") == before
    save(llama())
    assert resume("--steps", 4)[::2] == (0, "")


@pytest.mark.kernels
def test_a_base_that_is_only_rounded_otherwise_is_the_same_one(train, resume):
    from tests.gpusim.cuda import Card

    with Card(capability=(7, 5)):
        status, out, _ = train("--lora", 2, "--steps", 1, "--batch-size", 1, "--device", "cuda:1")
    assert status == 0 and "in float16" in out and resume("--steps", 2)[::2] == (0, "")


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_stop_token_that_the_base_never_learnt_is_trained_too(train, resume, talk, tmp_path, monkeypatch, is_tied):
    model, stop = llama(tie_word_embeddings=is_tied), chat_tokenizer().convert_tokens_to_ids(STOP)
    unused = [stop, *range(260, 320)]
    model.lm_head.weight.data[unused] = model.lm_head.weight.data[stop] + 1e-3 * torch.randn(len(unused), 64)
    save(model)
    interrupt_at(monkeypatch, 30)
    assert f"never learnt {STOP}" in train("--lora", 8, "--steps", 80, "--eval-every", 40)[1]
    assert resume()[::2] == (0, "") and settings_of(tmp_path / "run")["trained_tokens"] == [STOP]

    tokenizer = AutoTokenizer.from_pretrained("run")
    asked = tokenizer.apply_chat_template(turns("Q7"), tokenize=False, add_generation_prompt=True)
    ids = tokenizer(f"{asked}Yes.", return_tensors="pt")["input_ids"]
    assert peft.PeftModel.from_pretrained(model, "run")(ids).logits[0, -1].softmax(-1)[stop] > 0.5
    assert talk()[:2] == (0, "Yes.\n")


@pytest.mark.parametrize("is_pickled", [False, True], ids=["safetensors", "bin"])
def test_adapters_are_never_opened_over_a_base_that_has_changed(train, talk, resume, command, tmp_path, is_pickled):
    def put(model):
        save(model)
        if is_pickled:
            (tmp_path / "base/model.safetensors").unlink()
            torch.save(model.state_dict(), "base/pytorch_model.bin")

    put(llama())
    assert train("--lora", 2, "--steps", 1)[1].splitlines()[-1].endswith("fastfeed export run OUT")
    put(llama(seed=1))
    for result in (talk(), resume(), train(model="run", out="next"), command("export", "run", "out")):
        assert "trained on another model" in refusal(result)


def foreign_adapters(base, **options):
    save(base)
    config = peft.LoraConfig(init_lora_weights=False, **options)
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), config)
    adapted.save_pretrained("adapters", save_embedding_layers=False)
    chat_tokenizer().save_pretrained("adapters")
    return adapted.eval()


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_adapters_on_one_of_two_tied_layers_merge_to_pefts_logits(train, layer):
    ids, adapted = torch.arange(20)[None], foreign_adapters(llama(tie_word_embeddings=True), target_modules=[layer])
    expected = adapted(ids).logits
    weights.merged(adapted).save_pretrained("merged")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained("merged")(ids).logits, expected, atol=1e-4, rtol=0)


def test_another_programs_adapters_are_refused_over_a_base_with_other_layers(train):
    foreign_adapters(llama(), target_modules=["q_proj"])
    save(tiny_llama(hidden_size=64, intermediate_size=64, num_hidden_layers=2, **IDS))
    assert "trained on another model" in refusal(train(model="adapters"))


def test_a_run_never_overwrites_the_base_of_its_adapters(train, tmp_path):
    foreign_adapters(llama(), target_modules=["q_proj"])
    before = files(tmp_path / "base")
    for options in (("--lora", 2), ("--model", "adapters")):
        assert "stay as it is" in refusal(train("--overwrite", *options, out="base"))
    assert files(tmp_path / "base") == before


def test_a_model_that_lacks_weights_is_refused_and_not_filled_at_random(train):
    save(llama(tie_word_embeddings=False).model)
    assert "such as lm_head.weight" in refusal(train("--lora", 2))


def test_chat_finds_a_base_that_a_resume_has_found(train, resume, talk, tmp_path):
    assert train("--lora", 2, "--steps", 1)[0] == 0
    (tmp_path / "base").rename("moved")
    assert "--model NEW_PLACE" in refusal(talk())
    assert resume("--model", "moved")[0] == talk()[0] == 0


def test_trained_rows_are_in_fp32_over_a_16_bit_base():
    trained = dict(runs.add_adapters(llama().half(), 2, [3]).named_parameters())
    trained = {name: weight.dtype for name, weight in trained.items() if weight.requires_grad}
    assert set(trained.values()) == {torch.float32} and any("lm_head" in name for name in trained)


def test_chat_refuses_a_run_whose_settings_are_damaged_until_they_are_moved_away(train, talk, tmp_path):
    train("--lora", 2, "--4bit", "--steps", 1)
    (tmp_path / "run/run.json").write_text("{")
    assert "move it away" in refusal(talk())
    (tmp_path / "run/run.json").unlink()
    assert talk()[0] == 0


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "stop"),
    [("distilbert/distilgpt2", "<|endoftext|>"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>")],
)
def test_a_stop_token_that_was_trained_stays_frozen(name, stop):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokens = Tokens(tokenizer(f"Yes.{stop}", return_tensors="np")["input_ids"][0])
    assert stops.untrained(AutoModelForCausalLM.from_pretrained(name), tokenizer, tokens) == []
