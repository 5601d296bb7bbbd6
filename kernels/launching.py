"""Launch a kernel again without Triton's JIT front end, which takes the host longer than the launch does."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.runtime import driver

from fastfeed.upstream.triton import bare_launch, has_launch_hook

POINTER_ALIGN = 16  # bytes; Triton compiles other code for a pointer that is a multiple of this
MOST_SIGNATURES = 4096  # each new shape of batch adds a few


class Launcher:
    """Keeps the compiled kernel for each *signature*: all of a launch but its tensors' addresses.

    The kernel takes its pointers first, and then its scalars and constants.
    """

    def __init__(self, kernel: triton.JITFunction) -> None:
        self._kernel = kernel
        self._compiled: dict[tuple[Any, ...], tuple[Callable[..., None], tuple[Any, ...]]] = {}

    def launch(
        self,
        device: torch.device,
        grid: tuple[int, int, int],
        warps: int,
        tensors: tuple[torch.Tensor | None, ...],
        scalars: tuple[Any, ...],
    ) -> None:
        if device.index is not None and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):  # Triton launches on the current GPU, wherever its tensors are
                return self.launch(device, grid, warps, tensors, scalars)
        gpus = driver.active
        current = gpus.get_current_device()
        pointers = [None if each is None else (each.dtype, each.data_ptr() % POINTER_ALIGN == 0) for each in tensors]
        signature = current, grid, warps, scalars, *pointers
        if (known := self._compiled.get(signature)) and not has_launch_hook():
            launch, leading = known
            return launch(gpus.get_current_stream(current), *leading, *tensors, *scalars)

        compiled = self._kernel[grid](*tensors, *scalars, num_warps=warps)
        if len(self._compiled) >= MOST_SIGNATURES:
            self._compiled.clear()
        # Triton's interpreter compiles nothing. For AMD, the code also depends on the size of each storage.
        if compiled is not None and compiled.metadata.target.backend == "cuda":
            self._compiled[signature] = bare_launch(compiled, grid)
