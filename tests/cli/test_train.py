"""`fastfeed train` learns, resumes, and refuses what it cannot do."""

import collections
import functools
import json
import re
import sys
import textwrap
from pydoc_data.topics import topics

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastfeed.cli.train import held_out, job, loop, report
from tests.support import runs, writers
from tests.support.oracles import error, numbered, tiny_gpt2, tiny_llama, weights
from tests.support.runs import checkpoint, final_weights, interrupt_at

pytestmark = pytest.mark.model

no_plot_or_sample = runs.no_plot_or_sample
train = runs.train
plot = report.plot  # the real one


def test_a_run_learns_and_leaves_a_model_a_plot_and_a_sample(train, tmp_path, hardware, monkeypatch):
    monkeypatch.setattr(report, "plot", plot)
    status, out, err = train("--steps", 12, "--device", hardware, "--seq-len", 8)
    assert (status, err) == (0, "")
    before, after = map(float, re.search(r"validation loss (\S+) -> (\S+);", out).groups())
    assert after < 0.9 * before and "tokens/s" in out and "left" in out and "sample:" in out
    assert re.search(r"on cpu in float32|on cuda:\d \(.*\) in b?float16", out)
    assert (tmp_path / "run/loss.png").read_bytes().startswith(b"\x89PNG")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run").config.vocab_size == 257
    assert AutoTokenizer.from_pretrained(tmp_path / "run").eos_token_id == 256


@pytest.mark.parametrize(("precision", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
@pytest.mark.slow
def test_the_triton_kernels_give_the_losses_of_the_cpu(train, tmp_path, gpu, monkeypatch, precision, tolerance):
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: x)  # a GPU draws other random numbers
    monkeypatch.setattr(loop, "precision_for", lambda device: precision if device == gpu else torch.float32)
    losses = []
    for device in ("cpu", gpu):
        assert train("--steps", 4, "--eval-every", 2, "--seq-len", 8, "--device", device, "--overwrite")[0] == 0
        history = checkpoint(tmp_path / "run")["history"]
        losses.append([loss for _, loss in history["training"] + history["validation"]])
    assert final_weights(tmp_path / "run").dtype == torch.float32  # an fp32 checkpoint stays so
    assert losses[1] == pytest.approx(losses[0], rel=tolerance) and len(losses[0]) == 5


@pytest.mark.slow
@pytest.mark.parametrize("family", ["GPT-2", "Llama"])
def test_the_command_learns_with_every_kernel_and_no_fallback(command, tokenizer, tmp_path, gpu, monkeypatch, family):
    """The data is real text, in documents for which the model picks variable-length attention."""
    from fastfeed.backends import fast_paths
    from fastfeed.loss import folded
    from fastfeed.models.attention import varlen

    ran, run, attend = collections.Counter(), fast_paths.FastPath.run, varlen.attend

    def counted(path, backend, device, *arguments):
        ran[path.name if path.is_trusted(backend, device) else "plain torch"] += 1
        return run(path, backend, device, *arguments)

    def counted_attention(*arguments):
        ran["attention"] += not fast_paths.is_checking()
        return attend(*arguments)

    monkeypatch.setattr(fast_paths.FastPath, "run", counted)
    monkeypatch.setattr(varlen, "attend", counted_attention)
    ids = {"vocab_size": 257, "eos_token_id": 256, "bos_token_id": 256}
    if family == "GPT-2":
        model = tiny_gpt2(**ids, n_layer=1, n_positions=256, resid_pdrop=0.1)
    else:
        model = tiny_llama(**ids, num_hidden_layers=1, hidden_size=32).bfloat16()
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    passages = textwrap.wrap(topics["specialnames"][:6000], 120)
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": passage}) + "\n" for passage in passages))
    options = "--seq-len", 256, "--batch-size", 1, "--steps", 8, "--lr", 0.02
    options += "--device", gpu, "--out", tmp_path / "run"
    status, out, err = command("train", tmp_path / "text.jsonl", "--model", tmp_path / "model", *options)

    before, after = map(float, re.search(r"validation loss (\S+) -> (\S+);", out).groups())
    assert (status, err) == (0, "") and after < 0.85 * before
    kernels = ["shuffle", "token gather", "targets", "gradient norm", "AdamW", "norm", "norm's gradient", "activation"]
    kernels += ["activation's gradient"]
    kernels += ["rotary embedding", "rotary's gradient"] if family == "Llama" else ["cross-entropy"]  # of its probe
    kernels += ["softmax matmul" if folded.suits(gpu) else "cross-entropy"]
    assert "6 of 8 training steps replayed" in out
    assert set(+ran) == {"attention", *(f"{name} kernel" for name in kernels)}, (ran, out)


@pytest.mark.kernels
@pytest.mark.slow
def test_a_turing_gpu_trains_in_fp16_with_a_loss_scale(train, tmp_path):
    from tests.gpusim.cuda import Card

    with Card(capability=(7, 5)):
        status, out, _ = train("--steps", 2, "--device", "cuda:1")
    assert status == 0 and "in float16" in out and checkpoint(tmp_path / "run")["scaler"]["scale"] > 1


def test_with_no_file_it_trains_on_pythons_manual(train):
    status, out, _ = train(data=None)
    assert status == 0 and "step 20/20" in out


def test_ctrl_c_saves_and_resume_ends_as_an_uninterrupted_run(train, command, tmp_path, monkeypatch):
    assert train("--epochs", 3, "--accumulate", 4, out="whole")[0] == 0
    interrupt_at(monkeypatch, 5)
    status, out, _ = train("--epochs", 3, "--accumulate", 4)
    assert status == 130 and "--resume" in out and checkpoint(tmp_path / "run")["history"]["step"] == 5
    assert command("train", "--resume", "--out", tmp_path / "run", "--device", "cpu")[0] == 0
    assert torch.equal(final_weights(tmp_path / "run"), final_weights(tmp_path / "whole"))


def test_accumulation_equals_one_large_batch(train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: x)
    train("--steps", 3, "--batch-size", 6, out="large")
    train("--steps", 3, "--batch-size", 2, "--accumulate", 3)
    assert error(final_weights(tmp_path / "run"), final_weights(tmp_path / "large")) < 1e-5


def test_early_stopping_keeps_the_best_model(train, tmp_path, monkeypatch):
    losses, seen = iter([5.0, 4.0, 3.0, 3.5, 3.2]), []
    monkeypatch.setattr(loop, "mean_loss", lambda model, *_: seen.append(weights(model)) or next(losses))
    status, out, _ = train("--steps", 50, "--eval-every", 1, "--patience", 2)
    assert status == 0 and "stopped early" in out and checkpoint(tmp_path / "run")["history"]["step"] == 4
    assert torch.equal(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "run")), seen[2])


