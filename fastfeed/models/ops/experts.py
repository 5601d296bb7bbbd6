"""A layer of gated experts, as two grouped matmuls over *rows*: one for each token and expert, sorted by expert.

The routing weights are applied in the gate, where a row is narrowest. So the second matmul's result is only added up,
and is not kept for backward.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F

from fastfeed.backends.fast_paths import Function, Kernel, sample
from fastfeed.backends.operands import Activation
from fastfeed.models.ops import gate
from fastfeed.models.ops.running import autocast_dtype, run, takes, wide

# torch's grouped matmul is one kernel only in bf16, on sm_90 and sm_100. Elsewhere it synchronizes, and loops. On
# sm_100, it has been reported to give a gradient to experts that got no token.
GENERATIONS = (9,)
MOST_EXPERTS = 1023  # that kernel's limit
ALIGN = 8  # values in the 16 bytes that its rows are a multiple of


def fits(x: Any, weights: Any, gate_up: Any, down: Any) -> bool:
    """Whether `experts` may run on these tensors."""
    if not (takes(SPREAD, x, weights, gate_up, down) and x.is_cuda and _has_grouped_matmul(x.device)):
        return False
    dtypes = {(each.dtype == torch.float32 and autocast_dtype(x)) or each.dtype for each in (gate_up, down)}
    count, width, inner = down.shape
    is_aligned = x.shape[1:] == (width,) and width % ALIGN == inner % ALIGN == 0
    return dtypes == {torch.bfloat16} and is_aligned and count <= MOST_EXPERTS


def _has_grouped_matmul(device: torch.device) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] in GENERATIONS


def experts(
    activation: Activation,
    x: torch.Tensor,
    chosen: torch.Tensor,
    weights: torch.Tensor,
    gate_up: torch.Tensor,
    down: torch.Tensor,
) -> torch.Tensor:
    """x: [T, D]. chosen, weights: [T, top]. gate_up: [experts, 2 * I, D]. down: [experts, D, I].

    A choice past the last expert adds nothing. That is how transformers marks an expert on another GPU.
    """
    weights = weights.masked_fill(chosen >= len(down), 0).flatten()
    places, ends = _sorted(chosen.clamp(max=len(down) - 1), len(down))
    scales = torch.empty_like(weights).scatter_(0, places.flatten(), weights)
    rows = _Move.apply(x, places, torch.bfloat16, SPREAD)
    rows = F.grouped_mm(rows, gate_up.bfloat16().mT, offs=ends)
    rows = F.grouped_mm(gate.gate_halves(activation, rows, scales), down.bfloat16().mT, offs=ends)
    return _Move.apply(rows, places, x.dtype, COLLECT)


def _sorted(chosen: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the row of each choice, as [T, top], and the row at which each of `count` experts ends."""
    owners, order = chosen.flatten().short().sort(stable=True)  # a radix sort takes a pass for each byte
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    numbers = torch.arange(count, dtype=owners.dtype, device=owners.device)
    return places.view(chosen.shape), torch.searchsorted(owners, numbers, right=True, out_int32=True)


class _Move(torch.autograd.Function):
    """Runs SPREAD or COLLECT. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, places: torch.Tensor, dtype: torch.dtype, kernel: Kernel) -> Any:
        ctx.save_for_backward(places)
        ctx.way_back = source.dtype, COLLECT if kernel is SPREAD else SPREAD
        return run(kernel, source.device, source.contiguous(), places, dtype)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
        return _Move.apply(upstream, *ctx.saved_tensors, *ctx.way_back), None, None, None


def spread_with_torch(tokens: torch.Tensor, places: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tokens.to(dtype)[places.flatten().argsort() // places.shape[1]]


def collect_with_torch(rows: torch.Tensor, places: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return wide(rows[places]).sum(1).to(dtype)


def _trial(count: int, move: Function, device: torch.device) -> list[torch.Tensor]:
    """Moves `count` rows, of two strips each, between 5 tokens and their 15 rows."""
    places = (torch.arange(15) * 4 % 15).view(5, 3).to(device)
    return [move(sample(device, 0, count, 1040, dtype=torch.bfloat16), places, torch.bfloat16)]


SPREAD = Kernel("experts' input", "fastfeed.kernels.experts:spread", spread_with_torch, functools.partial(_trial, 5))
COLLECT = Kernel("experts' sum", "fastfeed.kernels.experts:collect", collect_with_torch, functools.partial(_trial, 15))
