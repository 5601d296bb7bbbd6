"""Choose the backend that does the work on a device."""

from enum import Enum

import torch

from fastfeed.arguments import one_of
from fastfeed.backends import toolchain


class Backend(Enum):
    AUTO = "auto"  # each fast path that suits the device, and plain torch for the rest
    TRITON = "triton"
    NUMBA = "numba"
    TORCH = "torch"


def feed_backend(name: str, device: torch.device) -> Backend:
    """The backend that builds batches."""
    backend = _choose(one_of("backend", name, "auto", "triton", "numba", "torch"), device)
    if backend is Backend.NUMBA and device.type != "cpu":
        raise ValueError(f"backend='numba' runs on the CPU, not on {device}; use backend='auto'")
    return Backend.NUMBA if backend is Backend.AUTO and device.type == "cpu" else backend


def loss_backend(name: str, device: torch.device) -> Backend:
    """The backend that turns logits into losses and gradients."""
    return _choose(one_of("backend", name, "auto", "triton", "torch"), device)


def _choose(name: str, device: torch.device) -> Backend:
    if name == "triton" and (obstacle := toolchain.obstacle(device)):
        raise ValueError(f"backend='triton' cannot run: {obstacle}; use backend='auto'")
    return Backend(name)
