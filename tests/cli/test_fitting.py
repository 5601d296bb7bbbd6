"""`fastfeed train` fits a run to the memory: its plan, `--dry-run`, its refusals and its retries."""

import copy
import re
import shlex
import sys
import weakref

import pytest
import torch
from transformers import MistralConfig, PreTrainedModel

from bench import models
from fastfeed.cli.train import command as training
from fastfeed.cli.train import loop, memory
from tests.support import runs, toys
from tests.support.runs import TEXT, checkpoint, files, final_weights, interrupt_at, refusal, settings_of

pytestmark = pytest.mark.model

no_plot_or_sample = runs.no_plot_or_sample
train = runs.train
run = runs.run
resume = runs.resume


def plan_in(out):
    """Returns the last plan that was printed: (rows a batch, batches a step, whether it checkpoints)."""
    rows, batches, no = re.findall(r"plan: --batch-size (\d+) --accumulate (\d+) --(no-)?checkpointing", out)[-1]
    return int(rows), int(batches), not no


def peak_in(out):
    return float(re.search(r"predicted peak of (\S+) GB", out)[1])


@pytest.fixture
def on_config(command, tokenizer, tmp_path):
    """Runs the command on a folder with no weights, which it therefore cannot have read."""
    (tmp_path / "text.txt").write_text(TEXT * 50)

    def run(config, *options):
        config.save_pretrained(tmp_path / "model")
        tokenizer.save_pretrained(tmp_path / "model")
        usual = ("--model", tmp_path / "model", "--out", tmp_path / "run", "--device", "cpu")
        result = command("train", tmp_path / "text.txt", *usual, *options)
        assert not (tmp_path / "run").exists()
        return result

    return run


@pytest.fixture
def unset(command, tiny_model, tmp_path):
    """Runs for real, and leaves the batch size to the command."""
    (tmp_path / "text.txt").write_text(TEXT)
    usual = ("--model", tiny_model, "--seq-len", 16, "--device", "cpu")
    return lambda *options, out="run": command(
        "train", tmp_path / "text.txt", *usual, "--out", tmp_path / out, *options
    )


def run_out_of_memory(monkeypatch, when):
    """Makes each training batch fail for which when(model, rows) holds."""
    real = loop.batch_loss

    def batch_loss(model, forward, batch, items):
        if when(model, len(batch["input_ids"])):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(model, forward, batch, items)

    monkeypatch.setattr(loop, "batch_loss", batch_loss)


@pytest.mark.slow
def test_less_memory_gives_smaller_batches_and_then_checkpointing_with_the_same_step(on_config):
    plans = []
    for free in (80, 22, 8, 5.2, 4.5):
        status, out, _ = on_config(models.config(models.SMOLLM2), "--dry-run", "--seq-len", 2048, "--memory", free)
        assert status == 0 and peak_in(out) <= 0.9 * free and "32,768 tokens a step" in out and "\n2 steps" in out
        plans.append(plan_in(out))
    assert plans == [(16, 1, False), (8, 2, False), (2, 8, False), (1, 16, False), (4, 4, True)]


