"""LoRA's share of the linear function: `scale * dropout(x) @ a.T @ b.T`, added to each adapted layer's output.

The A matrices share one matmul. Backward keeps N x rank values for each layer. Dropout's masks follow from a seed, so
backward makes them again.

A matmul of so little depth takes as long as its bytes do. So it goes first where it can, and only writes its result,
which the frozen matmul then reads while it computes. As extra depth of that matmul, B would cost less still, but the
frozen weight would no longer be contiguous, which safetensors and FSDP2 need.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from fastfeed.backends.fast_paths import Function, Kernel, sample
from fastfeed.backends.operands import Branch
from fastfeed.models.linear.gradients import Gradients, weight_gradients
from fastfeed.models.ops.norm import dropped
from fastfeed.models.ops.running import run, wide
from fastfeed.upstream.torch import copy_all

Tensors = Sequence[torch.Tensor]


class Adapter(NamedTuple):
    a: torch.Tensor  # [rank, in]
    b: torch.Tensor  # [out, rank]
    scale: float
    dropout: float


def down(adapters: Sequence[Adapter], rows: torch.Tensor, seed: torch.Tensor | None) -> Tensors:
    """Multiplies by the A matrices, and returns what `up` and `backward` need. All have one scale and dropout."""
    scale, rate = adapters[0].scale, adapters[0].dropout
    ranks = [each.a.shape[0] for each in adapters]
    a = rows.new_empty((sum(ranks), rows.shape[1]))
    downs = a.split_with_sizes(ranks)
    ups = [rows.new_empty(each.b.shape) for each in adapters]
    copy_all([*downs, *ups], [*(each.a for each in adapters), *(each.b for each in adapters)])  # casts in one launch

    xa = rows.new_empty((rows.shape[0], a.shape[0]))  # scale * x @ a.T
    if seed is None:
        xa.addmm_(rows, a.T, beta=0, alpha=scale)
    else:
        copies = dropouts(rows, rate, seed, len(adapters))
        for part, kept, its_a in zip(xa.split_with_sizes(ranks, 1), copies, downs, strict=True):
            part.addmm_(kept, its_a.T, beta=0, alpha=scale)
    return xa, a, *ups


def up(saved: Tensors, outputs: Tensors, adds: bool) -> None:
    """Adds each adapter's term to its output, or else writes it there."""
    xa, _, *ups = saved
    for output, part, b in zip(outputs, xa.split_with_sizes([each.shape[1] for each in ups], 1), ups, strict=True):
        output.addmm_(part, b.T) if adds else torch.mm(part, b.T, out=output)


def backward(
    adapters: Sequence[Adapter],
    saved: Tensors,
    rows: torch.Tensor,
    d_outputs: Tensors,
    seed: torch.Tensor | None,
    d_rows: torch.Tensor | None,
    wants_input: bool,
    wanted: Sequence[bool],
    adds: bool,
) -> tuple[torch.Tensor | None, Gradients]:
    """Returns the input's gradient, and those of each A and then each B, which `wanted` lists.

    The first is added to `d_rows`. Without dropout, that may be None.
    """
    xa, a, *ups = saved
    count, scale, rate = len(adapters), adapters[0].scale, adapters[0].dropout
    ranks = [each.shape[1] for each in ups]
    d_xa = torch.empty_like(xa)  # the gradient of x @ a.T, without the scale
    d_parts = d_xa.split_with_sizes(ranks, 1)
    d_ups: list[torch.Tensor | None] = []
    for at, part in enumerate(xa.split_with_sizes(ranks, 1)):  # the second matmul may find its operand in the cache
        d_parts[at].addmm_(d_outputs[at], ups[at], beta=0, alpha=scale)
        d_ups += weight_gradients([adapters[at].b], [wanted[count + at]], d_outputs[at].T, part, adds)

    if seed is None:
        if wants_input:
            d_rows = torch.mm(d_xa, a) if d_rows is None else d_rows.addmm_(d_xa, a)
        return d_rows, (*weight_gradients([each.a for each in adapters], wanted[:count], d_xa.T, rows, adds), *d_ups)
    d_downs: list[torch.Tensor | None] = []
    copies = dropouts(rows, rate, seed, count)
    for at, (kept, its_a) in enumerate(zip(copies, a.split_with_sizes(ranks), strict=True)):
        d_downs += weight_gradients([adapters[at].a], [wanted[at]], d_parts[at].T, kept, adds)
        if d_rows is not None:
            torch.mm(d_parts[at], its_a, out=kept)
    if d_rows is not None:
        run(DROPOUT, rows.device, copies, Branch(rows.dtype, None, rate, seed), count, d_rows)
    return d_rows, (*d_downs, *d_ups)


def dropouts(rows: torch.Tensor, rate: float, seed: torch.Tensor, copies: int) -> torch.Tensor:
    """Maps [N, D] to [copies, N, D], each with a mask of its own."""
    return run(DROPOUT, rows.device, rows, Branch(rows.dtype, None, rate, seed), copies, None)


def _dropouts_with_torch(source: torch.Tensor, branch: Branch, copies: int, total: torch.Tensor | None) -> torch.Tensor:
    """Given `total`, it computes the gradient: it masks each of the copies in `source`, and adds them all there."""
    each = dropped(wide(source).expand(copies, -1, -1), branch)
    return each.to(source.dtype) if total is None else total.add_(each.sum(0))


def _trial(function: Function, device: torch.device) -> list[torch.Tensor]:
    """Runs each direction, on more than one strip and more than one program."""
    branch = Branch(torch.bfloat16, None, 0.25, torch.tensor([0x1234_5678_9ABC_DEF0], device=device))
    rows = sample(device, 0, 9, 304, dtype=torch.bfloat16)
    copies, total = sample(device, 1, 4, 9, 304, dtype=torch.float16).split([3, 1])
    return [function(rows, branch, 3, None), function(copies, branch, 3, total[0])]


DROPOUT = Kernel("adapters' dropout", "fastfeed.kernels.dropout:run", _dropouts_with_torch, _trial)
