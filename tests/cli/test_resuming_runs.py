"""A run resumes from whole files and on its own data, or is refused with a cure."""

import json
import shutil
import zipfile

import pytest
import torch

from fastfeed.cli.train import job
from fastfeed.migrations.runs import RUN_SETTINGS
from tests.support import runs
from tests.support.oracles import tiny_gpt2
from tests.support.runs import checkpoint, files, interrupt_at, refusal

pytestmark = [pytest.mark.model, pytest.mark.slow]

no_plot_or_sample = runs.no_plot_or_sample
train = runs.train
run = runs.run
resume = runs.resume
released = runs.released
trains_on = runs.trains_on


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


@pytest.mark.parametrize("name", ["checkpoint.pt", "run.json"])
def test_a_run_that_lost_a_file_is_refused_and_its_model_trains_on(run, resume, trains_on, name):
    (run / name).unlink()
    before = files(run)
    message = refusal(resume(run))
    assert f"has no {name}" in message and files(run) == before and trains_on(run, message)


def test_a_model_that_does_not_load_is_kept_until_it_is_moved_away(run, resume):
    best = (run / "model.safetensors").read_bytes()
    (run / "model.safetensors").write_bytes(best[:100])
    assert "move model.safetensors away" in refusal(resume(run))
    (run / "model.safetensors").unlink()
    assert resume(run)[0] == 0 and (run / "model.safetensors").read_bytes() == best


