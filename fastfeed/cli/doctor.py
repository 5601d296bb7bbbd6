"""`fastfeed doctor`: which device and backend will be used, why, and the cure for each thing that holds them back."""

import json
import os
import platform
import subprocess
import warnings
from dataclasses import asdict, dataclass

import torch

import fastfeed
from fastfeed import backends
from fastfeed.backends import devices, toolchain
from fastfeed.cli import selftest

OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # for each major version of CUDA
INSTALL = "install a torch that suits it, from https://pytorch.org/get-started/locally/"


@dataclass(frozen=True)
class Finding:
    code: str
    text: str
    cure: str


def nvidia_cards() -> list[tuple[str, str]]:
    """The name and driver version of each card that the driver sees, whatever torch sees."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [(name.strip(), driver.strip()) for name, _, driver in (line.rpartition(",") for line in lines) if name]


def _why_no_cuda() -> list[Finding]:
    cards = nvidia_cards()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    found = []
    if cards and not torch.version.cuda:
        text = f"This torch ({torch.__version__}) is built without CUDA, so it cannot use your {cards[0][0]}."
        found.append(Finding("cpu_only_torch", text, f"Uninstall torch, and {INSTALL}"))
    if cards and torch.version.cuda:
        needed = OLDEST_DRIVER.get(torch.version.cuda.partition(".")[0], 0)
        major = cards[0][1].partition(".")[0]
        if major.isdigit() and int(major) < needed:
            text = f"The NVIDIA driver ({cards[0][1]}) is too old for this torch, built for CUDA {torch.version.cuda}."
            found.append(Finding("old_driver", text, f"Update the driver to {needed} or newer, or {INSTALL}"))
    first = (visible or "").partition(",")[0].strip()
    if visible is not None and not (
        first.startswith(("GPU-", "MIG-")) or (first.isdigit() and int(first) < (len(cards) or 99))
    ):
        text = f"CUDA_VISIBLE_DEVICES={visible!r} hides every card."
        found.append(Finding("hidden_devices", text, "Unset it, or set it to a card's number, counting from 0."))
    if cards and not found:
        text = f"The driver sees your {cards[0][0]}, but CUDA does not start."
        found.append(Finding("cuda_fails", text, "Reboot after a driver update; start a container with --gpus all."))
    if not cards and not torch.backends.mps.is_available():
        cure = "If this machine has an NVIDIA card, install its driver; start a container with --gpus all."
        found.append(Finding("no_gpu", "No GPU was found, so everything runs on the CPU.", cure))
    return found


def _about_the_card(device: torch.device) -> list[Finding]:
    found = []
    if (hidden := len(nvidia_cards()) - torch.cuda.device_count()) > 0:
        text = f"{hidden} card(s) are hidden (CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r})."
        found.append(Finding("hidden_devices", text, "Unset it to use them all, under torchrun."))
    if obstacle := toolchain.obstacle(device):
        text = f"{obstacle[0].upper()}{obstacle[1:]}, so plain torch does the kernels' work: as right, but slower."
        found.append(Finding("no_triton", text, "On Linux or WSL 2, install triton and gcc."))
    if not devices.has_bf16(device):
        cure = "Use fp16 autocast with one GradScaler for the whole run, as `fastfeed train` does."
        found.append(Finding("no_bf16", "This card has no bf16 arithmetic; torch only emulates it, slowly.", cure))
    return found


def findings(device: torch.device) -> list[Finding]:
    found = _about_the_card(device) if device.type == "cuda" else _why_no_cuda()
    if device.type == "mps":
        text = "Apple's GPU (MPS) is used. Triton does not run on it, so plain torch does the work, in fp32."
        found.append(Finding("mps", text, "Nothing to do; the Triton kernels need an NVIDIA or AMD card."))
    if platform.system() == "Windows":
        cure = "Switch a GPU graph from '3D' to 'Cuda' or 'Compute', or run nvidia-smi."
        found.append(
            Finding("task_manager", "Task Manager hides CUDA load by default, so a busy GPU looks idle.", cure)
        )
    return found


def run(as_json: bool) -> int:
    """Returns the exit status: 1 if a kernel gave a wrong result."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's, about the driver: a finding says it better
        device = devices.choose_device(None)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    loss = "triton" if device.type == "cuda" and not toolchain.obstacle(device) else "torch"
    feed = "numba" if backends.feed_backend("auto", device) is backends.Backend.NUMBA else loss
    found = findings(device)
    checks = selftest.run(device)
    if failed := [check for check, outcome in checks.items() if outcome != "ok"]:
        cure = f"Pass backend='torch' and check your results, or {INSTALL}"
        found.append(Finding("wrong_result", f"These failed on {device}: {', '.join(failed)}.", cure))
    versions = {"fastfeed": fastfeed.__version__, "torch": torch.__version__, "cuda": torch.version.cuda}
    if as_json:
        facts = {"device": str(device), "name": name, "backend": feed, "loss_backend": loss, "versions": versions}
        print(json.dumps({**facts, "checks": checks, "findings": list(map(asdict, found))}, indent=2))
    else:
        print(", ".join(f"{package} {version}" for package, version in versions.items() if version))
        print(f"The device is {device} ({name}), the best one that torch can use.")
        print(f"The feed runs on the {feed} backend, and the loss on the {loss} backend.")
        print(*(f"  {check}: {outcome}" for check, outcome in checks.items()), sep="\n")
        print(*(f"\n{finding.text}\n  {finding.cure}" for finding in found), sep="\n")
    return int(bool(failed))
