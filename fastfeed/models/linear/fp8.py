"""Multiply by a frozen weight in fp8, with a scale for each row of either operand.

A GPU's fp8 matmul reads both operands along their rows. So the weight is quantized twice, once for each direction.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from fastfeed.backends import toolchain
from fastfeed.backends.fast_paths import Function, Kernel
from fastfeed.constants import FP8_LARGEST
from fastfeed.models.ops.running import run

OLDEST_GPU = (8, 9)
ALIGN = 16  # values in a row, which the matmul requires
# A matmul saves time in proportion to in x out, and quantizing its operand costs in proportion to in + out.
# On an H200 the two are level at a ratio of about 400.
LEAST_RATIO = 512
PIECE = 1 << 24  # values that are quantized at once, so that no fp32 copy of a whole weight is made


class Rows(NamedTuple):
    """A matrix, as `values * scales`."""

    values: torch.Tensor  # e4m3 [N, D]
    scales: torch.Tensor  # fp32 [N, 1]


class Quantized:
    """The weights of layers that read one input, as one matrix. A copy or a pickle of a model holds None instead."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        matrix = torch.cat([weight.detach() for weight in weights])
        self.count = len(weights)
        self.forward = quantized(matrix)
        self.backward = quantized(matrix.T)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def suits(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and toolchain.suits(device) and torch.cuda.get_device_capability(device) >= OLDEST_GPU


def gains(outputs: int, inputs: int) -> bool:
    return outputs % ALIGN == inputs % ALIGN == 0 and outputs * inputs >= LEAST_RATIO * (outputs + inputs)


def quantized(matrix: torch.Tensor) -> Rows:
    out = Rows(
        matrix.new_empty(matrix.shape, dtype=torch.float8_e4m3fn),
        matrix.new_empty((len(matrix), 1), dtype=torch.float32),
    )
    step = max(PIECE // matrix.shape[1], 1)
    for piece, values, scales in zip(matrix.split(step), out.values.split(step), out.scales.split(step), strict=True):
        wide = piece.float()
        scales.copy_(wide.abs().amax(1, keepdim=True).clamp(min=torch.finfo().tiny * FP8_LARGEST) / FP8_LARGEST)
        values.copy_(wide / scales)
    return out


def multiply(rows: torch.Tensor, weight: Rows, bias: torch.Tensor | None, is_forward: bool) -> torch.Tensor:
    """Returns `rows @ weight.T + bias` in bf16. rows: [N, D], with a stride of 1 along D."""
    return run(MATMUL, rows.device, rows, *weight, bias, is_forward)


def _with_torch(
    rows: torch.Tensor, values: torch.Tensor, scales: torch.Tensor, bias: torch.Tensor | None, _: bool
) -> torch.Tensor:
    left = quantized(rows)
    with torch.autocast(rows.device.type, enabled=False):
        out = (left.values.float() @ values.float().T) * left.scales * scales.T
    return (out if bias is None else out + bias).bfloat16()


def _trial(function: Function, device: torch.device) -> list[torch.Tensor]:
    """Multiplies values that fp8 holds exactly, so that no rounding can go either way. One row is all 0."""
    random = np.random.default_rng(0)
    values = torch.from_numpy(random.integers(-7, 8, (51, 80))).float()
    values[:, 0] = 7
    values[2] = 0
    rows, weight = (values * 2.0 ** torch.from_numpy(random.integers(-2, 3, (51, 1)))).bfloat16().split([19, 32])
    rows, weight, bias = rows.to(device), weight.to(device), weight[:, 1].contiguous().to(device)
    return [function(rows, *quantized(weight), each, each is not None) for each in (bias, None)]


MATMUL = Kernel("fp8 matmul", "fastfeed.kernels.fp8:run", _with_torch, _trial, suits)
