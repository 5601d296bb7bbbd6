"""Decide whether the data lives on the device or stays on the host, and make room for it there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from fastfeed.backends import Backend
from fastfeed.backends.devices import CPU, free_bytes
from fastfeed.backends.fast_paths import FeedKernel
from fastfeed.feed.options import Options
from fastfeed.notices import notice

SHARE_OF_TOTAL = 0.25  # the model, its optimizer and its activations need the rest
SHARE_OF_FREE = 0.5


class DoesNotFit(MemoryError, ValueError):
    """The data is larger than the device's free memory."""


class Placement(NamedTuple):
    """Says where the data lives, and which backend builds batches there."""

    device: torch.device
    backend: Backend
    staged: bool = False  # whether a thread builds the batches on the host, and then sends them to the feed's device

    def check(self, kernel: FeedKernel) -> None:
        """Run a kernel's first-use check while the feed is being built, so that it delays no batch."""
        kernel.is_trusted(self.backend, self.device)

    def run(self, kernel: FeedKernel, *arguments: Any) -> Any:
        if self.backend is Backend.NUMBA:
            return kernel.with_numba(*arguments)
        return kernel.run(self.backend, self.device, *arguments)


HOST = Placement(CPU, Backend.NUMBA, staged=True)


def place(options: Options, staged: bool) -> Placement:
    if staged:
        return HOST._replace(backend=Backend.TORCH) if options.backend is Backend.TORCH else HOST
    return Placement(options.device, options.backend)


def stays_on_host(measure: Callable[[], int], on_disk: bool, options: Options) -> bool:
    """Decide where the data lives. `measure` returns its bytes, and is called only if they matter."""
    device = options.device
    if device.type == "meta" or (device.type == "cpu" and not on_disk):
        return False  # there is nowhere else
    if options.residency != "auto":
        return options.residency == "host"
    nbytes = measure()
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    free = free_bytes(device)
    if free is None or nbytes <= min(SHARE_OF_TOTAL * total, SHARE_OF_FREE * free):
        return False
    notice(
        f"the data ({nbytes:,} bytes) would crowd out the model on {device} ({free:,} bytes free), so it stays "
        f"{'on disk' if on_disk else 'in host memory'} and is read ahead; pass residency='device' to load it anyway"
    )
    return True


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    needed = count * dtype.itemsize
    free = free_bytes(device)
    cure = "pass it as a file or a memory map" if device.type == "cpu" else "pass residency='host'"
    problem = DoesNotFit(f"the data needs {needed:,} bytes on {device} and {free or 0:,} are free; {cure}")
    if free is not None and needed > free:
        raise problem
    if device.type == "cpu" and count:  # numpy asks for huge pages, which save a shuffled read its TLB misses
        return torch.from_numpy(np.empty(needed, np.uint8)).view(dtype)
    try:
        return torch.empty(count, dtype=dtype, device=device)
    except torch.OutOfMemoryError as error:  # there is enough memory, but not in one piece
        raise problem from error
