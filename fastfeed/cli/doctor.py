"""`fastfeed doctor`: checks the kernels on this machine, and names each thing that holds it back, with the cure."""

import functools
import json
import os
import platform
import re
import subprocess
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.nn.functional as F

import fastfeed
from fastfeed import FastFeed, backends, cross_entropy, fuse, linear_cross_entropy, mix
from fastfeed.backends import devices, fast_paths, toolchain
from fastfeed.backends.devices import precision_for
from fastfeed.backends.fast_paths import FastPath, Kernel
from fastfeed.feed.tokens.gather import GATHER
from fastfeed.loss.rows import CROSS_ENTROPY
from fastfeed.source.as_table import describe
from fastfeed.source.builders import with_masking
from fastfeed.source.table import Masking

OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}  # for each major version of CUDA
TORCH_PAGE = "https://pytorch.org/get-started/locally/"
INSTALL = f"install a torch that suits this machine, from {TORCH_PAGE}"
DOCUMENTS = [[(n * 7919 + k * 104_729) % 50_257 for k in range(1 + n * 13 % 90)] for n in range(40)]
GRAPH_STEPS = 4  # enough to warm up, capture and replay


@dataclass(frozen=True)
class Finding:
    code: str
    text: str
    cure: str


def nvidia_gpus() -> list[tuple[str, str]]:
    """Returns the name and driver version of each GPU that the driver sees, whatever torch sees."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    return [(name.strip(), driver.strip()) for name, _, driver in (line.rpartition(",") for line in lines) if name]


def _why_no_cuda() -> list[Finding]:
    gpus = nvidia_gpus()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    found = []
    if gpus and not torch.version.cuda:
        text = f"This torch ({torch.__version__}) is built without CUDA, so it cannot use your {gpus[0][0]}."
        found.append(Finding("cpu_only_torch", text, f"Uninstall torch, and {INSTALL}"))
    if gpus and torch.version.cuda:
        needed = OLDEST_DRIVER.get(torch.version.cuda.partition(".")[0], 0)
        major = gpus[0][1].partition(".")[0]
        if major.isdigit() and int(major) < needed:
            text = f"The NVIDIA driver ({gpus[0][1]}) is too old for this torch, built for CUDA {torch.version.cuda}."
            found.append(Finding("old_driver", text, f"Update the driver to {needed} or newer, or {INSTALL}"))
    first = (visible or "").partition(",")[0].strip()
    names_a_gpu = first.startswith(("GPU-", "MIG-")) or (first.isdigit() and int(first) < (len(gpus) or 99))
    if visible is not None and not names_a_gpu:
        text = f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU."
        found.append(Finding("hidden_devices", text, "Unset it, or set it to a GPU's number, counting from 0."))
    if gpus and not found:
        text = f"The driver sees your {gpus[0][0]}, but CUDA does not start."
        found.append(Finding("cuda_fails", text, "Reboot after a driver update; start a container with --gpus all."))
    if not gpus and not torch.backends.mps.is_available():
        cure = "If this machine has an NVIDIA GPU, install its driver; start a container with --gpus all."
        found.append(Finding("no_gpu", "No GPU was found, so everything runs on the CPU.", cure))
    return found


def _has_code_for(capability: tuple[int, int]) -> bool:
    """Machine code ("sm_86") runs on later GPUs of its own generation, and PTX ("compute_90") on every later GPU."""
    built = [re.match(r"(sm|compute)_(\d+)(\d)", name) for name in torch.cuda.get_arch_list()]
    targets = [(match[1], (int(match[2]), int(match[3]))) for match in built if match]
    if not targets:  # ROCm, or a build that does not say
        return True
    return any(target <= capability and (kind == "compute" or target[0] == capability[0]) for kind, target in targets)


def _no_code(device: torch.device) -> Finding:
    capability = torch.cuda.get_device_capability(device)
    text = (
        f"This build of torch ({torch.__version__}) has no code for your {torch.cuda.get_device_name(device)}, whose "
        f"compute capability is {capability[0]}.{capability[1]}, so nothing can run on it."
    )
    build = "for CUDA 12.6, the last to support it," if capability < toolchain.OLDEST_GPU else "for the newest CUDA"
    return Finding("no_code_for_card", text, f"Uninstall torch, and install a build {build} from {TORCH_PAGE}")


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _about_the_gpu(device: torch.device) -> Iterator[Finding]:
    if not _has_code_for(torch.cuda.get_device_capability(device)):
        yield _no_code(device)
    if (hidden := len(nvidia_gpus()) - torch.cuda.device_count()) > 0:
        text = f"{hidden} GPU(s) are hidden (CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')!r})."
        yield Finding("hidden_devices", text, "Unset it to use them all, under torchrun.")
    if obstacle := toolchain.obstacle(device):
        text = f"{obstacle.cause}, so plain torch does the kernels' work: as exact, but slower"
        yield Finding("no_triton", _sentence(text), _sentence(obstacle.cure))
    if not devices.has_bf16(device):
        cure = "Use fp16 autocast with one GradScaler for the whole run, as `fastfeed train` does."
        yield Finding("no_bf16", "This GPU has no bf16 arithmetic; torch only emulates it, slowly.", cure)


def findings(device: torch.device) -> list[Finding]:
    """Returns what can be found without running a kernel."""
    found = list(_about_the_gpu(device)) if device.type == "cuda" else _why_no_cuda()
    if device.type == "mps":
        text = "Apple's GPU (MPS) is used. Triton does not run on it, so plain torch does the work, in fp32."
        found.append(Finding("mps", text, "Nothing to do; the Triton kernels need an NVIDIA or AMD GPU."))
    if backends.is_switched_to_torch():
        text = f"{backends.SWITCH}=torch is set, so plain torch does all the work: as exact, but slower."
        found.append(Finding("switched_to_torch", text, "Unset it to use the kernels, and to have them checked here."))
    if platform.system() == "Windows":
        cure = "Switch a GPU graph from '3D' to 'Cuda' or 'Compute', or run nvidia-smi."
        found.append(
            Finding("task_manager", "Task Manager hides CUDA load by default, so a busy GPU looks idle.", cure)
        )
    return found


def _same_batches(data: Callable[[], Any], device: torch.device, **options: Any) -> bool:
    """Compares a feed with one on the CPU. If it is on the CPU itself, the other takes another backend."""
    reference = FastFeed(data(), 4, device="cpu", backend="torch" if device.type == "cpu" else "auto", **options)
    pairs = zip(FastFeed(data(), 4, device=device, **options), reference, strict=True)
    return all(torch.equal(a[name].cpu(), b[name]) for a, b in pairs for name in a if name != "use_cache")


def _masked() -> Any:
    return with_masking(describe(DOCUMENTS), Masking(0.15, 1, 0, 50_257, (0, 1)), tokenizer=None)


def _same_loss(loss_of: Callable[..., torch.Tensor], device: torch.device) -> bool:
    """Compares a loss and its gradients with torch's, in float64 on the CPU."""
    generator = torch.Generator().manual_seed(0)
    dtype = precision_for(device)
    inputs = [torch.randn(rows, 32, generator=generator).div(2).to(dtype) for rows in (8, 50_257)]
    targets = torch.tensor([0, 50_256, -100, 7, 8, 9, 10, 11])
    exact = [tensor.double().requires_grad_() for tensor in inputs]
    given = [tensor.to(device).requires_grad_() for tensor in inputs]
    losses = loss_of(*given, targets.to(device)), F.cross_entropy(exact[0] @ exact[1].T, targets)
    actual, expected = ([loss, *torch.autograd.grad(loss, x)] for loss, x in zip(losses, (given, exact), strict=True))
    tolerance = 1e-3 if dtype == torch.float32 else 2e-2
    return all((a.cpu().double() - b).norm() < tolerance * b.norm() for a, b in zip(actual, expected, strict=True))


