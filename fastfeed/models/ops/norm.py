"""`total = stream + dropout(output + bias)` and `normed = norm(total)`, or either alone."""

from typing import Any

import torch

from fastfeed.backends.fast_paths import Function, Kernel, sample
from fastfeed.backends.operands import Branch, Norm, NormGradients
from fastfeed.constants import DROPOUT_BITS, LOW_32
from fastfeed.feed.permutation import avalanche
from fastfeed.models.ops.running import gradient_dtype, run, wide

WIDEST = 8192  # values in a row, which has to stay in registers
WIDEST_WITH_BIASES = 4096  # the biases' gradients take registers too


def add_norm(
    stream: torch.Tensor,
    norm: Norm | None,
    output: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    dropout: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns `(total, normed)`. stream, output: [..., D].

    With no `output`, total is a view of `stream`. A caller that continues from that view saves an add in backward.
    """
    branch = None
    if output is not None:
        seed = torch.randint(2**63 - 1, (1,), device=stream.device) if dropout else None
        branch = Branch(output.dtype, bias, dropout, seed)
        output = output.contiguous()
    of_norm = (norm.weight, norm.bias) if norm else (None, None)
    return _AddNorm.apply(stream.contiguous(), output, *of_norm, bias, branch, norm)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        stream: torch.Tensor,
        output: torch.Tensor | None,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        branch_bias: torch.Tensor | None,
        branch: Branch | None,
        norm: Norm | None,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        total, normed = run(FORWARD, stream.device, stream, output, branch, norm)
        ctx.save_for_backward(total if norm else None, weight, branch.seed if branch else None)
        ctx.set_materialize_grads(False)
        ctx.branch = branch
        ctx.norm = norm
        ctx.sums_dtype = gradient_dtype(weight, bias, branch_bias)
        return total, normed

    @staticmethod
    def backward(ctx: Any, d_total: torch.Tensor | None, d_normed: torch.Tensor | None) -> tuple[Any, ...]:
        given = d_total if d_normed is None else d_normed
        if given is None:
            return (None,) * 7
        total, weight, seed = ctx.saved_tensors
        branch = ctx.branch
        norm = None if d_normed is None else ctx.norm
        if branch and branch.seed is not seed:  # a checkpoint made it again, or a hook moved it
            branch = branch._replace(seed=seed)
        if norm and norm.weight is not weight:
            norm = norm._replace(weight=weight)
        _, _, wants_weight, wants_bias, wants_branch_bias, _, _ = ctx.needs_input_grad
        wanted = wants_weight and bool(norm), wants_bias and bool(norm), wants_branch_bias
        d_total = None if d_total is None else d_total.contiguous()
        d_normed = None if d_normed is None else d_normed.contiguous()
        arguments = total if norm else None, d_total, d_normed, branch, norm, wanted, ctx.sums_dtype
        return *run(BACKWARD, given.device, *arguments), None, None


def dropped(x: torch.Tensor, branch: Branch) -> torch.Tensor:
    """Applies dropout with the kernels' mask, which is a hash of the seed, the row and the column."""
    if branch.seed is None:
        return x
    width = x.shape[-1]
    row = torch.arange(x.numel() // width, device=x.device)[:, None]
    first = avalanche(avalanche(row) ^ (branch.seed & LOW_32))
    second = avalanche(avalanche(row ^ (branch.seed >> 32)) + 1)
    bits = avalanche(avalanche(torch.arange(width, device=x.device) + first) ^ second)
    is_kept = bits >> (32 - DROPOUT_BITS) >= branch.threshold
    return x * is_kept.view(x.shape) / (1 - branch.dropout)


def _standardised(total: torch.Tensor, norm: Norm) -> tuple[torch.Tensor, torch.Tensor]:
    x = wide(total)
    if norm.centres:
        x = x - x.mean(-1, keepdim=True)
    factor = torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    return x * factor, factor


def forward_with_torch(
    stream: torch.Tensor, output: torch.Tensor | None, branch: Branch | None, norm: Norm | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    total = stream
    if branch and output is not None:
        added = wide(output) if branch.bias is None else wide(output) + branch.bias
        total = (stream + dropped(added, branch)).to(torch.result_type(stream, output))
    if norm is None:
        return total, None
    normed = _standardised(total, norm)[0] * (wide(norm.weight) + norm.offset)
    return total, (normed if norm.bias is None else normed + norm.bias).to(norm.dtype)


def backward_with_torch(
    total: torch.Tensor | None,
    d_total: torch.Tensor | None,
    d_normed: torch.Tensor | None,
    branch: Branch | None,
    norm: Norm | None,
    wanted: tuple[bool, bool, bool],
    sums_dtype: torch.dtype,
) -> NormGradients:
    """`total`, `d_normed` and `norm` are either all given or all None."""
    like = d_total if total is None else total
    assert like is not None
    d_x: Any = 0 if d_total is None else wide(d_total)
    d_weight: Any = None
    upstream: Any = None
    if norm and d_normed is not None:
        y, factor = _standardised(like, norm)
        upstream = wide(d_normed)
        d_weight = upstream * y
        d_y = upstream * (wide(norm.weight) + norm.offset)
        along_y = y * (d_y * y).mean(-1, keepdim=True)
        d_x = d_x + (d_y - along_y - (d_y.mean(-1, keepdim=True) if norm.centres else 0)) * factor
    d_output: Any = branch and dropped(d_x, branch)
    sums = [
        rows.sum_to_size(like.shape[-1]).to(sums_dtype) if is_wanted else None
        for rows, is_wanted in zip((d_weight, upstream, d_output), wanted, strict=True)
    ]
    return NormGradients(d_x.to(like.dtype), d_output.to(branch.dtype) if branch else None, *sums)


def _cases(device: torch.device) -> list[tuple[torch.Tensor, Branch | None, Norm]]:
    """Returns GPT-2's whole branch, on rows that take several warps, and Gemma's norm, on rows that share a tile."""
    seed = torch.tensor([0x1234_5678_9ABC_DEF0], device=device)
    weight, bias, branch_bias = (sample(device, at, 1000) for at in range(3))
    every_part = Branch(torch.float16, branch_bias, 0.25, seed), Norm(weight, bias, 0.1, True, 0.0, torch.float16)
    narrow = Norm(sample(device, 3, 40, dtype=torch.bfloat16), None, 0.1, False, 1.0, torch.bfloat16)
    return [(sample(device, 4, 3, 1000), *every_part), (sample(device, 5, 19, 40, dtype=torch.bfloat16), None, narrow)]


def _forward_trial(forward: Function, device: torch.device) -> list[torch.Tensor]:
    results = []
    for stream, branch, norm in _cases(device):
        results += forward(
            stream, sample(device, 6, *stream.shape, dtype=branch.dtype) if branch else None, branch, norm
        )
    return results


def _backward_trial(backward: Function, device: torch.device) -> list[torch.Tensor]:
    results = []
    for total, branch, norm in _cases(device):
        d_total = sample(device, 6, *total.shape) if branch else None
        d_normed = sample(device, 7, *total.shape, dtype=norm.dtype)
        results += backward(total, d_total, d_normed, branch, norm, (True, bool(branch), bool(branch)), total.dtype)
    return [result for result in results if result is not None]


FORWARD = Kernel("norm", "fastfeed.kernels.norm:forward", forward_with_torch, _forward_trial)
BACKWARD = Kernel("norm's gradient", "fastfeed.kernels.norm:backward", backward_with_torch, _backward_trial)
