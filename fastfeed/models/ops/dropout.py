"""Several dropouts of one tensor. Their masks follow from a seed, so backward makes them again and none is stored."""

import torch

from fastfeed.backends.fast_paths import Function, Kernel, sample
from fastfeed.backends.operands import Branch
from fastfeed.models.ops.norm import dropped
from fastfeed.models.ops.running import run, wide


def dropouts(source: torch.Tensor, branch: Branch, copies: int) -> torch.Tensor:
    """Maps [N, D] to [copies, N, D]. Given [copies, N, D], it returns the gradient: the sum of the masked copies."""
    return run(DROPOUT, source.device, source, branch, copies)


def with_torch(source: torch.Tensor, branch: Branch, copies: int) -> torch.Tensor:
    each = dropped(wide(source).expand(copies, -1, -1), branch)
    return (each.sum(0) if source.ndim == 3 else each).to(source.dtype)


def _trial(function: Function, device: torch.device) -> list[torch.Tensor]:
    """Runs each direction, on more than one strip and more than one program."""
    branch = Branch(torch.bfloat16, None, 0.25, torch.tensor([0x1234_5678_9ABC_DEF0], device=device))
    sources = sample(device, 0, 9, 304, dtype=torch.bfloat16), sample(device, 1, 3, 9, 304, dtype=torch.float16)
    return [function(source, branch, 3) for source in sources]


DROPOUT = Kernel("adapters' dropout", "fastfeed.kernels.dropout:run", with_torch, _trial)
