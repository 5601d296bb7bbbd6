"""Choose a device and the backend that runs on it, and tell what the device can do."""

import contextlib
import os
from enum import Enum
from typing import Any

import psutil
import torch

from fastfeed.arguments import one_of
from fastfeed.backends import toolchain
from fastfeed.launcher import local_rank
from fastfeed.notices import notice

CPU = torch.device("cpu")
OLDEST_BF16_GPU = (8, 0)  # Ampere: older GPUs only emulate bf16
SWITCH = "FASTFEED_BACKEND"  # the environment variable that sends everything to plain torch


class Backend(Enum):
    AUTO = "auto"  # each fast path that passes its check on the device, and plain torch for the rest
    TRITON = "triton"
    NUMBA = "numba"
    TORCH = "torch"


def feed_backend(name: str, device: torch.device) -> Backend:
    """Returns the backend that builds batches."""
    backend = _choose_backend(one_of("backend", name, "auto", "triton", "numba", "torch"), device)
    if backend is Backend.NUMBA and device.type != "cpu":
        raise ValueError(f"backend='numba' runs on the CPU, not on {device}; use backend='auto'")
    return Backend.NUMBA if backend is Backend.AUTO and device.type == "cpu" else backend


def loss_backend(name: str, device: torch.device) -> Backend:
    """Returns the backend that turns logits into losses and gradients."""
    return _choose_backend(one_of("backend", name, "auto", "triton", "torch"), device)


def is_switched_to_torch() -> bool:
    return one_of(SWITCH, os.environ.get(SWITCH, "").strip().lower() or "auto", "auto", "torch") == "torch"


def _choose_backend(name: str, device: torch.device) -> Backend:
    if is_switched_to_torch():
        if name not in ("auto", "torch"):
            notice(f"{SWITCH}=torch overrides backend={name!r}; unset it to use that backend")
        return Backend.TORCH
    if name == "triton" and (obstacle := toolchain.obstacle(device)):
        raise ValueError(f"backend='triton' cannot run: {obstacle.cause}; use backend='auto', or {obstacle.cure}")
    return Backend(name)


def choose_device(device: torch.device | str | int | None) -> torch.device:
    """`None` means CUDA, else MPS, else the CPU. An accelerator always comes back with its index."""
    if device is None and torch.cuda.is_available():  # the GPU that the process has chosen, or else its rank's own
        return torch.device("cuda", torch.cuda.current_device() or local_rank() % torch.cuda.device_count())
    if device is None:
        device = "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a device; use 'cuda', 'cuda:1', 'mps' or 'cpu'") from error
    if chosen.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (chosen.index or 0) >= count:
            raise ValueError(f"device={device!r}, but torch sees {count} CUDA devices; leave `device` out")
        return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen
    if chosen.type == "mps":
        if not torch.backends.mps.is_available():
            raise ValueError("device='mps', but torch finds no MPS device; leave `device` out")
        return torch.device("mps", 0)
    is_available = getattr(getattr(torch, chosen.type, None), "is_available", lambda: False)
    if chosen.type != "meta" and not is_available():
        raise ValueError(f"device={device!r} is not available to this torch; leave `device` out")
    return CPU if chosen.type == "cpu" else chosen


def has_bf16(device: torch.device) -> bool:
    """Whether a CUDA GPU multiplies bf16 natively. `torch.cuda.is_bf16_supported` also counts emulation."""
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= OLDEST_BF16_GPU


def precision_for(device: torch.device) -> torch.dtype:
    """Returns the dtype to train in."""
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if has_bf16(device) else torch.float16


def free_bytes(device: torch.device) -> int | None:
    """Returns how many bytes a new allocation on `device` could take, or None if that is not known."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    return psutil.virtual_memory().available if device.type in ("cpu", "mps") else None


def launch_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes `device` the current GPU. Triton launches on that one, wherever its tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded into a CUDA graph."""
    with launch_on(device):
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