END_TO_END: dict[str, Callable[[torch.device], bool]] = {
    "shuffle and gather": functools.partial(_same_batches, lambda: torch.arange(9000), seq_len=512),
    "packing": functools.partial(_same_batches, lambda: DOCUMENTS, seq_len=128, pack=True),
    "mixing": functools.partial(_same_batches, lambda: mix([DOCUMENTS * 5] * 2, [1, 2]), seq_len=128),
    "columns and masking": functools.partial(_same_batches, _masked),
    "linear_cross_entropy": functools.partial(_same_loss, linear_cross_entropy),
    "cross_entropy": functools.partial(_same_loss, lambda h, w, targets: cross_entropy(h @ w.T, targets)),
}


def _run_checks(device: torch.device) -> dict[str, str]:
    """Returns each check's outcome: "ok", or what went wrong."""
    outcomes = {}
    for name, check in END_TO_END.items():
        try:
            outcomes[name] = "ok" if check(device) else "differs from the reference"
        except Exception as error:  # a kernel that does not compile or launch is a finding too
            outcomes[name] = toolchain.describe(error)
    return outcomes


def _try_graphs(device: torch.device) -> str:
    """Trains a tiny model, and says how many of its steps were replayed as CUDA graphs, or why none was."""
    from transformers import LlamaConfig, LlamaModel

    from fastfeed.models.fusion import graphs_in

    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaModel(LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes))
    try:
        [graphs] = graphs_in(fuse(model.to(device), graphs=True))
        for _ in range(GRAPH_STEPS):
            with torch.autocast(device.type, precision_for(device)):
                hidden = model(torch.zeros((1, 16), dtype=torch.int64, device=device)).last_hidden_state
            hidden.sum().backward()
            model.zero_grad()
    except Exception as error:  # the other checks name a broken kernel
        return f"a small model failed to train ({toolchain.describe(error)})"
    return graphs.describe()


