"""`fastfeed export` writes the run's model as a plain one, whole or not at all, and over nothing else."""

import errno
import json
import shutil
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
    LlamaForCausalLM,
)

from fastfeed import notices
from fastfeed.cli.export import files, merging
from tests.support import exports, runs
from tests.support.exports import END, END_OF_TEXT, IDS, llama, save_base, tree
from tests.support.oracles import tiny_gpt2
from tests.support.processes import ROOT, python
from tests.support.runs import as_version, refusal, settings_of

pytestmark = pytest.mark.model

no_plot_or_sample = runs.no_plot_or_sample
train = exports.train

PROMPT = torch.tensor([[257, 72, 105, 258, 10, 257, 89]])


@pytest.fixture
def export(command):
    return lambda out="out", run="run", *options: command("export", run, out, *options)


def load(name, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=PROMPT).logits


def assert_is_adapted(base, run="run", atol=1e-4):
    before = logits(base)
    expected = logits(PeftModel.from_pretrained(base, run))
    torch.testing.assert_close(logits(load("out")), expected, atol=atol, rtol=0)
    assert (expected - before).abs().max() > 5 * atol


@pytest.mark.parametrize(
    "make",
    [llama, lambda: llama(tie_word_embeddings=True), lambda: tiny_gpt2(**IDS)],
    ids=["untied", "tied", "gpt2"],
)
def test_adapters_and_trained_rows_are_merged(train, export, make):
    model = make()
    model.get_output_embeddings().weight.data[END:] = model.get_output_embeddings().weight.data[-1].clone()
    save_base(model)
    run = train("--lora", 2)
    assert settings_of(run)["trained_tokens"] == ["<|end|>"]
    before = tree(run), tree("base")
    assert export()[::2] == (0, "") and (tree(run), tree("base")) == before
    assert_is_adapted(load("base"))
    assert load("out").config.tie_word_embeddings == model.config.tie_word_embeddings


@pytest.mark.slow
def test_it_answers_and_stops_without_fastfeed_peft_or_the_base(train, export):
    train("--lora", 8)
    train("--steps", 40, "--lr", 0.02, "--eval-every", 40, model="run", out="whole")
    assert export(run="whole")[0] == 0
    for name in ("base", "run", "whole"):
        shutil.rmtree(name)
    script = """
import sys
sys.modules["fastfeed"] = sys.modules["peft"] = None
from transformers import pipeline
print(pipeline("text-generation", "out", device="cpu")([{"role": "user", "content": "Q7"}], do_sample=False))
"""
    assert "'content': 'Yes.'}" in python("-c", script, cwd=Path.cwd())


@pytest.mark.parametrize("options", [(), ("--lora", 2)], ids=["whole", "adapters"])
def test_it_holds_only_a_model_and_no_trace_of_the_run(train, export, tmp_path, options):
    train(*options)
    assert export()[0] == 0
    written = {path.name: content for path, content in tree("out").items()}
    assert written.keys() == {
        *("config.json", "generation_config.json", "model.safetensors", "Modelfile", "export.json"),
        *("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"),
    }
    for trace in ("fastfeed", "peft", "lora", "chats.json", tmp_path.name):
        assert not [name for name, content in written.items() if trace.encode() in content], trace


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(("data", "stops"), [("chats.json", [END_OF_TEXT, END]), ("text.txt", [END_OF_TEXT])])
def test_the_stops_are_where_each_converter_looks(train, export, data, stops, version):
    run = train("--lora", 2, data=data)
    if version == 4:
        as_version(run, 4)
        (run / "generation_config.json").unlink(missing_ok=True)
    assert export()[0] == 0
    assert torch.tensor(GenerationConfig.from_pretrained("out").eos_token_id).flatten().tolist() == stops
    assert AutoTokenizer.from_pretrained("out").eos_token_id == stops[-1]
    assert AutoConfig.from_pretrained("out").eos_token_id == stops[-1]
    assert ('PARAMETER stop "<|end|>"' in Path("out/Modelfile").read_text()) == (END in stops)


@pytest.mark.parametrize("options", [(), ("--lora", 2)], ids=["whole", "adapters"])
def test_a_generation_config_that_transformers_would_not_save_is_kept(train, export, options):
    Path("base/generation_config.json").write_text(json.dumps({"temperature": 0.9, "eos_token_id": END_OF_TEXT}))
    train(*options)
    assert export()[0] == 0 and GenerationConfig.from_pretrained("out").temperature == 0.9


def test_a_young_adapter_is_not_rounded_away(train, export):
    save_base(llama().bfloat16())
    train("--lora", 2, "--lr", 3e-5)
    status, out, err = export()
    assert (status, err) == (0, "") and "so the model is saved in float32" in out
    assert_is_adapted(load("base"), atol=2e-5)