@pytest.mark.parametrize("steps", [1, 2, 1000])
def test_the_schedule_spans_the_run(steps):
    rates = [loop.learning_rate(step, steps, 1.0, 0.05) for step in range(steps)]
    assert max(rates) == 1 and min(rates) > 0.01 and rates[steps // 2] > 0.5
    assert steps < 10 or (rates[0] < 0.05 and rates[-1] == pytest.approx(0.1, abs=1e-3))


def test_a_finished_run_is_never_overwritten_silently(train, tmp_path):
    train("--steps", 2)
    before = final_weights(tmp_path / "run")
    status, _, err = train("--steps", 3)
    assert status == 1 and "--overwrite" in err
    assert train("--resume")[0] == 0 and torch.equal(final_weights(tmp_path / "run"), before)
    assert train("--steps", 3, "--resume")[0] == 0 and checkpoint(tmp_path / "run")["history"]["step"] == 3
    assert train("--steps", 1, "--overwrite")[0] == 0 and checkpoint(tmp_path / "run")["history"]["step"] == 1


def test_a_run_that_cannot_be_resumed_is_left_as_it_was(train, tmp_path):
    train("--steps", 2)
    settings = (tmp_path / "run/run.json").read_text()
    assert "leave --seed out" in train("--resume", "--seed", 5)[2]
    assert "other data" in train("--resume", "--seq-len", 8)[2]
    (tmp_path / "run/checkpoint.pt").write_bytes(b"PK\x03\x04 cut")
    assert "damaged" in train("--resume")[2] and (tmp_path / "run/run.json").read_text() == settings
    (tmp_path / "run/run.json").write_text(json.dumps({"version": 99}))
    assert "upgrade" in train("--resume")[2]


@pytest.mark.parametrize(
    ("options", "data", "message"),
    [
        ([], "absent.txt", "does not exist"),
        ([], "short.txt", "too few"),
        (["--seq-len", 64], "text.txt", "context"),
        (["--steps", 0], "text.txt", "--steps"),
        (["--steps", 2**63], "text.txt", "--steps 9223372036854775808 is too large"),
        (["--batch-size", 10**12], "text.txt", "to make it fit, pass --batch-size"),
        (["--batch-size", 10**12, "--dry-run"], "text.txt", "to make it fit, pass --batch-size"),
        (["--lr", "nan"], "text.txt", "Invalid value for '--lr'"),
        (["--lr", "inf"], "text.txt", "Invalid value for '--lr'"),
        (["--bogus"], "text.txt", "--bogus"),
        (["--device", "tpu"], "text.txt", "not a device"),
        (["--device", "meta"], "text.txt", "no values"),
        (["--model", "./no/such/folder"], "text.txt", "cannot load"),
        (["--resume", "--overwrite"], "text.txt", "contradict"),
    ],
)
def test_user_errors_are_one_line_and_write_nothing(train, tmp_path, options, data, message):
    (tmp_path / "short.txt").write_text("hello")
    status, _, err = train(*options, data=data)
    assert status != 0 and message in err and err.count("\n") == 1 and not (tmp_path / "run").exists()


@pytest.mark.parametrize("write", [writers.nanogpt, writers.megatron, writers.parquet, writers.prepared])
def test_token_files_are_packed_by_default(train, tmp_path, write):
    path = write(tmp_path / "a", [[*range(40, 42 + number % 7), 256] for number in range(60)])
    status, out, _ = train("--steps", 1, data=path)
    assert status == 0 and "packed rows" in out
    assert "packed rows" not in train("--steps", 1, "--no-pack", "--overwrite", data=path)[1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (numbered(50, 64), "longer than the model's context"),
        (numbered(255, 4), "token 257 at row 254, column 3 is outside the vocabulary"),
        ({"input_ids": numbered(50), "labels": numbered(50) + 1}, "shift them twice"),
    ],
)
def test_data_that_does_not_suit_the_model_is_refused_before_training(command, tiny_model, tmp_path, data, message):
    torch.save(data, tmp_path / "a.pt")
    status, _, err = command("train", tmp_path / "a.pt", "--model", tiny_model, "--out", tmp_path / "run")
    assert status == 1 and message in err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_compile_gives_the_eager_weights(train, tmp_path, monkeypatch):
    torch.compiler.reset()  # or the shapes of an earlier test's model would cause a second compile
    backend = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    assert train("--steps", 3, "--compile")[0] == train("--steps", 3, out="eager")[0] == 0
    assert backend.frame_count == 1
    assert error(final_weights(tmp_path / "run"), final_weights(tmp_path / "eager")) < 1e-4


