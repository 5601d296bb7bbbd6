"""What `fastfeed train` reports of a run: its losses, its speed, and `--tensorboard`."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from fastfeed.cli.train import loop, report
from tests.support import runs, toys
from tests.support.oracles import error
from tests.support.runs import SIX_STEPS, checkpoint, final_weights, interrupt_at, refusal

pytestmark = pytest.mark.model

no_plot_or_sample = runs.no_plot_or_sample
train = runs.train
resume = runs.resume


def curves(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {name: {each.step: each.value for each in events.Scalars(name)} for name in events.Tags()["scalars"]}


@pytest.mark.slow
def test_tensorboard_gets_the_curves_of_a_resumed_run_and_none_of_an_overwritten_one(
    train, resume, tmp_path, monkeypatch
):
    folder = tmp_path / "run"
    interrupt_at(monkeypatch, 3)
    train(*SIX_STEPS, "--tensorboard")
    assert resume(folder)[0] == 0
    written, history = curves(folder), checkpoint(folder)["history"]
    for name in ("training", "validation"):
        assert written[f"loss/{name}"] == pytest.approx(dict(history[name]))
    assert written["learning_rate"] == pytest.approx({n: loop.learning_rate(n - 1, 6, 0.01, 0.05) for n in (2, 4, 6)})
    assert list(written["tokens_per_second"]) == [2, 4, 6] and min(written["tokens_per_second"].values()) > 0

    train("--steps", 1, "--tensorboard", "--overwrite")
    assert list(curves(folder)["loss/validation"]) == [0, 1] and len(list(folder.glob("events.*"))) == 1
    train("--steps", 1, "--overwrite")
    assert not list(folder.glob("events.*"))


def test_a_missing_tensorboard_is_one_line(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install tensorboard" in refusal(train("--tensorboard")) and not (tmp_path / "run").exists()


def test_the_speed_counts_the_tokens_served_with_prompts_and_without_padding(train, tokenizer, tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "Why is that?", "completion": "So"}] * 60))
    inputs = len(tokenizer("Why is that?So")["input_ids"])  # the end of text is only a target
    served, log = [], report.Display.log
    monkeypatch.setattr(report.Display, "log", lambda *given: served.append(given[-1]) or log(*given))
    assert train("--steps", 4, "--eval-every", 2, "--accumulate", 3, "--no-pack", data="a.json")[0] == 0
    assert served == [2 * 3 * 4 * inputs] * 2


def test_the_speed_leaves_out_the_time_of_validations(train, monkeypatch):
    clock, advance, validate = [0], report.Display.advance, loop.mean_loss
    monkeypatch.setattr(report, "time", SimpleNamespace(monotonic=lambda: sum(clock)))
    monkeypatch.setattr(report.Display, "advance", lambda display: clock.append(1) or advance(display))
    monkeypatch.setattr(loop, "mean_loss", lambda *given: clock.append(100) or validate(*given))
    speeds = re.findall(r"(\d+) tokens/s", train("--steps", 4, "--eval-every", 2)[1])
    assert list(map(int, speeds)) == pytest.approx([4 * 16] * 2, rel=0.2)


@pytest.mark.slow
def test_a_routers_loss_counts_once_a_step_and_not_in_a_validation(train, tokenizer, tmp_path):
    """All rows are the same, so that the router's loss is too, for any batch of them."""
    row = torch.arange(10, 27)
    torch.save(row.repeat(40, 1)[:, :16], tmp_path / "a.pt")
    model = toys.toy("MixtralForCausalLM", vocab_size=257, output_router_logits=True, router_aux_loss_coef=1.0)
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    unmodified = model(input_ids=row[None, :16], labels=row[None, :16])
    for rows, batches in ((8, 1), (1, 8)):
        options = ("--model", tmp_path / "model", "--batch-size", rows, "--accumulate", batches, "--steps", 1)
        assert train(*options, data="a.pt", out=f"by {rows}")[0] == 0
        history = checkpoint(tmp_path / f"by {rows}")["history"]
        assert history["training"][0][1] == pytest.approx(unmodified.loss.item(), abs=1e-3)
        assert history["validation"][0][1] == pytest.approx((unmodified.loss - unmodified.aux_loss).item(), abs=1e-3)
    assert error(final_weights(tmp_path / "by 1"), final_weights(tmp_path / "by 8")) < 1e-2
