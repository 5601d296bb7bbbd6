"""An export that is not the run's model never gets its name, and the error says what differs."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from fastfeed.cli.export import files, merging
from tests.support import exports, runs
from tests.support.chat_samples import chat_tokenizer, turns
from tests.support.exports import END_OF_TEXT, IDS, llama, save_base, tree
from tests.support.runs import refusal

pytestmark = pytest.mark.model

no_plot_or_sample = runs.no_plot_or_sample
train = exports.train


def edit(name, **settings):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | settings))


def take_from_base(name):
    return lambda folder: shutil.copyfile(Path("base", name), folder / name)


def drop_a_weight(folder):
    kept = {
        name: each.clone() for name, each in load_file(folder / "model.safetensors").items() if name != "lm_head.weight"
    }
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


FAULTS = {
    "it lacks the base's LICENSE": lambda folder: (folder / "LICENSE").unlink(),
    "its LICENSE is not the base's": lambda folder: (folder / "LICENSE").write_text("other"),
    "AutoConfig cannot open it": lambda folder: (folder / "config.json").write_text("{"),
    "it is a mistral model": edit("config.json", model_type="mistral"),
    "its rope_parameters is": edit("config.json", rope_parameters={"rope_type": "default", "rope_theta": 5.0}),
    "its tokenizer splits text otherwise": edit("tokenizer.json", normalizer={"type": "Lowercase"}),
    "has other tokens than the trained": take_from_base("chat_template.jinja"),
    "does not stop at token 258": edit("generation_config.json", eos_token_id=END_OF_TEXT),
    "pads with token 999": edit("generation_config.json", pad_token_id=999),
    "its weights lack lm_head.weight": drop_a_weight,
    "its loss is": take_from_base("model.safetensors"),
}


def plant(monkeypatch, fault, write=files.write):
    monkeypatch.setattr(files, "write", lambda folder, *rest: write(folder, *rest) or fault(folder))


def test_each_fault_is_named_and_leaves_the_earlier_export(train, command, monkeypatch):
    Path("base/LICENSE").write_text("free")
    train("--lora", 2, "--system", "B", "--seq-len", 64)
    assert command("export", "run", "out")[0] == 0
    before = tree(".")
    for reason, fault in FAULTS.items():
        plant(monkeypatch, fault)
        assert reason in refusal(command("export", "run", "out")) and tree(".") == before, reason


@pytest.mark.parametrize("data", ["chats.json", "text.txt"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_untrained_weights_are_caught_also_when_the_data_is_gone(train, command, monkeypatch, data, dtype):
    train("--lora", 2, "--steps", 6, data=data)
    Path(data).unlink()
    assert "sample text" in command("export", "run", "out", "--dtype", dtype)[1]
    plant(monkeypatch, take_from_base("model.safetensors"))
    assert "its loss is" in refusal(command("export", "run", "other", "--dtype", dtype))
    assert not list(Path().glob("*other*"))


def test_the_printed_loss_is_that_of_the_held_out_answers(train, command):
    Path("held.json").write_text(json.dumps([{"messages": turns("Why?", "No idea.")}]))
    train("--lora", 2, "--validation", "held.json", "--seq-len", 64)
    ids = torch.tensor([chat_tokenizer().encode("<|turn|>user\nWhy?<|end|>\n<|turn|>assistant\nNo idea.<|end|>")])
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 9, -100)
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "run")(ids, labels=labels).loss
    said = re.search(r"loss is (\S+) for the run's (\S+), on 9 held-out tokens", command("export", "run", "out")[1])
    assert [float(loss) for loss in said.groups()] == pytest.approx([expected.item()] * 2, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "falcon", pytest.param("4bit", marks=pytest.mark.slow)])
def test_a_dtype_that_rounds_the_adapters_away_is_refused(train, command, family):
    """peft in bf16 would lose as much of them as the merge does, and so make the two seem to agree."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2, "initializer_range": 0.2, **IDS}
    config = AutoConfig.for_model(family.replace("4bit", "llama"), **sizes, intermediate_size=64)
    torch.manual_seed(0)
    save_base(AutoModelForCausalLM.from_config(config).bfloat16())
    train("--lora", 8, "--lr", 3e-4, "--validation", "chats.json", *["--4bit"] * (family == "4bit"))
    exact = command("export", "run", "out", "--dtype", "float32")[1]
    rounded = refusal(command("export", "run", "other", "--dtype", "bfloat16"))
    in_fp32, in_bf16 = (float(re.search(r"the run's ([\d.]+)", said)[1]) for said in (exact, rounded))
    assert "pass --dtype float32" in rounded and in_bf16 == pytest.approx(in_fp32, abs=0.03)


def test_a_dtype_that_the_model_overflows_is_refused_and_the_cure_works(train, command):
    model = llama()
    model.model.embed_tokens.weight.data *= 1e7
    save_base(model)
    train("--lora", 2)
    assert "pass --dtype float32" in refusal(command("export", "run", "out", "--dtype", "float16"))
    assert not Path("out").exists() and command("export", "run", "out", "--dtype", "float32")[0] == 0


@pytest.mark.slow
def test_merging_a_4bit_run_into_the_unrounded_base_would_be_caught(train, command, monkeypatch):
    pytest.importorskip("bitsandbytes")
    train("--lora", 2, "--4bit")
    monkeypatch.setattr(merging, "_dequantized", lambda *_: AutoModelForCausalLM.from_pretrained("base"))
    assert "its loss is" in refusal(command("export", "run", "out"))