def test_a_held_out_part_with_no_target_is_explained(train, tmp_path):
    torch.save([[1, 2, 3]] + [[4]] * 400, tmp_path / "a.pt")
    assert "no target to predict" in train(data="a.pt")[2]


def test_answers_that_are_cut_from_their_prompts_get_one_note_with_a_flag_that_mends_it(train, tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps({"prompt": "a" * 20, "completion": "b"}) + "\n") * 30)
    err = train("--steps", 1, data="a.jsonl")[2]
    assert err.count("note:") == 1 and "30 of 30 documents" in err and "--seq-len 22" in err
    assert train("--steps", 1, "--seq-len", 22, "--overwrite", data="a.jsonl")[::2] == (0, "")


@pytest.mark.parametrize("documents", [1, 3, 600])
@pytest.mark.slow
def test_a_sorted_file_is_validated_all_along(train, tmp_path, monkeypatch, documents):
    parts, split = [], held_out.split
    monkeypatch.setattr(held_out, "split", lambda *args: parts.append(split(*args)) or parts[-1])
    monkeypatch.setattr(job, "HELD_OUT_TOKENS_ELSEWHERE", 1 << 14)
    ids = torch.arange(360_000) // 1800
    torch.save([each.tolist() for each in ids.chunk(documents)], tmp_path / "a.pt")
    monkeypatch.setattr(loop, "train", lambda *args: sys.exit(0))
    train("--seed", 3, data="a.pt")
    train("--seed", 4, data="a.pt", out="other")
    (trained, held, _), (_, again, _) = parts
    assert torch.cat([torch.tensor(side.ids[:]) for side in (trained, held)]).sort().values.equal(ids)
    assert 15_000 < len(held.ids) <= 1 << 14 and held.ids[:].min() < 50 and held.ids[:].max() > 150
    assert (held.ids[:] == again.ids[:]).all()
