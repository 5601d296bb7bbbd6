"""Run every script in examples/."""

import re
import runpy
import sys
from unittest.mock import MagicMock

import pytest
import torch

import fastfeed
from tests.support.processes import ROOT, python

pytestmark = pytest.mark.slow

WITH_THEIR_OWN_TEST = {"dpo.py", "manual.py", "pretrain.py", "with_ray.py"}
SCRIPTS = sorted({path.name for path in (ROOT / "examples").glob("*.py")} - WITH_THEIR_OWN_TEST)


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs a script in this process and in an empty folder, and returns its globals."""
    for library in ("accelerate", "lightning", "datasets"):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        return runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return run


def assert_it_learnt(output):
    losses = re.findall(r"loss ([\d.]+) -> ([\d.]+)", output)
    assert losses and all(float(after) < float(before) for before, after in losses), output[-3000:]


@pytest.mark.pretrained
@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_learns(name, run_example, capsys):
    run_example(name)
    assert_it_learnt(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["with_accelerate.py", "with_lightning.py", "with_torchrun.py"])
def test_an_example_that_counts_targets_survives_steps_with_none(name, run_example, monkeypatch, capsys):
    table = {"input_ids": [[1, 2, 3]] * 17, "labels": [[-100] * 3] * 16 + [[1, 2, 3]]}
    feed = fastfeed.FastFeed(table, 4, shuffle=False)
    monkeypatch.setattr(fastfeed, "FastFeed", lambda *arguments, **options: feed)
    names = run_example(name)
    assert "loss 0.000 -> " in capsys.readouterr().out
    assert all(torch.isfinite(weight).all() for weight in (names.get("model") or names["module"]).parameters())


def test_pretraining_gives_the_same_run_when_it_is_resumed_on_two_ranks(run_example, tmp_path, capsys):
    checkpoint = tmp_path / "runs/pretrain.pt"
    expected = run_example("pretrain.py", "12")["losses"]
    alone = capsys.readouterr().out
    assert_it_learnt(alone)
    checkpoint.unlink()
    run_example("pretrain.py", "5")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    resumed = python(*launch, ROOT / "examples/pretrain.py", 12, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")
    actual = torch.load(checkpoint)["losses"]
    assert "on 2 ranks" in resumed and torch.allclose(torch.stack(actual), torch.stack(expected), rtol=1e-4)
    rows = [re.findall(r"^  (?:prose|code) \d+: .*", output, re.MULTILINE) for output in (alone, resumed)]
    assert len(rows[0]) == 16 and rows[0] == rows[1]


def test_the_ray_examples_loop_learns_on_one_mock_worker(run_example, monkeypatch, capsys):
    """A real Ray starts a cluster, listens on every interface and looks for a cloud around it."""
    ray = MagicMock()
    ray.train.torch.get_device.return_value = torch.device("cpu")
    ray.train.torch.prepare_model = lambda model: model
    for name in ("ray", "ray.train", "ray.train.torch"):
        monkeypatch.setitem(sys.modules, name, ray)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor: None)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 1)
    ray.train.torch.TorchTrainer = lambda loop, **options: MagicMock(fit=loop)
    run_example("with_ray.py")
    assert_it_learnt(capsys.readouterr().out)


def test_the_examples_use_only_public_names():
    public = {*fastfeed.__all__, "loader", "Trainer", "Seq2SeqTrainer"}
    for path in (ROOT / "examples").glob("*.py"):
        imports = re.findall(r"^from fastfeed\S* import (.*)", path.read_text("utf-8"), re.MULTILINE)
        assert {name for names in imports for name in names.split(", ")} <= public, path.name
