"""One step of work, written for each backend."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastfeed.backends import Backend, toolchain


@dataclass(frozen=True)
class Kernel:
    """All the versions take the same arguments, and give the same result."""

    with_triton: str  # "module:function", imported only when it is used
    with_torch: Callable[..., Any]
    with_numba: Callable[..., Any] | None = None

    def run(self, backend: Backend, device: torch.device, *arguments: Any) -> Any:
        if backend is Backend.NUMBA and self.with_numba:
            return self.with_numba(*arguments)
        suits = backend is Backend.AUTO and device.type == "cuda" and not toolchain.obstacle(device)
        if suits or backend is Backend.TRITON:
            return pkgutil.resolve_name(self.with_triton)(*arguments)
        return self.with_torch(*arguments)
