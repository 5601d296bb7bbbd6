"""Decide whether a layer's kernel may run, and run it or its reference."""

from typing import Any

import torch

from fastfeed.backends import Backend, is_switched_to_torch, toolchain
from fastfeed.backends.fast_paths import Kernel
from fastfeed.upstream.torch import is_in_func_transform

PLAIN = (torch.Tensor, torch.nn.Parameter)
FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # the kernels compute in fp32


def is_eager() -> bool:
    """False under a compiler, which fuses by itself, or a tracer or torch.func, which cannot follow a kernel."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_func_transform())


def suits(device: torch.device) -> bool:
    return toolchain.suits(device) and not is_switched_to_torch()


def is_trusted(kernel: Kernel, device: torch.device) -> bool:
    return kernel.is_trusted(Backend.AUTO, device)


def takes(kernel: Kernel, first: Any, *others: Any) -> bool:
    """Whether `kernel` may run on these tensors. Any but the first may be None."""
    if type(first) not in PLAIN or torch.compiler.is_dynamo_compiling():
        return False
    device = first.device
    for each in (first, *others):
        if each is not None and not (
            type(each) in PLAIN and each.dtype in FLOATS and each.device == device and each.ndim and each.numel()
        ):
            return False
    return is_trusted(kernel, device)


def run(kernel: Kernel, device: torch.device, *arguments: Any) -> Any:
    """Runs a kernel from an autograd function. `create_graph=True` gets the reference, which has a gradient."""
    return kernel.run(Backend.TORCH if torch.is_grad_enabled() else Backend.AUTO, device, *arguments)


def autocast_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    kind = "cuda" if tensor.is_cuda else "cpu"  # `device.type` takes ten times as long
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def gradient_dtype(*weights: torch.Tensor | None) -> torch.dtype:
    """Returns the dtype that these weights keep their gradients in, or fp32 if they differ."""
    kept = {(each.is_leaf and each.grad_dtype) or each.dtype for each in weights if each is not None}
    return kept.pop() if len(kept) == 1 else torch.float32


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor in at least fp32."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
