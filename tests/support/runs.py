"""Fixtures and helpers for tests of what `fastfeed train` leaves in its folder."""

import json
import shutil
import signal

import pytest
import torch

from fastfeed.cli import chat, lora
from fastfeed.cli.settings import Settings
from fastfeed.cli.train import loop, report
from fastfeed.migrations.runs import ADDED_SETTINGS
from tests.support.releases import FIRST

TEXT = " ".join(f"Line {number % 7} says hello." for number in range(40))
SIX_STEPS = ("--steps", 6, "--eval-every", 2)


@pytest.fixture(autouse=True)
def no_plot_or_sample(monkeypatch):
    """The plot and the sample would take most of a tiny run's time."""
    monkeypatch.setattr(report, "plot", lambda history, path: path.write_text(str(history)))
    monkeypatch.setattr(chat, "SAMPLE_TOKENS", 1)


@pytest.fixture
def train(command, tiny_model, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)

    def run(*options, out="run", data="text.txt"):
        usual = ("--model", tiny_model, "--seq-len", 16, "--batch-size", 4, "--lr", 0.01, "--device", "cpu")
        return command("train", *([tmp_path / data] if data else []), *usual, "--out", tmp_path / out, *options)

    return run


_finished = {}  # the files of the run in `run`, which is trained once


@pytest.fixture
def run(train, tmp_path):
    """The folder of a finished run."""
    folder, place = tmp_path / "run", json.dumps(str(tmp_path / "text.txt")).encode()
    if not _finished:
        assert train(*SIX_STEPS)[0] == 0
        _finished.update(files(folder))
        _finished["run.json"] = _finished["run.json"].replace(place, b"DATA")
    folder.mkdir(exist_ok=True)
    for name, content in _finished.items():
        (folder / name).write_bytes(content.replace(b"DATA", place) if name == "run.json" else content)
    return folder


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The folder of a released run that stopped after step 3 of 6."""
    monkeypatch.chdir(shutil.copytree(FIRST, tmp_path / "copy"))
    return tmp_path / "copy/run"


@pytest.fixture
def resume(command):
    return lambda folder, *options: command("train", "--resume", "--out", folder, "--device", "cpu", *options)


@pytest.fixture
def trains_on(train, tmp_path):
    """Follows the cure for a run that cannot be resumed, and checks that it starts where the best model stands."""

    def follow(folder, message):
        assert f"--model {folder} and another --out" in message
        status, _, _ = train("--steps", 1, "--model", folder, out="next")
        start = checkpoint(tmp_path / "next")["history"]["validation"][0][1]
        return status == 0 and start < 5

    return follow


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", map_location="cpu")


def settings_of(folder):
    return json.loads((folder / "run.json").read_text())["settings"]


def as_version(folder, version):
    """Rewrites run.json without the settings that came later."""
    later = [name for number, added in ADDED_SETTINGS.items() if number > version for name in added]
    kept = {name: value for name, value in settings_of(folder).items() if name not in later}
    if version < 7:
        del kept["splits_fitting_chats"]
        kept["rules"] = 2 if version < 5 else 3
    (folder / "run.json").write_text(json.dumps({"version": version, "settings": kept}))


def final_weights(folder):
    """Leaves out the keys' bias: softmax cannot see it, so its gradient is rounding error, which Adam magnifies."""
    tensors = checkpoint(folder)["model"]
    for name in [name for name in tensors if name.endswith("c_attn.bias")]:
        tensors[name].view(3, -1)[1] = 0
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def interrupt_at(monkeypatch, step, number=signal.SIGINT):
    advance, calls = report.Display.advance, iter(range(1, 10**6))

    def interrupting(display):
        advance(display)
        if next(calls) == step:
            signal.raise_signal(number)

    monkeypatch.setattr(report.Display, "advance", interrupting)


def files(folder, *names):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name in names or not names}


def saved(folder):
    return files(folder, "checkpoint.pt", "model.safetensors")


def refusal(result):
    status, _, err = result
    assert status == 1 and err.startswith("error: ") and err.count("\n") == 1, result
    return err


def after_step(monkeypatch, step, action):
    """Calls action(model) once, after that many steps of the next run."""
    real_train, advance = loop.train, report.Display.advance
    models, calls = [], iter(range(1, 10**6))

    def acting(display):
        advance(display)
        if next(calls) == step:
            with torch.no_grad():
                action(models[-1])

    monkeypatch.setattr(loop, "train", lambda model, *rest: models.append(model) or real_train(model, *rest))
    monkeypatch.setattr(report.Display, "advance", acting)


RUINS = {
    "nan": lambda model: model.transformer.ln_f.weight.fill_(float("nan")),
    "huge": lambda model: model.transformer.ln_f.weight.mul_(-1e4),
    "nan where no validation looks": lambda model: model.transformer.wpe.weight[-1].fill_(float("nan")),
}


def add_adapters(model, rank, token_ids=()):
    """Adapts a model as `--lora RANK` does."""
    return lora.add(model, lora.config_for(model, Settings(lora=rank)), 0, token_ids)
