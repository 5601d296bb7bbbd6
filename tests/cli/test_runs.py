"""No sequence of commands replaces a good model or checkpoint, unless --overwrite says so."""

import errno
import json
import os
import shutil
import signal
import sys

import filelock
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from fastfeed import atomic
from fastfeed.cli import data
from fastfeed.cli.train import report
from tests.support import runs
from tests.support.forked_ranks import on_two_ranks
from tests.support.oracles import weights
from tests.support.runs import (
    RUINS,
    SIX_STEPS,
    TEXT,
    after_step,
    checkpoint,
    files,
    final_weights,
    interrupt_at,
    refusal,
    saved,
)

pytestmark = [pytest.mark.model, pytest.mark.slow]

no_plot_or_sample = runs.no_plot_or_sample
train = runs.train
run = runs.run
resume = runs.resume


def fill_the_disk(*_, **__):
    raise Exception("No space left on device (os error 28)")  # as tokenizers does


@pytest.mark.parametrize("failure", ["nan", "huge", "full disk", "ctrl-c at the start", "two ctrl-c"])
def test_an_overwrite_that_fails_leaves_the_old_run(run, train, monkeypatch, failure):
    before = files(run)
    with monkeypatch.context() as patch:
        if failure == "full disk":
            patch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", fill_the_disk)
        elif failure == "ctrl-c at the start":
            patch.setattr(report.Display, "validated", lambda *_: signal.raise_signal(signal.SIGINT))
        elif failure == "two ctrl-c":
            interrupt_at(patch, 1)
            patch.setattr(torch, "save", lambda *_: signal.raise_signal(signal.SIGINT))
        else:
            after_step(patch, 1, RUINS[failure])
        status, _, err = train("--steps", 2, "--overwrite")
    assert files(run) == before and (status == 130 or "run the command again" in err)
    assert train("--steps", 2, "--overwrite")[0] == 0 and checkpoint(run)["history"]["step"] == 2


def test_an_overwrite_removes_the_old_models_files_and_no_others(run, train):
    fresh = set(files(run))
    stale = ("chat_template.jinja", "added_tokens.json", "pytorch_model.bin", "model-00001-of-00002.safetensors")
    for name in (*stale, "notes.txt", "pytorch_model.bin.bak", "merges.txt"):
        (run / name).write_text(TEXT)
    assert train("--steps", 1, "--overwrite", data="run/merges.txt")[0] == 0
    assert set(files(run)) == fresh | {"notes.txt", "pytorch_model.bin.bak", "merges.txt"}


def test_a_model_is_trained_in_place_only_with_overwrite(run, train, resume, tiny_model, tmp_path, monkeypatch):
    own = shutil.copytree(tiny_model, tmp_path / "own")
    for options in ((), ("--resume",), ("--overwrite", "--lr", 1e30)):
        refusal(train(*SIX_STEPS, "--model", own, *options, out="own"))
        assert files(own) == files(tiny_model)
    interrupt_at(monkeypatch, 3)
    assert train(*SIX_STEPS, "--model", own, "--overwrite", out="own")[0] == 130
    assert resume(own)[0] == 0 and torch.equal(final_weights(own), final_weights(run))
    assert torch.equal(*(weights(AutoModelForCausalLM.from_pretrained(folder)) for folder in (own, run)))


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_training_in_place_keeps_the_first_model_until_a_step_beats_it(
    run, train, resume, tmp_path, monkeypatch, shard_size
):
    own = shutil.copytree(run, tmp_path / "own", ignore=shutil.ignore_patterns("model.safetensors"))
    model = AutoModelForCausalLM.from_pretrained(run)
    model.save_pretrained(own, max_shard_size=shard_size)
    after_step(monkeypatch, 1, lambda model: model.transformer.ln_f.weight.mul_(0.5))
    status, out, _ = train("--steps", 1, "--model", own, "--overwrite", out="own")
    (_, first), (_, last) = checkpoint(own)["history"]["validation"]
    assert status == 0 and first < last and "no step did better" in out
    assert resume(own)[0] == 0 and torch.equal(weights(AutoModelForCausalLM.from_pretrained(own)), weights(model))

    assert resume(own, "--steps", 20, "--lr", 0.01)[0] == 0 and checkpoint(own)["history"]["validation"][-1][1] < first
    assert set(files(own)) == set(files(run)) and files(own, "model.safetensors") != files(run, "model.safetensors")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("kind", ["pipe", "terminal", "closed from the start"])
def test_a_run_goes_on_when_its_output_is_gone(run, train, tmp_path, monkeypatch, kind):
    reader, writer = os.pipe() if kind == "pipe" else os.openpty()
    with open(writer, "w") as stream, monkeypatch.context() as patch:  # closing it fails if it is left broken
        for name in ("sys.stdout", "sys.stderr"):
            patch.setattr(name, None if kind == "closed from the start" else stream)
        after_step(patch, 1, lambda _: (os.close(reader), atomic.notice("a note")))
        assert train(*SIX_STEPS, out="unheard")[0] == 0
    assert saved(tmp_path / "unheard") == saved(run)


@pytest.mark.skipif(sys.platform == "win32", reason="has no SIGHUP")
@pytest.mark.parametrize(("handler", "status", "step"), [(signal.SIG_DFL, 130, 3), (signal.SIG_IGN, 0, 6)])
def test_a_hangup_saves_the_run_and_under_nohup_it_goes_on(train, tmp_path, monkeypatch, handler, status, step):
    interrupt_at(monkeypatch, 3, signal.SIGHUP)
    before = signal.signal(signal.SIGHUP, handler)
    try:
        assert train(*SIX_STEPS)[0] == status and checkpoint(tmp_path / "run")["history"]["step"] == step
    finally:
        signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("moved", [(), ("checkpoint.pt", "config.json")])
