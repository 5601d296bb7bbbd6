"""The command on machines that CI is not: several GPUs, no Triton, Windows. Each is mocked."""

import pytest
import torch
import torch.distributed as dist

from bench import models
from fastfeed.backends import toolchain
from fastfeed.cli import distributed
from fastfeed.cli.run.opening import resume_command
from fastfeed.cli.settings import Settings
from fastfeed.cli.train.memory import ModelSizes, machine_for, need_of
from tests.support.runs import refusal


@pytest.fixture
def second_rank(monkeypatch):
    """Rank 1 of 2, on a machine with two GPUs. Returns the GPUs that it chooses, and the backends that it starts."""
    chosen = []

    def start(backend):
        chosen.append(backend)
        raise SystemExit

    for name, value in {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    for name, value in {"is_available": True, "device_count": 2, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(dist, "init_process_group", start)
    return chosen


@pytest.mark.parametrize("options", [(), ("--device", "cuda")])
@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_a_rank_takes_its_own_gpu_and_a_backend_that_is_there(
    command, second_rank, monkeypatch, options, has_nccl, backend
):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    command("train", *options)
    assert second_rank == [torch.device("cuda", 1), backend]


def test_one_gpu_for_every_rank_is_refused(command, second_rank):
    assert "CUDA_VISIBLE_DEVICES" in refusal(command("train", "--device", "cuda:0")) and not second_rank


def test_the_plan_for_a_gpu_without_triton_allows_for_what_torchs_ops_keep(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    monkeypatch.setattr(toolchain, "has_c_compiler", lambda: True)
    sizes, activations = ModelSizes(models.config(models.QWEN3, num_hidden_layers=8)), []
    for has_triton in (True, False):
        monkeypatch.setattr(toolchain, "is_installed", lambda has=has_triton: has)
        machine = machine_for(torch.device("cuda", 0), 8, distributed.Ranks())
        activations.append(need_of(sizes, Settings(4, 1024, lora=16), machine).activations)
    assert activations[1] > 1.2 * activations[0]


@pytest.mark.parametrize(("platform", "word"), [("linux", "'my run'"), ("win32", '"my run"')])
def test_a_printed_command_is_quoted_for_the_platforms_shell(monkeypatch, platform, word):
    monkeypatch.setattr("sys.platform", platform)
    assert resume_command("my run") == f"fastfeed train --resume --out {word}"
