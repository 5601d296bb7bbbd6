"""Reuse large host buffers. A fresh one is paid for page by page, which costs more than filling it."""

import weakref

import numpy as np
import torch

WORTHWHILE = 4 << 20  # bytes; malloc keeps smaller ones by itself


class Recycler:
    """Memory comes back only when torch has let go of it: when no batch, and no view of one, is left."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def empty(self, shape: tuple[int, int], dtype: torch.dtype) -> torch.Tensor:
        """dtype: a signed integer."""
        kind = f"i{dtype.itemsize}"
        size = shape[0] * shape[1] * dtype.itemsize
        if size < WORTHWHILE:
            return torch.from_numpy(np.empty(shape, kind))
        memory = self._free.pop() if self._free else None
        if memory is None or len(memory) < size:
            memory = np.empty(size, np.uint8)
        array = memory[:size].view(kind).reshape(shape)
        weakref.finalize(array, _keep, self._free, memory)
        return torch.from_numpy(array)


def _keep(free: list[np.ndarray], memory: np.ndarray) -> None:
    if len(free) < 2:  # a loop holds one batch while the next is made
        free.append(memory)