def test_a_dry_run_plans_from_a_save_that_a_kill_left_unfinished(run, resume, moved):
    (run / atomic.COMMITTED).mkdir()
    for name in {"checkpoint.pt", "config.json", "run.json"} - set(moved):
        (run / name).rename(run / atomic.COMMITTED / name)
    before = sorted(run.rglob("*"))
    status, out, _ = resume(run, "--dry-run", "--steps", 8)
    assert status == 0 and "8 steps, of which 6 are done" in out and sorted(run.rglob("*")) == before


def test_a_full_disk_while_the_tokenizer_is_saved_is_one_line(run, resume, monkeypatch):
    before = saved(run)
    with monkeypatch.context() as patch:
        patch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", fill_the_disk)
        assert "make room, then pass --resume" in refusal(resume(run, "--steps", 8))
    assert saved(run) == before and not list(run.glob(".*"))
    assert resume(run)[0] == 0 and checkpoint(run)["history"]["step"] == 8


def test_every_chat_template_is_exported(train, tiny_model, tmp_path):
    templates = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model, chat_template=templates)
    tokenizer.save_pretrained(shutil.copytree(tiny_model, tmp_path / "chat"))
    assert train(*SIX_STEPS, "--model", tmp_path / "chat")[0] == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run").chat_template == templates


def test_a_second_run_on_one_folder_is_refused(run, train, tmp_path, monkeypatch):
    refused = []

    def intrude(_):
        refused.extend(train(*options, out="busy") for options in ((), ("--resume",), ("--overwrite",)))

    after_step(monkeypatch, 3, intrude)
    assert train(*SIX_STEPS, out="busy")[0] == 0
    assert ["in use by another fastfeed command" in refusal(result) for result in refused] == [True] * 3
    assert files(tmp_path / "busy") == files(run)
    assert train("--resume", out="busy")[0] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_ranks_refuse_resume_and_diverge_together(run, tmp_path):
    before, busy = saved(run), shutil.copytree(run, tmp_path / "busy")
    commands = ("train", "--resume", "--out", busy), ("train", "--resume", "--out", run, "--steps", 8, "--lr", 100)
    with atomic.locked(busy / ".partial-lock", busy):
        refused, diverged = on_two_ranks(tmp_path, *commands)
    assert [(status, "is in use" in err) for status, err in refused] == [(1, True), (1, True)]
    assert [(status, err.count("lower --lr")) for status, err in diverged] == [(0, 1), (0, 0)] and saved(run) == before


def test_a_run_that_appears_while_the_data_is_read_is_not_replaced(run, train, tmp_path, monkeypatch):
    read = data.read
    monkeypatch.setattr(data, "read", lambda *args: shutil.copytree(run, tmp_path / "late") and read(*args))
    assert "already holds a run" in refusal(train("--steps", 1, out="late"))
    assert files(tmp_path / "late") == files(run)


@pytest.mark.parametrize("error", [NotImplementedError(), OSError(errno.ENOLCK, "No locks available")])
def test_a_file_system_without_locks_gets_one_note(train, monkeypatch, error):
    def acquire(_):
        raise error

    monkeypatch.setattr(filelock.FileLock, "acquire", acquire)
    status, _, err = train("--steps", 1)
    assert status == 0 and "has no locks" in err and err.count("\n") == 1


def test_a_folder_that_cannot_be_written_is_one_line(train, monkeypatch):
    def acquire(_):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch:
        patch.setattr(filelock.FileLock, "acquire", acquire)
        assert "(Read-only file system); pass another --out" in refusal(train("--steps", 1))
    assert train("--steps", 1, out="another")[0] == 0


def test_leftovers_go_with_the_next_command_even_if_it_is_refused(run, train):
    before = files(run)
    (run / ".partial-model").mkdir()
    for name in (".partial-model/config.json", ".partial-checkpoint.pt", ".partial-lock"):
        (run / name).write_text("half")
    assert "already holds a run" in refusal(train()) and files(run) == before


def test_one_prepared_file_has_one_writer_and_no_leftovers(command, tiny_model, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(TEXT)
    out = tmp_path / "a.safetensors"
    arguments = ("prepare", tmp_path / "a.txt", "--model", tiny_model)
    for writer in (atomic.reserving, atomic.replacing):
        with writer(out) as partial:
            if partial:
                partial.write_text("first")
            assert "in use" in refusal(command(*arguments, "--overwrite"))
    assert out.read_text() == "first"
    for suffix in ("", ".lock", ".reserved"):
        (tmp_path / f".partial-a.safetensors{suffix}").write_text("")
    assert "exists" in refusal(command(*arguments)) and not list(tmp_path.glob(".*"))
    assert command(*arguments, "--overwrite")[0] == 0 and not list(tmp_path.glob(".*"))


def test_escape_codes_stay_text(train, command, tiny_model, tmp_path, monkeypatch):
    name = "a\x1b[2J\x9b\x07"
    (tmp_path / "data").mkdir()
    (tmp_path / f"data/{name}.jsonl").write_text(json.dumps({"text": "\x1b]0;x\x07\r" + TEXT}))
    read = data.read
    monkeypatch.setattr(data, "read", lambda *args: atomic.notice(f"{name}\nis noted") or read(*args))
    results = [
        train("--steps", 1, data="data", out=name),
        train(data=f"{name}.absent"),
        command("prepare", tmp_path / f"data/{name}.jsonl", "--model", tiny_model),
        command("train", f"--{name}"),
    ]
    assert "sample:\n\\x1b]0;x\\x07\\r" in results[0][1] and results[0][2].count("\n") == 1
    for _, out, err in results:
        assert "a\\x1b[2J\\x9b\\x07" in out + err and (out + err).replace("\n", "").isprintable()
