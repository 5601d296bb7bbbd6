"""`fastfeed doctor`, on real, simulated and mocked machines."""

import functools
import json
import os
import subprocess
from types import SimpleNamespace

import pytest
import torch

from fastfeed.backends import devices, toolchain
from fastfeed.cli import doctor
from fastfeed.loss import folded
from fastfeed.models.linear import fp8


@pytest.mark.slow
def test_it_names_the_device_and_checks_each_kernel(command, device, monkeypatch):
    monkeypatch.setattr(devices, "choose_device", lambda given, real=devices.choose_device: real(given or device))
    status, out, _ = command("doctor", "--json")
    facts = json.loads(out)
    assert status == 0 and set(facts["checks"].values()) == {"ok"} and set(doctor.END_TO_END) <= set(facts["checks"])
    assert sum(name.endswith("kernel") for name in facts["checks"]) == (
        0 if device.type == "cpu" else 20 + folded.suits(device) + fp8.suits(device)
    )
    assert (facts["device"], facts["backend"]) == (str(device), "numba" if device.type == "cpu" else "triton")
    assert facts["graphs"] is None if device.type == "cpu" else "2 of 4 training steps replayed" in facts["graphs"]


def test_a_wrong_or_failing_kernel_is_a_finding(command, monkeypatch):
    wrong = functools.partial(doctor._same_loss, lambda *x: 1.1 * doctor.linear_cross_entropy(*x))
    monkeypatch.setattr(doctor, "END_TO_END", {"wrong": wrong, "failing": lambda device: 1 / 0})
    status, out, _ = command("doctor")
    assert (
        status == 1
        and "differs from the reference" in out
        and "ZeroDivisionError" in out
        and "FASTFEED_BACKEND=torch" in out
    )


@pytest.mark.slow
def test_it_says_why_graphs_cannot_be_used(gpu, command, monkeypatch):
    monkeypatch.setattr(doctor, "END_TO_END", {})
    monkeypatch.setattr(doctor, "_check_fast_paths", lambda device: {})
    monkeypatch.setattr(doctor, "fuse", lambda *_, **__: 1 / 0)
    assert "CUDA graphs: a small model failed to train (ZeroDivision" in command("doctor")[1]


@pytest.fixture
def machine(monkeypatch):
    def codes(device="cpu", gpus="", cuda="13.0", visible=None, system="Linux", built_for="sm_75 sm_86 sm_90"):
        def nvidia_smi(*args, **kwargs):
            if not gpus:
                raise FileNotFoundError
            return SimpleNamespace(stdout=gpus)

        monkeypatch.setattr(subprocess, "run", nvidia_smi)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: device == "mps")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for.split())
        monkeypatch.setattr("platform.system", lambda: system)
        monkeypatch.setattr(
            "os.environ", {"PATH": os.environ["PATH"]} | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        )
        return [finding.code for finding in doctor.findings(torch.device(device))]

    return codes


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, ["no_gpu"]),
        ({"device": "mps"}, ["mps"]),
        ({"gpus": "RTX 3060, 591.1", "cuda": None, "system": "Windows"}, ["cpu_only_torch", "task_manager"]),
        ({"gpus": "RTX 3060, 535.104.05"}, ["old_driver"]),
        ({"gpus": "RTX 3060, 535.104.05", "cuda": "12.8", "visible": "0"}, ["cuda_fails"]),
        ({"gpus": "RTX 3060, 591.1", "visible": ""}, ["hidden_devices"]),
        ({"gpus": "RTX 3060, 591.1", "visible": "1"}, ["hidden_devices"]),
    ],
)
def test_it_says_why_there_is_no_cuda(machine, facts, expected):
    assert machine(**facts) == expected


@pytest.mark.kernels
def test_it_says_what_a_gpu_lacks(machine, monkeypatch):
    from tests.gpusim.cuda import Card

    with Card():
        assert machine("cuda", "H100, 591.1\n" * 2) == []
    monkeypatch.setattr(toolchain, "is_installed", lambda: False)
    with Card(capability=(7, 5)):
        assert machine("cuda", "T4, 591.1\n" * 3, visible="0,1") == ["hidden_devices", "no_triton", "no_bf16"]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("capability", "built_for", "has_code"),
    [
        ((7, 0), "sm_75 sm_80 compute_120", False),  # a V100
        ((6, 1), "sm_75 sm_80", False),  # a GTX 1080
        ((6, 1), "sm_50 sm_60 sm_70", True),
        ((8, 9), "sm_75 sm_86 sm_90a", True),
        ((12, 0), "sm_80 sm_90", False),
        ((12, 0), "sm_80 compute_90", True),
        ((9, 4), "gfx90a gfx942", True),
    ],
)
def test_it_says_when_torch_has_no_code_for_the_gpu(machine, capability, built_for, has_code):
    from tests.gpusim.cuda import Card

    with Card(capability=capability):
        assert ("no_code_for_card" not in machine("cuda", built_for=built_for)) == has_code


@pytest.mark.kernels
def test_a_v100_is_sent_to_the_build_that_supports_it(command, monkeypatch):
    from tests.gpusim.cuda import Card

    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
    with Card(capability=(7, 0)):
        status, out, _ = command("doctor")
    assert status == 1 and "has no code for your Simulated card" in out and "CUDA 12.6" in out


@pytest.mark.kernels
def test_the_compiler_that_triton_windows_bundles_is_accepted(machine, monkeypatch, tmp_path):
    import triton

    from tests.gpusim.cuda import Card

    monkeypatch.setattr("shutil.which", lambda name: None)
    with Card():
        assert machine("cuda", system="Windows") == ["no_triton", "task_manager"]
        assert "triton-windows" in doctor.findings(torch.device("cuda"))[0].cure
        (tmp_path / "runtime/tcc").mkdir(parents=True)
        (tmp_path / "runtime/tcc/tcc.exe").touch()
        monkeypatch.setattr(triton, "__path__", [*triton.__path__, str(tmp_path)])
        assert machine("cuda", system="Windows") == ["task_manager"]
