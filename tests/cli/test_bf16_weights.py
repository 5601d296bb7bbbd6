"""`fastfeed train` holds a bf16 checkpoint in bf16 on a GPU, and loses no update by that."""

import json
import re
import sys

import pytest
import torch
from safetensors.torch import load_file

from fastfeed.cli.train import loop
from fastfeed.cli.train.command import INTERRUPTED
from fastfeed.optim.with_torch import joined
from tests.support import runs
from tests.support.forked_ranks import on_two_ranks
from tests.support.oracles import error, tiny_llama
from tests.support.runs import checkpoint, final_weights, interrupt_at

pytestmark = pytest.mark.model

train = runs.train
no_plot_or_sample = runs.no_plot_or_sample


@pytest.fixture
def in_bf16(tmp_path, tokenizer):
    model = tiny_llama(vocab_size=257, eos_token_id=256, bos_token_id=256, num_hidden_layers=1)
    model.bfloat16().save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    return "--model", tmp_path / "model"


def dtypes(folder):
    return {each.dtype for each in load_file(folder / "model.safetensors").values()}


def masters(folder):
    """Returns the matrices in fp32, with their low bits. They come first in the optimizer."""
    saved = checkpoint(folder)
    matrices = list({each.data_ptr(): each for each in saved["model"].values() if each.ndim > 1}.values())
    rests = [saved["optimizer"]["state"][at].get("rest") for at in range(len(matrices))]
    return torch.cat([joined(*pair).flatten() for pair in zip(matrices, rests, strict=True)])


@pytest.mark.slow
def test_a_gpu_follows_the_cpus_fp32_run_at_a_rate_that_bf16_would_round_away(train, tmp_path, gpu, in_bf16):
    options = *in_bf16, "--steps", 6, "--lr", 2e-5
    assert train(*options, "--lr", 0, out="start")[0] == train(*options, out="cpu")[0] == 0
    assert train(*options, "--device", gpu)[0] == 0
    assert (dtypes(tmp_path / "cpu"), dtypes(tmp_path / "run")) == ({torch.float32}, {torch.bfloat16})
    start = masters(tmp_path / "start")
    assert error(masters(tmp_path / "run") - start, masters(tmp_path / "cpu") - start) < 0.1


@pytest.mark.slow
def test_batches_accumulate_in_fp32_and_a_run_resumes_exactly(train, tmp_path, gpu, in_bf16, monkeypatch):
    seen, step = set(), loop.AdamW._step

    def noting(optimizer, batches):
        seen.update((each.weight.dtype, each.gradient.dtype) for batch in batches.values() for each in batch.tensors)
        return step(optimizer, batches)

    monkeypatch.setattr(loop.AdamW, "_step", noting)
    options = *in_bf16, "--steps", 4, "--accumulate", 2, "--batch-size", 1, "--device", gpu
    assert train(*options, out="whole")[0] == 0
    with monkeypatch.context() as patch:
        interrupt_at(patch, 2)
        assert train(*options)[0] == INTERRUPTED
    assert train(*options, "--resume")[0] == 0 and seen == {(torch.bfloat16, torch.float32)}
    assert error(masters(tmp_path / "run"), masters(tmp_path / "whole")) < 1e-6


@pytest.mark.slow
def test_a_run_that_moves_to_a_cpu_takes_all_its_weights_bits_along(train, tmp_path, gpu, in_bf16, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_at(patch, 2)
        assert train(*in_bf16, "--steps", 3, "--device", gpu)[0] == INTERRUPTED
    before = masters(tmp_path / "run")
    assert train(*in_bf16, "--resume", "--lr", 0)[0] == 0
    assert torch.equal(masters(tmp_path / "run"), before) and not torch.equal(before, before.bfloat16().float())
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["bf16_weights"] is False


@pytest.mark.slow
def test_a_run_that_began_in_fp32_stays_so(train, tmp_path, gpu, in_bf16, monkeypatch):
    with monkeypatch.context() as patch:
        interrupt_at(patch, 1)
        assert train(*in_bf16, "--steps", 2)[0] == INTERRUPTED
    assert train(*in_bf16, "--resume", "--device", gpu)[0] == 0
    assert final_weights(tmp_path / "run").dtype == torch.float32


def test_the_plan_knows_the_smaller_state(train, in_bf16):
    def planned(*options):
        out = train(*in_bf16, "--dry-run", *options)[1]
        return [float(re.search(rf"{part} (\S+) GB", out)[1]) for part in ("weights", "gradients", "optimizer")]

    weights, gradients, optimizer = planned()
    assert planned("--memory", 8) == pytest.approx([weights / 2, gradients / 2, optimizer * 10 / 8], rel=0.06)
    assert planned("--memory", 8, "--accumulate", 2)[1] == gradients


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_two_ranks_that_accumulate_in_fp32_follow_one(train, tmp_path, in_bf16, monkeypatch):
    """The CPUs are made to train in bf16, as a GPU would."""
    for module in ("command", "job", "loop", "memory", "model"):
        monkeypatch.setattr(f"fastfeed.cli.train.{module}.precision_for", lambda device: torch.bfloat16)
    options = *in_bf16, "--steps", 3, "--seq-len", 16, "--batch-size", 1, "--lr", 0.01
    assert train(*options, "--accumulate", 4, out="1")[0] == 0
    on_two = "train", tmp_path / "text.txt", *options, "--accumulate", 2, "--out", tmp_path / "2"
    assert [status for status, _ in on_two_ranks(tmp_path, on_two, precision="bfloat16")[0]] == [0, 0]
    assert dtypes(tmp_path / "2") == {torch.bfloat16} and error(masters(tmp_path / "2"), masters(tmp_path / "1")) < 1e-3
