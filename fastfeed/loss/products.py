"""Matrix products of 16-bit operands that give an fp32 result."""

import torch

from fastfeed.backends import has_bf16


def _has_wide_output(operand: torch.Tensor) -> bool:
    """`out_dtype` exists on CUDA alone, not on every ROCm build, and for bf16 only from Ampere on."""
    if operand.device.type != "cuda" or torch.version.hip:
        return False
    return operand.dtype == torch.float16 or has_bf16(operand.device)


def wide_product(out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, add: bool = False) -> None:
    """`out = left @ right`, or `out += left @ right`, with no rounding to the operands' dtype on the way."""
    if left.dtype != out.dtype and _has_wide_output(left):
        if add:
            torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
        else:
            torch.mm(left, right, out_dtype=out.dtype, out=out)
    elif add:
        torch.addmm(out, left.to(out.dtype), right.to(out.dtype), out=out)
    else:
        torch.mm(left.to(out.dtype), right.to(out.dtype), out=out)
