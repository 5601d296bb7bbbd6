"""The corpus stage for columns: each one's values as integers of the fewest bytes, on the device."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastfeed.corpus import allocate
from fastfeed.source.columns import Column, torch_dtype
from fastfeed.source.flat import chunks

SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Encoding:
    """A gather only widens integers and adds `bias`. Every other dtype passes through it as its bits."""

    dtype: torch.dtype  # in batches
    rounded: torch.dtype  # `dtype`, or the 16-bit float that stands for it
    stored: torch.dtype  # a signed integer
    bias: int = 0  # centres the values, so that ids up to 50,256 beside -100 still take 2 bytes

    @property
    def gathered(self) -> torch.dtype:
        return SIGNED[min(self.rounded.itemsize, 8)]

    @property
    def words(self) -> int:
        """The integers in one value: 2 for complex128."""
        return self.rounded.itemsize // self.gathered.itemsize

    def decode(self, gathered: torch.Tensor) -> torch.Tensor:
        return gathered.view(self.rounded).to(self.dtype)


def choose(column: Column, stored_as: torch.dtype | None) -> Encoding:
    dtype = column.dtype
    if dtype not in SIGNED.values():
        rounded = stored_as if stored_as and dtype in (torch.float32, torch.float64) else dtype
        return Encoding(dtype, rounded, SIGNED[min(rounded.itemsize, 8)])
    ranges = [(int(values.min()), int(values.max())) for _, values in chunks(column.values)]
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    size = next(size for size in SIGNED if high - low < 1 << 8 * size)
    return Encoding(dtype, dtype, SIGNED[size], 0 if size == dtype.itemsize else (low + high + 1) // 2)


def load(name: Any, column: Column, encoding: Encoding, device: torch.device) -> torch.Tensor:
    out = allocate(len(column.values) * encoding.words, encoding.stored, device)
    for start, chunk in chunks(column.values):
        values = torch.from_numpy(np.array(chunk, chunk.dtype.newbyteorder("=")))
        rounded = values.to(encoding.rounded)
        if encoding.rounded != encoding.dtype and (lost := rounded.isinf() & values.isfinite()).any():
            raise ValueError(
                f"column {name!r} holds {values[lost][0].item():g}, which is too large for {encoding.rounded}; "
                "scale it, or pass dtype=torch.bfloat16"
            )
        words = (rounded.view(encoding.gathered) - encoding.bias).to(encoding.stored)
        out[start * encoding.words :][: len(words)].copy_(words)
    return out


def in_place(column: Column) -> tuple[torch.Tensor, Encoding] | None:
    """A column's values where they lie, if that is one memory map of its own dtype."""
    values = column.values.mapping() if hasattr(column.values, "mapping") else None
    if (
        values is None
        or not (values.dtype.isnative and values.flags.aligned)
        or torch_dtype(values.dtype) != column.dtype
    ):
        return None
    encoding = Encoding(column.dtype, column.dtype, SIGNED[min(column.dtype.itemsize, 8)])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # and nothing writes to it
        return torch.from_numpy(values.view(f"i{encoding.stored.itemsize}")), encoding