def test_a_large_model_stays_in_16_bits(train, export, monkeypatch):
    monkeypatch.setattr(merging, "MOST_IN_FP32", 1000)
    save_base(llama().bfloat16())
    train("--lora", 2, "--lr", 3e-5)
    assert export()[::2] == (0, "") and load("out", "auto").dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("stored", "chosen"), [("float32", "bfloat16"), ("bfloat16", "float16"), ("bfloat16", "float32")]
)
def test_dtype_chooses_the_type_to_which_the_exact_sum_is_rounded(train, export, stored, chosen):
    save_base(llama().to(getattr(torch, stored)))
    train("--lora", 2)
    assert export("out", "run", "--dtype", chosen)[::2] == (0, "")
    exact = PeftModel.from_pretrained(load("base"), "run").merge_and_unload().to(getattr(torch, chosen))
    torch.testing.assert_close(load_file("out/model.safetensors"), exact.state_dict(), atol=0, rtol=0)
    assert load("out", "auto").dtype == exact.dtype
    assert "pass one of float32" in refusal(export("out", "run", "--dtype", "int8"))


def test_a_grown_adapter_is_rounded_once_to_the_dtype_of_its_base(train, export):
    save_base(llama().bfloat16())
    train("--lora", 2, "--steps", 6)
    assert export()[::2] == (0, "")
    exact = PeftModel.from_pretrained(load("base"), "run").merge_and_unload()
    torch.testing.assert_close(load("out", "auto").state_dict(), exact.bfloat16().state_dict(), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16], ids=str)
def test_a_4bit_run_is_merged_into_the_base_that_it_trained_on(train, export, precision):
    pytest.importorskip("bitsandbytes")
    save_base(llama(initializer_range=0.2))
    record = train("--lora", 2, "--4bit") / "run.json"
    record.write_text(record.read_text().replace("torch.float32", str(precision)))  # as a GPU leaves it
    assert export("out", "run", "--dtype", "float32")[::2] == (0, "")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    seen = AutoModelForCausalLM.from_pretrained("base", dtype=precision, quantization_config=nf4, device_map="cpu")
    assert_is_adapted(seen.dequantize().float(), atol=1e-3)


