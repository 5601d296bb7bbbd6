"""The options that shape a run: which layers get adapters and how, the optimizer's, and `--config`."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from fastfeed.cli import lora
from fastfeed.cli.settings import Settings
from fastfeed.cli.train import loop
from fastfeed.models.linear import fp8
from tests.support import runs, toys
from tests.support.runs import as_version, checkpoint, interrupt_at, refusal, settings_of

pytestmark = pytest.mark.model

no_plot_or_sample = runs.no_plot_or_sample
train = runs.train
resume = runs.resume

ATTENTION = {f"self_attn.{letter}_proj" for letter in "qkvo"}
MLP = {"gate_proj", "up_proj", "down_proj"}
EXPERTS = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


def within(owner, names):
    return {f"{owner}.{name}" for name in names}


def changed_by_adapters(name, **settings):
    """Names the weights that merging changes, from within a decoder layer on. Any other keeps its whole name."""
    model = toys.toy(name)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    config = lora.config_for(model, Settings(lora=2, **settings))
    config.init_lora_weights = False
    after = lora.add(model, config).merge_and_unload().state_dict()
    changed = [name.removesuffix(".weight") for name in before if not torch.equal(before[name], after[name])]
    return {name if "vision" in name else name.partition("layers.")[2][2:] or name for name in changed}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen3MoeForCausalLM", ATTENTION | EXPERTS),
        ("Qwen2MoeForCausalLM", ATTENTION | EXPERTS | within("mlp.shared_expert", MLP)),
        ("PhimoeForCausalLM", ATTENTION | EXPERTS),
        ("Gemma3ForConditionalGeneration", ATTENTION | within("mlp", MLP)),
        ("FalconH1ForCausalLM", ATTENTION | within("feed_forward", MLP) | {"mamba.in_proj"}),
    ],
)
def test_lora_adapts_the_language_models_matrices_and_no_router_tower_or_state_space_output(name, expected):
    assert changed_by_adapters(name) == expected


@pytest.mark.parametrize(
    ("name", "targets", "expected"),
    [
        ("Gemma3ForConditionalGeneration", ["q_proj", "v_proj"], {"self_attn.q_proj", "self_attn.v_proj"}),
        ("Qwen3MoeForCausalLM", ["o_proj"], {"self_attn.o_proj"}),
        ("Qwen3MoeForCausalLM", sorted(MLP), EXPERTS),
        ("LlamaForCausalLM", ["lm_head", "mlp.up_proj"], {"lm_head", "mlp.up_proj"}),
    ],
)
def test_lora_targets_choose_the_layers(name, targets, expected):
    assert changed_by_adapters(name, lora_targets=targets) == expected


@pytest.mark.parametrize("name", ["Qwen2MoeForCausalLM", "JetMoeForCausalLM", "LagunaForCausalLM"])
def test_every_adapter_that_is_saved_loads_again(tmp_path, name):
    config, ids = lora.config_for(toys.toy(name), Settings(lora=2)), torch.arange(3, 15)[None]
    config.init_lora_weights = False
    adapted = lora.add(toys.toy(name), config)
    adapted.save_pretrained(tmp_path)
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(toys.toy(name), tmp_path)(ids).logits, adapted(ids).logits
    )


def test_dropout_on_experts_is_refused_with_a_cure_that_works():
    with pytest.raises(ValueError, match="name only other layers with --lora-targets"):
        changed_by_adapters("Qwen3MoeForCausalLM", lora_dropout=0.1)
    assert changed_by_adapters("Qwen3MoeForCausalLM", lora_dropout=0.1, lora_targets=["q_proj"])


@pytest.mark.slow
def test_the_adapters_dials_reach_peft_and_a_resume_keeps_them(train, resume, tmp_path, monkeypatch):
    dials = ("--lora", 2, "--lora-targets", "c_attn,c_fc", "--lora-alpha", 3, "--lora-dropout", 0.25, "--steps", 4)
    assert train(*dials, out="whole")[0] == 0
    config = peft.PeftConfig.from_pretrained(tmp_path / "whole")
    assert (config.target_modules, config.lora_alpha, config.lora_dropout) == ({"c_attn", "c_fc"}, 3, 0.25)
    interrupt_at(monkeypatch, 2)
    assert train(*dials)[0] == 130
    assert "leave --lora-alpha out" in refusal(resume(tmp_path / "run", "--lora-alpha", 4))
    assert train(*dials, "--resume")[0] == 0
    torch.testing.assert_close(*(checkpoint(tmp_path / name)["model"] for name in ("run", "whole")), rtol=0, atol=0)


@pytest.mark.slow
def test_an_older_run_that_adapted_its_router_resumes_with_it(train, resume, tokenizer, tmp_path, monkeypatch):
    toys.toy("Qwen3MoeForCausalLM", vocab_size=257).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(
            lora, "config_for", lambda *_: peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear")
        )
        assert train("--model", tmp_path / "model", "--lora", 2, "--steps", 1)[0] == 0
    as_version(tmp_path / "run", 7)
    assert resume(tmp_path / "run", "--steps", 2)[::2] == (0, "")
    assert any(".mlp.gate." in name for name in load_file(tmp_path / "run/adapter_model.safetensors"))


def test_weight_decay_shrinks_the_matrices_alone_and_a_resume_may_change_it(train, resume, tiny_model, tmp_path):
    for decay in (0, 5):
        assert train("--steps", 1, "--weight-decay", decay, out=str(decay))[0] == 0
    plain, decayed = (checkpoint(tmp_path / name)["model"] for name in "05")
    for name, first in AutoModelForCausalLM.from_pretrained(tiny_model).named_parameters():
        torch.testing.assert_close(plain[name] - decayed[name], 0.01 * 5 * first * (first.ndim > 1))
    assert resume(tmp_path / "5", "--steps", 2, "--weight-decay", 0.5)[0] == 0
    assert [group["weight_decay"] for group in checkpoint(tmp_path / "5")["optimizer"]["param_groups"]] == [0.5, 0]


@pytest.mark.parametrize(("warmup", "first"), [(0, [1]), (3, [1 / 3, 2 / 3, 1]), (0.5, [0.5, 1])])
def test_warmup_is_in_steps_or_a_share_of_the_run(train, monkeypatch, warmup, first):
    rates, step = [], loop.AdamW.step
    monkeypatch.setattr(loop.AdamW, "step", lambda self: rates.append(self.param_groups[0]["lr"] / 0.01) or step(self))
    assert train("--steps", 4, "--warmup", warmup)[0] == 0
    assert rates[: len(first)] == pytest.approx(first)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lora-alpha", 8], "--lora-alpha is for adapters; add --lora 16"),
        (["--fp8"], "add --lora 16"),
        (["--fp8", "--lora", 2, "--4bit"], "neither on quantized weights"),
        (["--fp8", "--lora", 2], "8.9 or more, which cpu lacks; pass --no-fp8"),
        (["--lora", 2, "--lora-alpha", 0], "more than 0"),
        (["--lora", 2, "--lora-dropout", 1], "below 1"),
        (["--lora", 2, "--lora-targets", "c_attn q_proj"], "q_proj is no layer .* it has c_attn, c_fc, c_proj"),
    ],
)
def test_a_dial_that_cannot_take_effect_is_refused(train, tmp_path, options, message):
    assert re.search(message, refusal(train(*options))) and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_fp8_runs_the_steps_but_no_validation_and_a_resume_may_leave_it(train, resume, gpu, tmp_path, monkeypatch):
    if not fp8.suits(gpu):
        pytest.skip("this GPU has no fp8")
    monkeypatch.setattr(fp8, "LEAST_RATIO", 0)
    directions, multiply = [], fp8.multiply
    monkeypatch.setattr(fp8, "multiply", lambda *given: directions.append(given[-1]) or multiply(*given))
    options = ("--lora", 2, "--steps", 1, "--batch-size", 2, "--device", gpu)
    assert train(*options, out="bf16")[0] == 0 and not directions
    assert train(*options, "--fp8")[::2] == (0, "") and set(directions) == {True, False}
    rough, exact = (dict(checkpoint(tmp_path / name)["history"]["validation"]) for name in ("run", "bf16"))
    assert rough == pytest.approx(exact, rel=0.02) and rough[0] == exact[0] and rough[1] != exact[1]
    assert "pass --no-fp8" in refusal(resume(tmp_path / "run", "--steps", 2))
    assert resume(tmp_path / "run", "--steps", 2, "--no-fp8")[::2] == resume(tmp_path / "run")[::2] == (0, "")


@pytest.fixture
def configured(train, command, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(text, *flags):
        usual = f"data = 'text.txt'\nmodel = {json.dumps(str(tiny_model))}\ndevice = 'cpu'\nout = 'run'\n"
        Path("job.toml").write_text(usual + text, encoding="utf-8-sig")
        return command("train", *flags, "--config", "job.toml")

    return run


def test_a_config_file_gives_the_run_of_the_same_flags(configured, train, tmp_path):
    text = "seq-len = 16\nbatch_size = 4\nlr = 1e-2\nsteps = 1\npack = false\nlora = 2\nlora-targets = ['c_fc']\n"
    assert configured(text + "4bit = false\nvalidation = ['text.txt']\n")[0] == 0
    flags = ("--steps", 1, "--no-pack", "--lora", 2, "--lora-targets", "c_fc", "--validation", "text.txt")
    assert train(*flags, out="flags")[0] == 0
    assert settings_of(tmp_path / "run") == settings_of(tmp_path / "flags")


def test_flags_win_over_a_config_file(configured, tmp_path):
    text = "seq-len = 16\nbatch-size = 2\nsteps = 500\npack = false\noverwrite = true\n"
    assert configured(text, "--batch-size", 64, "--pack", "--epochs", 1)[0] == 0
    settings = settings_of(tmp_path / "run")
    assert [settings[name] for name in ("seq_len", "batch_size", "pack", "steps")] == [16, 64, True, None]
    assert "resuming after step" in configured(text, "--resume", "--steps", 3)[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lora_aplha = 8", "unknown key 'lora_aplha'; did you mean lora-alpha?"),
        ("[optimizer]\nlr = 1", "unknown key 'optimizer'"),
        ("steps = 1.5", "Invalid value for '--steps'"),
        ("steps = 0", "--steps"),
        ("steps = [1]", "give one value"),
        ("seq-len = 8\nseq_len = 9", "two spellings"),
        ("steps: 1", "cannot read --config job.toml"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(configured, text, message):
    status, _, err = configured(text)
    assert status and message in err and err.count("\n") == 1
