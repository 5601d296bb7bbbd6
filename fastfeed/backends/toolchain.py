"""Whether Triton can build kernels for a device."""

import functools
import importlib
import os
import shutil

import torch

OLDEST_CARD = (7, 5)  # Turing: the oldest target that the kernels are compiled for in the tests


def obstacle(device: torch.device) -> str | None:
    """Why Triton cannot run on `device`, or None. CPU and meta tensors are let through, for its interpreter."""
    if device.type not in ("cuda", "cpu", "meta"):
        return f"Triton has no backend for {device.type}"
    if not is_installed():
        return "Triton is not installed (it ships for Linux only)"
    if device.type != "cuda":
        return None
    if not torch.version.hip and (card := torch.cuda.get_device_capability(device)) < OLDEST_CARD:
        return f"this card has compute capability {card[0]}.{card[1]}, and the kernels need 7.5"
    return None if has_c_compiler() else "Triton builds its launcher with a C compiler, and none is on the PATH"


@functools.cache
def is_installed() -> bool:
    try:
        importlib.import_module("triton")
    except ImportError:
        return False
    return True


@functools.cache
def has_c_compiler() -> bool:
    return "CC" in os.environ or any(shutil.which(name) for name in ("gcc", "clang", "cl"))
