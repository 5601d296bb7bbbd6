"""Hold each column's values as integers of the fewest bytes."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fastfeed.feed.residency import Placement, allocate
from fastfeed.source.tables.columns import Column, torch_dtype
from fastfeed.source.tables.table import Table
from fastfeed.source.values.flat import chunks

SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _word(dtype: torch.dtype) -> torch.dtype:
    """The integer that carries a dtype's bits."""
    return SIGNED[min(dtype.itemsize, 8)]


@dataclass(frozen=True)
class Encoding:
    """A gather only widens integers and adds `bias`. Every other dtype passes through it as its bits."""

    dtype: torch.dtype  # in batches
    rounded: torch.dtype  # `dtype`, or the 16-bit float that stands for it
    stored: torch.dtype  # a signed integer
    bias: int = 0  # centres the values, so that ids up to 50,256 beside -100 still take 2 bytes

    @property
    def gathered(self) -> torch.dtype:
        return _word(self.rounded)

    @property
    def words(self) -> int:
        """The integers in one value: 2 for complex128."""
        return self.rounded.itemsize // self.gathered.itemsize

    def nbytes(self, column: Column) -> int:
        return len(column.values) * self.words * self.stored.itemsize

    def word(self, value: float) -> int:
        """The integer that a gather writes for a value."""
        return int(torch.tensor(value, dtype=self.rounded, device="cpu").view(self.gathered))

    def decode(self, gathered: torch.Tensor) -> torch.Tensor:
        return gathered.view(self.rounded).to(self.dtype)


def choose_encodings(table: Table) -> dict[Any, Encoding]:
    return {
        name: _choose(column, None if name == "labels" else table.stored_as) for name, column in table.columns.items()
    }


def _choose(column: Column, stored_as: torch.dtype | None) -> Encoding:
    dtype = column.dtype
    if dtype not in SIGNED.values():
        rounded = stored_as if stored_as and dtype in (torch.float32, torch.float64) else dtype
        return Encoding(dtype, rounded, _word(rounded))
    ranges = [(int(values.min()), int(values.max())) for _, values in chunks(column.values)]
    low = min(low for low, _ in ranges)
    high = max(high for _, high in ranges)
    size = next(size for size in SIGNED if high - low < 1 << 8 * size)
    bias = 0 if size == dtype.itemsize else (low + high + 1) // 2
    return Encoding(dtype, dtype, SIGNED[size], bias)


def load(name: Any, column: Column, encoding: Encoding, placement: Placement) -> tuple[torch.Tensor, Encoding]:
    """The stored values and their encoding. On the host, a memory map of the column's own dtype stays as it is."""
    if placement.staged and encoding.rounded == encoding.dtype and (mapped := _mapped(column)) is not None:
        return mapped, Encoding(column.dtype, column.dtype, mapped.dtype)
    out = allocate(len(column.values) * encoding.words, encoding.stored, placement.device)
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
    return out, encoding


def _mapped(column: Column) -> torch.Tensor | None:
    values = column.values.mapping() if hasattr(column.values, "mapping") else None
    if values is None or not (values.dtype.isnative and values.flags.aligned):
        return None
    if torch_dtype(values.dtype) != column.dtype:
        return None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # and nothing writes to it
        return torch.from_numpy(values.view(f"i{_word(column.dtype).itemsize}"))