def _check_fast_paths(device: torch.device) -> dict[FastPath, toolchain.Obstacle | None]:
    """Runs the check before first use of each fast path that would be tried here. None means that it passed."""
    if backends.is_switched_to_torch():
        return {}
    cannot_build = toolchain.obstacle(device) is not None  # that is a finding of its own
    tried = [path for path in fast_paths.ALL if path.suits(device) and not (cannot_build and isinstance(path, Kernel))]
    return {path: path.check(device) for path in tried}


def _about_failures(verdicts: dict[FastPath, toolchain.Obstacle | None], results: dict[str, str]) -> Iterator[Finding]:
    for failure in dict.fromkeys(filter(None, verdicts.values())):
        names = ", ".join(path.name for path in verdicts if verdicts[path] == failure)
        text = f"Plain torch takes over from the {names}, which {failure.cause}."
        yield Finding("wrong_result", text, _sentence(failure.cure))
    if wrong := [name for name, outcome in results.items() if outcome != "ok"]:
        cure = f"Set {backends.SWITCH}=torch and run this again. If they fail with that too, {INSTALL}"
        yield Finding("wrong_result", f"These failed from end to end: {', '.join(wrong)}.", cure)


def run(as_json: bool) -> int:
    """Returns the exit status: 1 if a check failed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the findings say what torch and the checks would warn of
        device = devices.choose_device(None)
        found = findings(device)
        graphs = None
        if any(finding.code == "no_code_for_card" for finding in found):
            checks = {"torch on this GPU": "has no code for it"}
        else:
            verdicts = _check_fast_paths(device)
            results = _run_checks(device)
            found += _about_failures(verdicts, results)
            checks = {path.name: failure.cause if failure else "ok" for path, failure in verdicts.items()} | results
            graphs = _try_graphs(device) if device.type == "cuda" else None

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    feed, loss = ("triton" if checks.get(kernel.name) == "ok" else "torch" for kernel in (GATHER, CROSS_ENTROPY))
    if backends.feed_backend("auto", device) is backends.Backend.NUMBA:
        feed = "numba"
    versions = {"fastfeed": fastfeed.__version__, "torch": torch.__version__, "cuda": torch.version.cuda}
    if as_json:
        facts = {"device": str(device), "name": name, "backend": feed, "loss_backend": loss, "versions": versions}
        outcome = {"checks": checks, "findings": list(map(asdict, found)), "graphs": graphs}
        print(json.dumps(facts | outcome, indent=2))
    else:
        print(", ".join(f"{package} {version}" for package, version in versions.items() if version))
        print(f"The device is {device} ({name}), the best one that torch can use.")
        print(f"The feed runs on the {feed} backend, and the loss on the {loss} backend.")
        print(*(f"  {check}: {outcome}" for check, outcome in checks.items()), sep="\n")
        if graphs:
            print(f"CUDA graphs: {graphs}")
        print(*(f"\n{finding.text}\n  {finding.cure}" for finding in found), sep="\n")
    return int(any(outcome != "ok" for outcome in checks.values()))
