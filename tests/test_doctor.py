import json
import subprocess
from types import SimpleNamespace

import pytest
import torch

from fastfeed.backends import devices, toolchain
from fastfeed.cli import doctor, selftest


def test_it_names_the_device_and_checks_each_kernel(command, device, monkeypatch):
    monkeypatch.setattr(devices, "choose_device", lambda given, real=devices.choose_device: real(given or device))
    status, out, _ = command("doctor", "--json")
    facts = json.loads(out)
    assert status == 0 and list(facts["checks"].values()) == ["ok"] * 5
    assert (facts["device"], facts["backend"]) == (str(device), "numba" if device.type == "cpu" else "triton")


def test_a_wrong_or_failing_kernel_is_a_finding(command, monkeypatch):
    wrong = selftest.functools.partial(selftest._same_loss, lambda *x: 1.1 * selftest.linear_cross_entropy(*x))
    monkeypatch.setattr(selftest, "CHECKS", {"wrong": wrong, "failing": lambda device: 1 / 0})
    status, out, _ = command("doctor")
    assert (
        status == 1 and "differs from the reference" in out and "ZeroDivisionError" in out and "backend='torch'" in out
    )


@pytest.fixture
def machine(monkeypatch):
    def codes(device="cpu", cards="", cuda="13.0", visible=None, system="Linux"):
        def nvidia_smi(*args, **kwargs):
            if not cards:
                raise FileNotFoundError
            return SimpleNamespace(stdout=cards)

        monkeypatch.setattr(subprocess, "run", nvidia_smi)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: device == "mps")
        monkeypatch.setattr("platform.system", lambda: system)
        monkeypatch.setattr("os.environ", {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible})
        return [finding.code for finding in doctor.findings(torch.device(device))]

    return codes


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, ["no_gpu"]),
        ({"device": "mps"}, ["mps"]),
        ({"cards": "RTX 3060, 591.1", "cuda": None, "system": "Windows"}, ["cpu_only_torch", "task_manager"]),
        ({"cards": "RTX 3060, 535.104.05"}, ["old_driver"]),
        ({"cards": "RTX 3060, 535.104.05", "cuda": "12.8", "visible": "0"}, ["cuda_fails"]),
        ({"cards": "RTX 3060, 591.1", "visible": ""}, ["hidden_devices"]),
        ({"cards": "RTX 3060, 591.1", "visible": "1"}, ["hidden_devices"]),
    ],
)
def test_it_says_why_there_is_no_cuda(machine, facts, expected):
    assert machine(**facts) == expected


@pytest.mark.kernels
def test_it_says_what_a_card_lacks(machine, monkeypatch):
    from tests.gpusim.cuda import Card

    with Card():
        assert machine("cuda", "H100, 591.1\n" * 2) == []
    monkeypatch.setattr(toolchain, "is_installed", lambda: False)
    with Card(capability=(7, 5)):
        assert machine("cuda", "T4, 591.1\n" * 3, visible="0,1") == ["hidden_devices", "no_triton", "no_bf16"]
