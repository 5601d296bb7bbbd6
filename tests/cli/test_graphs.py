"""The graphs of `fastfeed train`."""

import json

import pytest

from fastfeed.cli.train import command as training
from tests.support import runs
from tests.support.graph_runs import replays
from tests.support.oracles import error
from tests.support.runs import as_version, final_weights, interrupt_at

pytestmark = pytest.mark.model

train = runs.train
no_plot_or_sample = runs.no_plot_or_sample


@pytest.mark.slow
def test_a_run_replays_unasked_across_its_saves_and_ends_as_an_eager_one(train, tmp_path, gpu, monkeypatch):
    models, load = [], training.load_model
    monkeypatch.setattr(training, "load_model", lambda *given: models.append(load(*given)) or models[-1])
    options = "--steps", 6, "--eval-every", 1, "--accumulate", 2, "--batch-size", 1, "--device", gpu
    assert train(*options, "--no-graphs", out="eager")[0] == 0
    with monkeypatch.context() as patch:
        interrupt_at(patch, 3)
        assert train(*options)[0] == training.INTERRUPTED
    status, out, err = train(*options, "--resume")

    assert (status, err) == (0, "") and list(map(replays, models)) == [0, 4, 4]
    assert "CUDA graphs: 1 held, 4 of 6 training steps replayed" in out
    assert error(final_weights(tmp_path / "run"), final_weights(tmp_path / "eager")) < 2e-2


@pytest.mark.parametrize(
    ("version", "option", "choice"),
    [(6, "--no-graphs", False), (6, "--graphs", True), (5, "--no-graphs", None), (5, "--graphs", True)],
)
def test_a_run_keeps_its_choice_but_an_older_default_was_none(train, tmp_path, version, option, choice):
    assert train("--steps", 1, option)[0] == 0
    file = tmp_path / "run/run.json"
    as_version(tmp_path / "run", version)
    assert train("--steps", 2, "--resume")[0] == 0 and json.loads(file.read_text())["settings"]["graphs"] is choice


def test_graphs_that_cannot_take_effect_are_named(train, monkeypatch):
    status, _, err = train("--steps", 2, "--graphs")
    assert status == 0 and err.count("they need a CUDA GPU") == 1
    monkeypatch.setattr("fastfeed.cli.train.model._loss_follows_the_feed", lambda model: False)
    assert "--graphs has no effect" in train("--steps", 1, "--graphs", "--overwrite")[2]
