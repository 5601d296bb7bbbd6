"""No sequence of commands, signals or divergence replaces a good model or checkpoint, unless --overwrite says so."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import zipfile

import filelock
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

from fastfeed import atomic
from fastfeed.cli import data, loop, report, session
from fastfeed.source.revisions import CURRENT_RULES, FIRST_RULES
from tests import test_train
from tests.oracles import tiny_gpt2, weights
from tests.processes import environment
from tests.test_released import RELEASE
from tests.test_train import TEXT, checkpoint, final_weights, interrupt_at

pytestmark = [pytest.mark.model, pytest.mark.slow]

train = test_train.train
SIX_STEPS = ("--steps", 6, "--eval-every", 2)


@pytest.fixture(autouse=True)
def _no_plot_or_sample(monkeypatch):
    """They take most of a tiny run's time."""
    monkeypatch.setattr(report, "plot", lambda history, path: path.write_text(str(history)))
    monkeypatch.setattr(report, "SAMPLE_TOKENS", 1)


@pytest.fixture
def run(train, tmp_path):
    """The folder of a finished run."""
    assert train(*SIX_STEPS)[0] == 0
    return tmp_path / "run"


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The folder of a released run that stopped after step 3 of 6."""
    monkeypatch.chdir(shutil.copytree(RELEASE, tmp_path / "copy"))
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


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


RUINS = {
    "nan": lambda model: model.transformer.ln_f.weight.fill_(float("nan")),
    "huge": lambda model: model.transformer.ln_f.weight.mul_(-1e4),
    "nan where no validation looks": lambda model: model.transformer.wpe.weight[-1].fill_(float("nan")),
}


@pytest.mark.parametrize("ruin", RUINS)
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, "the last step"])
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


@pytest.mark.parametrize("lr", [3, 1e4, 1e30])
def test_a_resume_with_too_high_a_rate_loses_nothing(run, resume, lr):
    before = saved(run)
    err = resume(run, "--steps", 30, "--lr", lr)[2]
    assert saved(run) == before and "lower --lr" in err and err.count("\n") == 1


@pytest.mark.parametrize("lr", [100, 1e30, "inf"])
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
    losses = iter([5.6, 5.0, 9.0])
    monkeypatch.setattr(loop, "validate", lambda *_: next(losses))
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
    labels[-1, -3] = -100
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
    monkeypatch.setattr(session, "HELD_OUT_TOKENS_ELSEWHERE", 20)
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


def test_ranks_refuse_resume_and_diverge_together(run):
    def torchrun(*options):
        launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
        line = (sys.executable, *launcher, "-m", "fastfeed", "train", "--resume", "--out", run, *options)
        variables = environment(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
        return subprocess.run(line, env=variables, capture_output=True, text=True, timeout=300)

    before = saved(run)
    with atomic.locked(run / ".partial-lock", run):
        refused = torchrun()
    assert refused.returncode == 1 and "is in use" in refused.stderr and "RuntimeError" not in refused.stderr
    diverged = torchrun("--steps", "8", "--lr", "100")
    assert diverged.returncode == 0 and diverged.stderr.count("lower --lr") == 1 and saved(run) == before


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


def test_a_damaged_run_json_is_one_line(run, resume, trains_on):
    whole = (run / "run.json").read_text()
    settings = json.loads(whole)["settings"]
    edits = [{name: wrong} for name in settings for wrong in ({}, [1])]
    edits += [{"lr": "0.1"}, {"steps": True}, {"accumulate": 0}, {"steps": 10**400}, {"model": None}, {"new": 1}]
    contents = [{"version": 2, "settings": settings | edit} for edit in edits]
    contents += [{"version": 2, "settings": {k: v for k, v in settings.items() if k != name}} for name in settings]
    contents += [None, [], {"version": 1}, {"version": "1"}, {"version": 1, "settings": []}]
    for text in ("", whole[:40], "\0" * 99, "[" * 200_000, *map(json.dumps, contents)):
        (run / "run.json").write_text(text)
        message = refusal(resume(run))
        assert "run.json is damaged" in message and len(message) < 600
    assert trains_on(run, message)
    (run / "run.json").write_text(whole)
    edit_json(run / "run.json", lambda content: content["settings"].update(rules=CURRENT_RULES + 1))
    assert "upgrade fastfeed" in refusal(resume(run))


def test_a_run_keeps_the_rules_by_which_its_data_was_read(run, released, resume, monkeypatch):
    read, rules = data.read, []
    monkeypatch.setattr(data, "read", lambda settings, *rest: rules.append(settings.rules) or read(settings, *rest))
    assert [resume(folder)[::2] for folder in (run, released, released)] == [(0, "")] * 3
    assert rules == [CURRENT_RULES, FIRST_RULES, FIRST_RULES]
    assert json.loads((released / "run.json").read_text())["version"] == checkpoint(released)["version"] == 2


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
