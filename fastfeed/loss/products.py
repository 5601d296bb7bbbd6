"""Matrix products into a given tensor, which may be fp32 where the operands are 16-bit."""

import functools
import itertools

import torch

from fastfeed.backends.devices import has_bf16

TILE = 4096  # rows and columns of a result from oneDNN, which allocates it: small enough for malloc to reuse
LARGE = 1 << 30  # multiplications; below this, oneDNN's set-up costs more than it saves


def _has_wide_output(operand: torch.Tensor) -> bool:
    """`out_dtype` exists on CUDA alone, not on every ROCm build, and for bf16 only from Ampere on."""
    if operand.device.type != "cuda" or torch.version.hip:
        return False
    return operand.dtype == torch.float16 or has_bf16(operand.device)


@functools.cache
def _onednn_is_faster() -> bool:
    """torch sends fp32 products to MKL, which is tuned for Intel. On an EPYC, oneDNN takes 0.6 of its time."""
    backends = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return backends and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _with_onednn(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, add: bool) -> None:
    for rows, columns in itertools.product(*(range(0, size, TILE) for size in out.shape)):
        operands = left[rows : rows + TILE], right.T[columns : columns + TILE]
        result = torch.ops.mkldnn._linear_pointwise(*operands, None, "none", [], "")
        tile = out[rows : rows + TILE, columns : columns + TILE]
        if add:
            tile.add_(result)
        else:
            tile.copy_(result)


def product(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, add: bool = False) -> None:
    """`out = left @ right`, or `out += left @ right`, with no rounding to the operands' dtype on the way."""
    if left.dtype != out.dtype and _has_wide_output(left):
        if add:
            torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
        else:
            torch.mm(left, right, out_dtype=out.dtype, out=out)
        return
    left = left.to(out.dtype)
    right = right.to(out.dtype)
    large = out.device.type == "cpu" and out.dtype == torch.float32 and out.numel() * len(right) >= LARGE
    if large and torch.backends.mkldnn.enabled and _onednn_is_faster():
        _with_onednn(out, left, right, add)
    elif add:
        torch.addmm(out, left, right, out=out)
    else:
        torch.mm(left, right, out=out)
