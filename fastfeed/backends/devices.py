"""Choose a device, and say what it can do."""

import contextlib
from typing import Any

import psutil
import torch

from fastfeed.launcher import local_rank

CPU = torch.device("cpu")
OLDEST_BF16_CARD = (8, 0)  # Ampere: older cards only emulate bf16


def choose_device(device: torch.device | str | int | None) -> torch.device:
    """`None` means CUDA, else MPS, else the CPU. An accelerator always comes back with its index."""
    if device is None and torch.cuda.is_available():  # a card that the process has chosen, or else its rank's own
        return torch.device("cuda", torch.cuda.current_device() or local_rank() % torch.cuda.device_count())
    if device is None:
        device = "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device={device!r} is not a device; use 'cuda', 'cuda:1', 'mps' or 'cpu'") from error
    if chosen.type == "cuda":
        cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (chosen.index or 0) >= cards:
            raise ValueError(f"device={device!r}, but torch sees {cards} CUDA devices; leave `device` out")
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
    """Whether a CUDA card multiplies bf16 natively. `torch.cuda.is_bf16_supported` also counts emulation."""
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= OLDEST_BF16_CARD


def precision_for(device: torch.device) -> torch.dtype:
    """The dtype to train in."""
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if has_bf16(device) else torch.float16


def free_bytes(device: torch.device) -> int | None:
    """What a new allocation on `device` could take, where that is known."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(torch.cuda.get_per_process_memory_fraction(device) * total)
        return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    return psutil.virtual_memory().available if device.type in ("cpu", "mps") else None


def launch_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current card, whichever one its tensors are on: make that `device`."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether work on `device` is being recorded into a CUDA graph."""
    with launch_on(device):
        return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