@pytest.mark.parametrize(
    ("options", "plan"),
    [
        ("", (4, 4, False)),
        ("--batch-size 12", (12, 1, True)),
        ("--accumulate 3", (16, 3, True)),
        ("--accumulate 3 --no-checkpointing", (4, 3, False)),
        ("--checkpointing", (16, 1, True)),
    ],
)
def test_what_the_user_set_is_kept(on_config, options, plan):
    status, out, _ = on_config(models.config(models.SMOLLM2), "--dry-run", "--memory", 5, *options.split())
    assert (status, plan_in(out)) == (0, plan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "cure"),
    [
        ("--memory 8", "--lora 16 --4bit"),
        ("--memory 24", "--lora 16"),
        ("--memory 8 --lora 8", "--4bit"),
        ("--memory 24 --lora 8 --fp8 --dry-run", "--no-fp8"),
        ("--memory 8 --lora 16 --4bit --batch-size 16 --no-checkpointing", "--batch-size"),
        ("--memory 8 --lora 16 --4bit --seq-len 16384", "--seq-len"),
        ("--memory 8 --seq-len 16384", "--lora 16 --4bit --seq-len"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_at_once_with_options_that_fit(on_config, options, cure):
    message = refusal(on_config(MistralConfig(), *options.split()))
    assert f"to make it fit, pass {cure}" in message
    for flags in message.partition("pass ")[2].split(", or "):
        assert on_config(MistralConfig(), *options.split(), *shlex.split(flags), "--dry-run")[0] == 0


def test_with_no_option_left_it_names_the_memory_that_would_do(on_config):
    options = ("--lora", 16, "--4bit", "--dry-run", "--memory")
    enough = re.search(r"smaller --model, or a device with (\S+) GB", refusal(on_config(MistralConfig(), *options, 2)))
    assert on_config(MistralConfig(), *options, enough[1])[0] == 0


def test_mistral_7b_in_4_bits_fits_8_gb_in_rows_of_2048(on_config):
    status, out, _ = on_config(MistralConfig(), "--lora", 16, "--4bit", "--memory", 8, "--seq-len", 2048, "--dry-run")
    assert status == 0 and 5 < peak_in(out) < 8 and "weights 4.29 GB" in out


def test_a_run_that_may_just_fit_gets_a_note_and_is_not_refused(on_config):
    status, _, err = on_config(MistralConfig(), "--lora", 16, "--4bit", "--memory", 7, "--seq-len", 4096, "--dry-run")
    assert status == 0 and err.startswith("note: the run needs up to") and "pass --seq-len 2048" in err


@pytest.mark.parametrize("size", ["0", "nan", "1e300"])
def test_memory_must_be_a_size(train, size):
    assert "is no size" in refusal(train("--memory", size))


def test_a_dry_run_names_tokens_that_the_model_lacks_and_still_plans(on_config):
    status, out, err = on_config(models.config(models.GPT2, vocab_size=100), "--dry-run")
    assert status == 0 and "steps" in out and "outside the model's vocabulary (size 100)" in err


def test_without_memory_the_devices_own_counts(train, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)
    assert "and 1e-06 GB is free" in refusal(train())


@pytest.mark.slow
@pytest.mark.parametrize("options", [("--epochs", 3, "--accumulate", 4), ("--memory", 1)])
def test_a_dry_run_counts_the_steps_of_the_real_one(unset, tmp_path, options):
    status, out, _ = unset(*options, "--dry-run")
    assert status == 0 and not (tmp_path / "run").exists()
    assert plan_in(unset(*options, "--patience", 0)[1]) == plan_in(out)
    assert out.endswith(f"\n{checkpoint(tmp_path / 'run')['history']['step']} steps\n")


@pytest.mark.slow
def test_a_dry_run_leaves_a_run_as_it_is_and_counts_on_from_its_checkpoint(train, resume, tmp_path, monkeypatch):
    folder = tmp_path / "run"
    interrupt_at(monkeypatch, 5)
    train("--epochs", 2, "--patience", 0)
    before = files(folder), folder.stat().st_mtime_ns
    assert train("--dry-run")[0] == train("--dry-run", "--overwrite")[0] == 0
    out = resume(folder, "--batch-size", 8, "--dry-run")[1]
    assert (files(folder), folder.stat().st_mtime_ns) == before
    resume(folder, "--batch-size", 8)
    assert f"\n{checkpoint(folder)['history']['step']} steps, of which 5 are done" in out


@pytest.mark.slow
def test_a_resumed_run_keeps_its_plan_and_is_not_refused_on_a_prediction(run, resume, monkeypatch):
    assert plan_in(resume(run, "--checkpointing", "--steps", 7)[1]) == (4, 1, True)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 1000)
    status, out, err = resume(run, "--steps", 8)
    assert (status, plan_in(out)) == (0, (4, 1, True)) and err.startswith("note: the run needs") and "--lora" not in err


@pytest.mark.slow
def test_out_of_memory_starts_again_smaller_and_ends_as_that_plan_does(unset, tmp_path, monkeypatch):
    assert unset("--steps", 3, "--batch-size", 1, "--accumulate", 4, "--checkpointing", out="direct")[0] == 0
    loaded, load = [], training.load_model

    def load_model(*given):
        assert not any(earlier() for earlier in loaded), "the failed start still holds its model"
        model = load(*given)
        loaded.append(weakref.ref(model))
        return model

    monkeypatch.setattr(training, "load_model", load_model)
    run_out_of_memory(monkeypatch, lambda model, rows: rows > 1 or not model.is_gradient_checkpointing)
    status, out, err = unset("--steps", 3)
    assert (status, plan_in(out)) == (0, (1, 4, True)) and "starts again with --batch-size 2 --accumulate 2" in err
    assert torch.equal(final_weights(tmp_path / "run"), final_weights(tmp_path / "direct"))
    assert settings_of(tmp_path / "run") == settings_of(tmp_path / "direct")


@pytest.mark.slow
def test_a_retry_keeps_the_users_batch_size_and_its_advice_works(train, monkeypatch):
    run_out_of_memory(monkeypatch, lambda model, rows: rows > 2)
    status, _, err = train("--steps", 2)
    assert status == 1 and "starts again with --batch-size 4 --accumulate 1 --checkpointing" in err
    again, flags = re.search(r"run it again with (\S+), and pass (.*)", err).groups()
    assert train("--steps", 2, again, *flags.split())[0] == 0


@pytest.mark.slow
def test_a_run_with_a_save_is_not_started_again(unset, resume, tmp_path, monkeypatch):
    run_out_of_memory(monkeypatch, lambda model, rows: rows > 2 and (tmp_path / "run/checkpoint.pt").exists())
    message = refusal(unset("--steps", 4, "--eval-every", 2))
    flags = re.search(r"again with --resume, and pass (.*)", message)[1]
    assert "resuming after step 2 of 4" in resume(tmp_path / "run", *flags.split())[1]


def test_at_one_row_the_advice_is_no_smaller_batch(train, monkeypatch):
    run_out_of_memory(monkeypatch, lambda model, rows: True)
    advice = refusal(train("--batch-size", 1, "--checkpointing")).partition(";")[2]
    assert "--batch-size" not in advice and "lower --seq-len" in advice and "--lora 16" in advice


@pytest.mark.parametrize(("options", "cure"), [((), "pass --lora 16, or"), (("--lora", 2), "; pass --4bit, or")])
@pytest.mark.parametrize("method", ["to", "from_pretrained"])
def test_weights_that_do_not_fit_get_advice_on_weights(train, monkeypatch, method, options, cure):
    def full(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(PreTrainedModel, method, full)
    message = refusal(train(*options))
    assert cure in message and "--batch-size" not in message


def test_checkpointing_that_cannot_take_effect_is_named(on_config, monkeypatch):
    model = toys.toy("LlamaForCausalLM", vocab_size=257)
    monkeypatch.setattr(type(model), "supports_gradient_checkpointing", False)
    _, out, err = on_config(model.config, "--checkpointing", "--seq-len", 16, "--dry-run")
    assert "--checkpointing has no effect" in err and plan_in(out) == (4, 1, False)


@pytest.mark.slow
@pytest.mark.parametrize(("widest", "stays_on_host"), [(5, False), (10**6, True)])
def test_data_gets_only_the_room_that_a_step_leaves(train, gpu, monkeypatch, widest, stays_on_host):
    monkeypatch.setattr(training, "WIDEST_TOKEN", widest)
    monkeypatch.setattr(loop, "train", lambda *_: sys.exit(0))  # the feed has been described by then
    status, out, _ = train("--batch-size", 1, "--device", gpu, "--memory", 0.5)
    assert status == 0 and ("host" in out) == stays_on_host


@pytest.mark.slow
def test_the_plan_counts_the_adapters_of_experts_and_says_that_they_stay_unquantized(on_config):
    model = toys.toy("Qwen3MoeForCausalLM", vocab_size=257)
    trained = runs.add_adapters(copy.deepcopy(model), 4).get_nb_trainable_parameters()[0]
    assert 4 * memory.ModelSizes(model.config).adapter_weights == trained
    status, _, err = on_config(model.config, "--lora", 4, "--4bit", "--seq-len", 16, "--dry-run")
    assert status == 0 and "--4bit leaves the experts unquantized" in err


@pytest.mark.slow
def test_a_refusal_names_a_lower_rank_and_the_least_memory_that_would_do(on_config):
    options = ("--4bit", "--dry-run", "--memory")
    assert "pass --lora 16" in refusal(on_config(MistralConfig(), "--lora", 512, *options, 8))
    large = ("--lora", 16, "--batch-size", 16, "--no-checkpointing")
    least = re.search(r"device with (\S+) GB free and (.*)", refusal(on_config(MistralConfig(), *large, *options, 2)))
    assert (
        float(least[1]) < 8 and on_config(MistralConfig(), "--lora", 16, *least[2].split(), *options, least[1])[0] == 0
    )


def test_a_real_run_on_a_cpu_says_that_memory_plans_for_a_gpu(train):
    status, _, err = train("--steps", 1, "--memory", 8)
    assert status == 0 and "a GPU's default batch and plan" in err