@pytest.mark.slow
def test_a_base_that_is_stored_in_4_bits_is_dequantized(train, export):
    pytest.importorskip("bitsandbytes")
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    in_nf4 = AutoModelForCausalLM.from_pretrained("base", quantization_config=nf4, device_map="cpu")
    in_nf4.save_pretrained("q4")
    AutoTokenizer.from_pretrained("base").save_pretrained("q4")
    train("--lora", 2, model="q4")
    assert export()[0] == 0 and "quant" not in Path("out/config.json").read_text()
    expected = PeftModel.from_pretrained(in_nf4, "run").train()(input_ids=PROMPT).logits
    torch.testing.assert_close(logits(load("out")), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("has_data", [True, False], ids=["with its data", "without"])
@pytest.mark.parametrize("name", ["c21d359/run", "67afed9/run", "67afed9/run_with_lora", "b392015/run_with_lora"])
def test_released_runs_are_exported(export, tmp_path, monkeypatch, name, has_data):
    release, run = name.split("/")
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released" / release, tmp_path / "copy"))
    before = tree(run)
    if not has_data:
        Path(settings_of(Path(run))["data"][0]).unlink()
    status, out, err = export(run=run)
    assert (status, err) == (0, "") and tree(run) == before and ("held-out tokens" in out) == has_data
    if "lora" in run:
        assert_is_adapted(load("chat_model"), run)
        assert END in GenerationConfig.from_pretrained("out").eos_token_id
    else:
        torch.testing.assert_close(load("out").state_dict(), load(run).state_dict(), atol=0, rtol=0)
        assert 'TEMPLATE """{{ .Prompt }}"""' in Path("out/Modelfile").read_text()


def test_an_empty_folder_and_an_earlier_export_are_replaced(train, export):
    train()
    train(data="text.txt", out="other")
    Path("out").mkdir(0o700)
    assert export()[0] == 0
    Path("out/model.gguf").write_text("converted from the earlier export")
    assert export(run="other")[0] == export("new/deep/out", "other")[0] == 0
    assert sorted(tree("out").values()) == sorted(tree("new/deep/out").values())
    assert Path("out").stat().st_mode & 0o777 == 0o700 and not list(Path().glob(".partial*"))


def test_nothing_else_is_written_over(train, export, monkeypatch):
    train("--lora", 2)
    assert export("added")[0] == 0
    for name in ("edited", "newer"):
        shutil.copytree("added", name)
    Path("added/notes.txt").write_text("mine")
    Path("edited/Modelfile").write_text("mine")
    Path("newer/export.json").write_text('{"version": 2}')
    Path("namesake").mkdir()
    Path("namesake/export.json").write_text('{"messages": []}')
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    Path("to_run").symlink_to("run")
    reasons = {
        "added": "holds notes.txt, which no export wrote",
        "edited": "Modelfile has changed",
        "newer": "upgrade fastfeed",
        "namesake": "which no export wrote",
        "text.txt": "is a file",
        "text.txt/out": "cannot write",
        "link": "is a link",
        ".": "which no export wrote",
        **dict.fromkeys(["run", "run/out", "to_run/out"], "would change the run,"),
        **dict.fromkeys(["base", "base/out"], "would change the run's base"),
    }
    before = tree(".")
    for out, reason in reasons.items():
        assert reason in refusal(export(out)) and tree(".") == before, out
    monkeypatch.chdir("empty")
    assert "current folder" in refusal(export(".", "../run"))


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_a_failure_leaves_everything_as_it_was(train, export, monkeypatch, fault, moment):
    train()
    assert export("earlier")[0] == 0
    before, rename = tree("."), Path.rename

    def fail(*_):
        raise fault

    if moment == "writing":
        monkeypatch.setattr(files, "_edit_config", fail)
    else:
        is_staged = {".partial-earlier", ".partial-new"}.__contains__
        monkeypatch.setattr(Path, "rename", lambda path, to: fail() if is_staged(path.name) else rename(path, to))
    for out in ("new", "earlier"):
        result = export(out)
        assert "No space left" in refusal(result) if isinstance(fault, OSError) else result[0] == 130
        assert tree(".") == before


def test_the_next_export_tidies_up_after_a_kill(train, export):
    train()
    assert export()[0] == 0
    before = tree(".")
    shutil.copytree("out", ".partial-out")
    Path("out").rename(".partial-out.old")
    assert export()[0] == 0 and tree(".") == before


@pytest.mark.parametrize("options", [(), ("--lora", 2)], ids=["whole", "adapters"])
def test_a_run_that_has_no_whole_model_is_refused(train, export, options):
    run = train(*options)
    assert "is no run" in refusal(export(run="base")) and "is no run" in refusal(export(run="nowhere"))
    for path in [*run.glob("*.json"), *run.glob("*.safetensors")]:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2])
        assert "is damaged" in refusal(export()), path
        path.write_bytes(content)
    [path] = run.glob("*.safetensors")
    save_file(dict(list(load_file(path).items())[1:]), run / "fewer")
    (run / "fewer").replace(path)
    refusal(export())
    path.unlink()
    assert "holds no model yet" in refusal(export()) and not Path("out").exists()


def test_a_base_that_has_changed_is_refused_but_not_one_that_is_sharded_anew(train, export):
    train("--lora", 2)
    tuned = llama()
    tuned.model.layers[0].mlp.up_proj.weight.data += 1e-5
    save_base(tuned)
    assert "trained on another model" in refusal(export())
    shutil.rmtree("base")
    save_base(llama(), max_shard_size="50KB")
    assert export()[0] == 0


def test_a_base_that_has_moved_is_found_by_the_cure(train, export, command):
    train("--lora", 2)
    Path("base").rename("moved")
    assert "fastfeed train --resume --out run --model NEW_PLACE" in refusal(export())
    assert command("train", "--resume", "--out", "run", "--model", "moved")[0] == 0
    assert export()[0] == 0
    assert_is_adapted(load("moved"))


def test_on_windows_a_folder_is_replaced_and_commands_have_its_quotes(train, export, monkeypatch):
    train()
    Path("my & model").mkdir()
    monkeypatch.delattr(Path, "is_mount")
    monkeypatch.setattr(notices, "sys", SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    status, out, _ = export("my & model")
    assert status == 0 and 'ollama create NAME -f "my & model/Modelfile"' in out


@pytest.mark.parametrize("options", [(), ("--lora", 2)], ids=["whole", "adapters"])
def test_only_one_model_is_in_memory_at_a_time(train, export, monkeypatch, options):
    train(*options)
    loaded, real = [], LlamaForCausalLM.from_pretrained

    def watched(*arguments, **options):
        assert not any(each() for each in loaded)
        model, report = real(*arguments, **options)
        loaded.append(weakref.ref(model.model.embed_tokens))
        return model, report

    monkeypatch.setattr(LlamaForCausalLM, "from_pretrained", watched)
    assert export()[::2] == (0, "") and len(loaded) == 3
