"""Every script in examples/, and every Python block in the README and docs/."""

import re
import runpy
import shutil
import subprocess
import sys

import pytest
import torch

import fastfeed
from tests.support.pages import PAGES
from tests.support.processes import ROOT, environment, python

pytestmark = [pytest.mark.slow, pytest.mark.pretrained, pytest.mark.filterwarnings("ignore")]

SCRIPTS = sorted({path.name for path in (ROOT / "examples").glob("*.py")} - {"dpo.py", "manual.py", "with_ray.py"})


def assert_it_learnt(output):
    losses = re.findall(r"loss ([\d.]+) -> ([\d.]+)", output)
    assert losses and all(float(after) < float(before) for before, after in losses), output[-3000:]


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_learns(name, tmp_path, monkeypatch, capsys):
    for library in ("accelerate", "lightning", "datasets"):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert_it_learnt(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["with_accelerate.py", "with_lightning.py", "with_torchrun.py"])
def test_an_example_that_counts_targets_survives_steps_with_none(name, tmp_path, monkeypatch, capsys):
    for library in ("accelerate", "lightning"):
        pytest.importorskip(library)
    table = {"input_ids": [[1, 2, 3]] * 17, "labels": [[-100] * 3] * 16 + [[1, 2, 3]]}
    feed = fastfeed.FastFeed(table, 4, shuffle=False)
    monkeypatch.setattr(fastfeed, "FastFeed", lambda *arguments, **options: feed)
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert "loss 0.000 -> " in capsys.readouterr().out
    assert all(torch.isfinite(weight).all() for weight in (names.get("model") or names["module"]).parameters())


def test_pretraining_gives_the_same_run_when_it_is_resumed_on_two_ranks(tmp_path):
    script = ROOT / "examples/pretrain.py"
    for name in ("alone", "resumed"):
        (tmp_path / name).mkdir()
    alone = python(script, 12, cwd=tmp_path / "alone")
    python(script, 5, cwd=tmp_path / "resumed")
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    resumed = python(*launch, script, 12, cwd=tmp_path / "resumed", GLOO_SOCKET_IFNAME="lo")
    losses = [torch.stack(torch.load(tmp_path / name / "runs/pretrain.pt")["losses"]) for name in ("alone", "resumed")]
    assert "on 2 ranks" in resumed and torch.allclose(*losses, rtol=1e-4)
    rows = [re.findall(r"^  (?:prose|code) \d+: .*", output, re.MULTILINE) for output in (alone, resumed)]
    assert len(rows[0]) == 16 and rows[0] == rows[1]


def test_the_ray_example_shards_and_learns(tmp_path):
    """Ray listens on every interface and looks for a cloud around it, so it gets a network with only loopback."""
    pytest.importorskip("ray.train")
    alone = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and ip, to run in a network namespace")
    settings = environment(RAY_USAGE_STATS_ENABLED=0, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, GLOO_SOCKET_IFNAME="lo")
    command = [*alone, sys.executable, ROOT / "examples/with_ray.py"]
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and "on 2 ranks" in done.stdout, done.stderr[-3000:]
    assert_it_learnt(done.stdout)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda p: p.name
)
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # or TRL would report its runs to the hub
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)


def test_the_examples_use_only_public_names():
    public = {*fastfeed.__all__, "loader", "Trainer", "Seq2SeqTrainer"}
    for path in (ROOT / "examples").glob("*.py"):
        imports = re.findall(r"^from fastfeed\S* import (.*)", path.read_text("utf-8"), re.MULTILINE)
        assert {name for names in imports for name in names.split(", ")} <= public, path.name


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in fastfeed.__all__ if f"{name}(" not in reference] == []