def test_a_zeroed_stretch_anywhere_in_a_checkpoint_is_refused(run, released, resume, trains_on):
    for folder in (released, run):
        whole = (folder / "checkpoint.pt").read_bytes()
        directory = zipfile.ZipFile(folder / "checkpoint.pt").start_dir
        for start in (0, len(whole) // 5, len(whole) // 2, directory, len(whole) - 512):
            (folder / "checkpoint.pt").write_bytes(whole[:start] + bytes(512) + whole[start + 512 :])
            message = refusal(resume(folder))
            assert "checkpoint.pt is damaged" in message
    assert trains_on(run, message)
    (run / "checkpoint.pt").write_bytes(whole)
    assert resume(run)[0] == 0


@pytest.mark.parametrize("content", [[1], {"version": 2}, {"version": 2, "data_checksum": 0, "history": 1}])
def test_another_programs_checkpoint_is_refused(run, resume, train, content):
    torch.save(content, run / "checkpoint.pt")
    (run / "model.safetensors").unlink()
    assert "start again with --overwrite" in refusal(resume(run))
    assert train("--steps", 1, "--overwrite")[0] == 0


def test_a_released_checkpoint_of_nan_is_refused(released, resume):
    content = checkpoint(released)
    content["model"]["transformer.ln_f.weight"].fill_(float("nan"))
    torch.save(content, released / "checkpoint.pt")
    assert "gives a loss of nan; train on from its best model" in refusal(resume(released))


@pytest.mark.parametrize("at", [100, 19_990], ids=["training", "held out"])
def test_one_changed_token_is_refused(train, resume, tmp_path, at):
    ids = torch.arange(20_000) % 200
    torch.save(ids, tmp_path / "a.pt")
    assert train("--steps", 1, "--batch-size", 64, data="a.pt")[0] == 0
    before = files(tmp_path / "run")
    torch.save(ids.index_fill(0, torch.tensor(at), 201), tmp_path / "a.pt")
    assert "other data" in refusal(resume(tmp_path / "run", "--steps", 2)) and files(tmp_path / "run") == before
    torch.save(ids.to(torch.int16), tmp_path / "moved.pt")
    assert resume(tmp_path / "run", "--steps", 2, tmp_path / "moved.pt")[0] == 0


def test_a_changed_loss_mask_is_refused(train, resume, tmp_path):
    ids = (torch.arange(16_000) % 200).view(-1, 16)
    labels = ids.index_fill(1, torch.tensor(0), -100)
    torch.save({"input_ids": ids, "labels": labels}, tmp_path / "a.pt")
    assert train("--steps", 1, "--batch-size", 64, data="a.pt")[0] == 0
    content = checkpoint(tmp_path / "run")
    state = content["feed"]["data"]
    state["sample"] = state["sample"].rpartition("-")[0]  # as for a large file, which the feed does not hash whole
    torch.save(content, tmp_path / "run/checkpoint.pt")
    labels[8, -3] = -100  # between two of the runs that the feed samples
    torch.save({"input_ids": ids, "labels": labels}, tmp_path / "a.pt")
    assert "another checksum" in refusal(resume(tmp_path / "run"))


@pytest.mark.parametrize("validations", [1, 2])
def test_a_released_run_notices_a_changed_validation_set(released, resume, validations):
    content = checkpoint(released)
    del content["history"]["validation"][validations:]
    torch.save(content, released / "checkpoint.pt")
    text = released.parent / "text.txt"
    original = text.read_text()
    text.write_text(original[:-8] + "QQQQQQQQ")
    assert "validation set no longer gives" in refusal(resume(released))
    text.write_text(original)
    assert resume(released, "--model", released)[::2] == (0, "")


def test_a_run_keeps_its_validation_set_on_a_device_that_would_hold_out_less(run, resume, monkeypatch):
    monkeypatch.setattr(job, "HELD_OUT_TOKENS_ELSEWHERE", 20)
    assert resume(run, "--steps", 7)[::2] == (0, "")


@pytest.mark.parametrize("config", [{}, {"n_layer": 3}], ids=["other weights", "other shape"])
def test_a_resume_with_another_model_is_refused(run, resume, tiny_model, tmp_path, config):
    torch.manual_seed(1)
    tiny_gpt2(vocab_size=257, **config).save_pretrained(shutil.copytree(tiny_model, tmp_path / "other"))
    before = files(run)
    message = refusal(resume(run, "--steps", 8, "--model", tmp_path / "other"))
    assert f"pass --model {run}" in message and files(run) == before
    assert resume(run, "--steps", 7)[0] == 0
    assert resume(run, "--steps", 8, "--model", run)[0] == 0
    assert resume(run, "--steps", 9, "--model", shutil.copytree(tiny_model, tmp_path / "moved"))[::2] == (0, "")


@pytest.mark.parametrize("options", [("--batch-size", 2), ("--batch-size", 16), ("--accumulate", 3)])
def test_a_resume_with_another_step_size_still_ends_with_its_last_epoch(train, resume, tmp_path, monkeypatch, options):
    assert train("--epochs", 2, out="whole")[0] == 0
    interrupt_at(monkeypatch, 7)
    assert train("--epochs", 2)[0] == 130
    assert resume(tmp_path / "run", *options)[0] == 0
    assert checkpoint(tmp_path / "run")["feed"] == checkpoint(tmp_path / "whole")["feed"]
    assert resume(tmp_path / "run", "--epochs", 3)[0] == 0
    assert checkpoint(tmp_path / "run")["feed"] == checkpoint(tmp_path / "whole")["feed"] | {"epoch": 2}


def test_new_settings_for_a_run_that_has_ended_are_named(run, resume):
    assert resume(run)[::2] == (0, "")
    assert "--steps, --lr changed nothing; to train on, raise --steps" in resume(run, "--steps", 3, "--lr", 0)[2]
    assert "stopped early" in resume(run, "--steps", 20)[1]
    assert "pass --patience 0" in resume(run, "--steps", 14)[2]
    assert resume(run, "--patience", 0)[::2] == (0, "") and checkpoint(run)["history"]["step"] == 14


def test_a_damaged_run_json_is_one_line(run, resume, trains_on):
    whole = (run / "run.json").read_text()
    settings = json.loads(whole)["settings"]
    edits = [{name: wrong} for name in settings for wrong in ({}, [1])]
    edits += [{"lr": "0.1"}, {"steps": True}, {"accumulate": 0}, {"steps": 10**400}, {"model": None}, {"new": 1}]
    contents = [{"version": RUN_SETTINGS, "settings": settings | edit} for edit in edits]
    contents += [
        {"version": RUN_SETTINGS, "settings": {k: v for k, v in settings.items() if k != name}} for name in settings
    ]
    contents += [None, [], {"version": 1}, {"version": "1"}, {"version": 1, "settings": []}]
    for text in ("", whole[:40], "\0" * 99, "[" * 200_000, *map(json.dumps, contents)):
        (run / "run.json").write_text(text)
        message = refusal(resume(run))
        assert "run.json is damaged" in message and len(message) < 600
    assert trains_on(run, message)
    (run / "run.json").write_text(whole)
    edit_json(run / "run.json", lambda content: content.update(version=RUN_SETTINGS + 1))
    assert "upgrade fastfeed" in refusal(resume(run))
