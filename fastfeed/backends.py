"""The one place that chooses a device and the backend that runs on it."""

import contextlib
import functools
import importlib
import os
import shutil
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import torch

from fastfeed.ranks import local_rank

Function = TypeVar("Function", bound=Callable[..., Any])

OLDEST_TRITON_CARD = (7, 5)  # Turing: the oldest target that the kernels are compiled for in the tests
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
    present = getattr(getattr(torch, chosen.type, None), "is_available", lambda: False)
    if chosen.type != "meta" and not present():
        raise ValueError(f"device={device!r} is not available to this torch; leave `device` out")
    return torch.device("cpu") if chosen.type == "cpu" else chosen


def feed_backend(name: str, device: torch.device) -> str:
    """The backend that gathers batches: "triton", "numba" or "torch"."""
    if name == "numba" and device.type != "cpu":
        raise ValueError(f"backend='numba' runs on the CPU, not on {device}; use backend='auto'")
    if name in ("auto", "numba") and device.type == "cpu":
        return "numba"
    return _triton_or_torch(name, device, "'auto', 'triton', 'numba' or 'torch'")


def loss_backend(name: str, device: torch.device) -> str:
    """The backend that turns logits into losses and gradients: "triton" or "torch"."""
    return _triton_or_torch(name, device, "'auto', 'triton' or 'torch'")


def _triton_or_torch(name: str, device: torch.device, choices: str) -> str:
    if name == "auto":
        return "triton" if device.type == "cuda" and not triton_obstacle(device) else "torch"
    if name not in ("triton", "torch"):
        raise ValueError(f"backend={name!r} is unknown; use {choices}")
    if name == "triton" and (obstacle := triton_obstacle(device)):
        raise ValueError(f"backend='triton' cannot run: {obstacle}; use backend='auto'")
    return name


def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run on `device`, or None. CPU and meta tensors are let through, for its interpreter."""
    if device.type not in ("cuda", "cpu", "meta"):
        return f"Triton has no backend for {device.type}"
    if obstacle := _import_obstacle():
        return obstacle
    if device.type != "cuda":
        return None
    if not torch.version.hip and (card := torch.cuda.get_device_capability(device)) < OLDEST_TRITON_CARD:
        return f"this card has compute capability {card[0]}.{card[1]}, and the kernels need 7.5"
    return None if _has_c_compiler() else "Triton builds its launcher with a C compiler, and none is on the PATH"


@functools.cache
def _import_obstacle() -> str | None:
    try:
        importlib.import_module("triton")
    except ImportError:
        return "Triton is not installed (it ships for Linux only)"
    return None


@functools.cache
def _has_c_compiler() -> bool:
    return "CC" in os.environ or any(shutil.which(name) for name in ("gcc", "clang", "cl"))


def has_bf16(device: torch.device) -> bool:
    """Whether a CUDA card multiplies bf16 natively. `torch.cuda.is_bf16_supported` also counts emulation."""
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= OLDEST_BF16_CARD


def launch_on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current card, whichever one its tensors are on: make that `device`."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def compiled(function: Function) -> Function:
    """`numba.njit`, cached on disk wherever a folder can be written.

    numba notices changes to the function's own file only. So a compiled function takes nothing from another file
    but what a saved format fixes for good.
    """
    try:
        return cast(Function, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:  # a read-only install and a read-only home
        return cast(Function, numba.njit(nogil=True)(function))
