"""Multiply matrices into a given tensor, which may be fp32 where the operands are 16-bit."""

import functools
import itertools

import numpy as np
import torch

from fastfeed.backends import Backend
from fastfeed.backends.devices import has_bf16
from fastfeed.backends.fast_paths import FastPath, Function, Trial
from fastfeed.upstream.torch import has_onednn_linear, onednn_linear

TILE = 4096  # rows and columns of a result from oneDNN, which allocates it: small enough for malloc to reuse
LARGE = 1 << 30  # multiplications; below this, oneDNN's set-up costs more than it saves


def matmul(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, backend: Backend, *, add: bool = False) -> None:
    """Computes `out = left @ right`, or `out += left @ right`, without rounding to the operands' dtype."""
    device = out.device
    widens = left.dtype != out.dtype and _can_widen(left.dtype, device)
    # Widening is a public op, so a backend that is asked for by name takes it unchecked, as plain torch.
    if widens and (backend is not Backend.AUTO or WIDENING[left.dtype].is_trusted(backend, device)):
        _widening(out, left, right, add)
    elif out.dtype == torch.float32 and out.numel() * len(right) >= LARGE and ONEDNN.is_trusted(backend, device):
        _with_onednn(out, left, right, add)
    else:
        _plain(out, left, right, add)


def _plain(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, add: bool) -> None:
    left = left.to(out.dtype)
    right = right.to(out.dtype)
    if add:
        torch.addmm(out, left, right, out=out)
    else:
        torch.mm(left, right, out=out)


def _widening(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, add: bool) -> None:
    if add:
        torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
    else:
        torch.mm(left, right, out_dtype=out.dtype, out=out)


def _can_widen(dtype: torch.dtype, device: torch.device) -> bool:
    """`out_dtype` exists on CUDA alone, not on every ROCm build, and for bf16 only from Ampere on."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return dtype == torch.float16 or (dtype == torch.bfloat16 and has_bf16(device))


def _with_onednn(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, add: bool) -> None:
    left = left.to(out.dtype)
    right = right.to(out.dtype)
    for rows, columns in itertools.product(*(range(0, size, TILE) for size in out.shape)):
        result = onednn_linear(left[rows : rows + TILE], right.T[columns : columns + TILE])
        tile = out[rows : rows + TILE, columns : columns + TILE]
        if add:
            tile.add_(result)
        else:
            tile.copy_(result)


def _suits_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and bool(torch.backends.mkldnn.enabled) and _onednn_is_faster()


@functools.cache
def _onednn_is_faster() -> bool:
    """torch sends fp32 matmuls to MKL, which is tuned for Intel.

    On an EPYC that has AVX-512, oneDNN takes 0.6 of MKL's time. On one that has not, MKL is the faster.
    """
    has_both = torch.backends.mkl.is_available() and has_onednn_linear()
    processor = torch.cpu.get_capabilities()
    return has_both and "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)


def _trial(dtype: torch.dtype) -> Trial:
    def trial(multiply: Function, device: torch.device) -> list[torch.Tensor]:
        """Multiplies small whole numbers, whose sums are exact in fp32 but not in 16 bits."""
        values = np.random.default_rng(0).integers(-60, 60, (2, 64, 64))
        left, right = torch.from_numpy(values).to(device, dtype)
        out = torch.ones((64, 64), dtype=torch.float32, device=device)
        multiply(out, left, right, False)
        multiply(out, left.T, right, True)
        multiply(out, left, right.T, True)
        return [out]

    return trial


ONEDNN = FastPath("oneDNN matmul", _with_onednn, _plain, _trial(torch.float32), _suits_onednn)
WIDENING = {
    dtype: FastPath(f"{name} matmul into fp32", _widening, _plain, _trial(dtype), functools.partial(_can_widen, dtype))
    for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16))
}
