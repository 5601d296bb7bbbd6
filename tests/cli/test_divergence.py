"""A run that diverges never replaces a good model or checkpoint."""

import shutil
import signal

import pytest
from transformers import AutoModelForCausalLM

from fastfeed.cli.train import loop
from tests.support import runs
from tests.support.runs import RUINS, SIX_STEPS, after_step, checkpoint, files, interrupt_at, refusal, saved

pytestmark = [pytest.mark.model, pytest.mark.slow]

no_plot_or_sample = runs.no_plot_or_sample
train = runs.train
run = runs.run
resume = runs.resume


@pytest.mark.parametrize(
    ("ruin", "stop"),
    [*((ruin, "the last step") for ruin in RUINS), ("nan", signal.SIGINT), ("huge", signal.SIGTERM)],
)
def test_a_model_that_diverged_just_before_a_stop_is_not_saved(run, resume, monkeypatch, ruin, stop):
    before = saved(run)
    after_step(monkeypatch, 1, RUINS[ruin])
    if stop != "the last step":
        interrupt_at(monkeypatch, 1, stop)
    status, out, err = resume(run, "--steps", 7 if stop == "the last step" else 8)
    assert saved(run) == before and "stopped and saved" not in out
    assert "step 6 is kept, so resume with a lower --lr" in err and err.count("\n") == 1
    assert status == (1 if ruin != "huge" else 0 if stop == "the last step" else 130)
    assert resume(run, "--lr", 0.001)[0] == 0 and checkpoint(run)["history"]["step"] > 6


@pytest.mark.parametrize("lr", [3, 1e30])
def test_a_resume_with_too_high_a_rate_loses_nothing(run, resume, lr):
    before = saved(run)
    err = resume(run, "--steps", 30, "--lr", lr)[2]
    assert saved(run) == before and "lower --lr" in err and err.count("\n") == 1


@pytest.mark.parametrize("lr", [100, 1e30])
def test_a_run_that_diverges_at_once_exports_nothing_and_can_be_resumed(train, resume, tmp_path, lr):
    assert "nothing was saved, so resume with a lower --lr" in refusal(train(*SIX_STEPS, "--lr", lr))
    assert list(files(tmp_path / "run")) == ["run.json"]
    assert resume(tmp_path / "run", "--lr", 0.01)[0] == 0


def test_a_model_that_is_broken_before_training_is_named(train, tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model).requires_grad_(False)
    RUINS["nan"](model)
    model.save_pretrained(shutil.copytree(tiny_model, tmp_path / "broken"))
    assert "pass another --model" in refusal(train("--model", tmp_path / "broken"))
    assert train("--steps", 1, "--resume")[0] == 0


def test_overfitting_is_not_divergence(train, tmp_path, monkeypatch):
    losses = iter([5.6, 5.0, 9.0, 4.0])  # three validations, and then the batches that were trained on
    monkeypatch.setattr(loop, "mean_loss", lambda *_: next(losses))
    status, _, err = train("--steps", 2, "--eval-every", 1)
    assert (status, err) == (0, "") and checkpoint(tmp_path / "run")["history"]["step"] == 2


def test_a_run_that_recovers_is_saved_again(train, tmp_path, monkeypatch):
    after_step(monkeypatch, 4, lambda model: model.transformer.ln_f.weight.mul_(-1e4))
    after_step(monkeypatch, 5, lambda model: model.transformer.ln_f.weight.div_(-1e4))
    status, out, err = train(*SIX_STEPS, "--lr", 1e-4)
    assert (status, err) == (0, "") and "step 4: not saved" in out
    assert checkpoint(tmp_path / "run")["history"]["step"] == 6


def test_a_model_that_is_newer_than_the_checkpoint_is_not_replaced_by_a_worse_one(run, resume):
    older = (run / "checkpoint.pt").read_bytes()
    assert resume(run, "--steps", 12)[0] == 0
    (run / "checkpoint.pt").write_bytes(older)
    best = files(run, "model.safetensors")
    status, out, _ = resume(run, "--lr", 1e-3, "--batch-size", 2)
    assert status == 0 and "the best model" in out and files(run, "model.safetensors") == best


def test_the_model_of_an_early_ctrl_c_is_not_replaced_by_a_worse_one(train, resume, tmp_path, monkeypatch):
    interrupt_at(monkeypatch, 3)
    assert train("--steps", 4)[0] == 130
    best = files(tmp_path / "run", "model.safetensors")
    after_step(monkeypatch, 1, lambda model: model.transformer.ln_f.weight.mul_(0.5))
    assert resume(tmp_path / "run")[0] == 0 and files(tmp_path / "run", "model.safetensors") == best


def test_a_step_whose_gradient_is_not_finite_is_skipped_and_named(train, monkeypatch):
    losses, batch_loss = [], loop.batch_loss

    def spoiling_the_first(*given):
        losses.append(batch_loss(*given))
        losses[-1].register_hook(lambda gradient: gradient * (float("nan") if len(losses) == 1 else 1))
        return losses[-1]

    monkeypatch.setattr(loop, "batch_loss", spoiling_the_first)
    status, _, err = train("--steps", 3)
    assert status == 0 and err.count("skipped that step") == 1
