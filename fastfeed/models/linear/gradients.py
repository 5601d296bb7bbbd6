"""Compute weights' gradients in the dtype that they are kept in, and add them to earlier ones inside the matmul."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from fastfeed.backends import Backend
from fastfeed.loss.matmul import WIDENING, matmul
from fastfeed.models.linear.merged import joined
from fastfeed.models.ops.running import gradient_dtype
from fastfeed.upstream.torch import has_gradient_hooks, has_pre_hook, is_plain_backward

Gradients = Sequence[torch.Tensor | None]


def is_unwatched(weights: Sequence[torch.Tensor], nodes: Iterable[Any] = ()) -> bool:
    """Whether the running backward would only add to these weights' `grad`, and no hook sees what it adds.

    `nodes` are those that would add it.
    """
    return is_plain_backward() and not has_gradient_hooks(weights) and not any(map(has_pre_hook, nodes))


def nodes_after(ctx: Any, first: int) -> Iterator[Any]:
    """Yields the nodes that take a function's gradients. Listing them is slow, so it waits until one is asked for."""
    for node, _ in ctx.next_functions[first:]:
        yield node


def takes_sums(grad: Any) -> bool:
    """Whether there is a gradient so far, which a kernel can add to."""
    return type(grad) is torch.Tensor and not (grad.is_sparse or grad.requires_grad)


def weight_gradients(
    weights: Sequence[torch.Tensor], wanted: Sequence[bool], left: torch.Tensor, right: torch.Tensor, adds: bool
) -> Gradients:
    """Returns `left @ right`, cut into the rows of each weight. With `adds`, a `grad` may gain it, and it is None."""
    if True not in wanted:
        return [None] * len(weights)
    dtype = _dtype_for(weights, right)
    grads: list[Any] = [weight.grad for weight in weights if weight.is_leaf] if adds else []
    earlier = [grad for grad in grads if takes_sums(grad) and grad.dtype == dtype]
    if False not in wanted and not earlier:
        out = right.new_empty((left.shape[0], right.shape[1]), dtype=dtype)
        matmul(out, left, right, Backend.AUTO)
        return out.split_with_sizes([weight.shape[0] for weight in weights]) if len(weights) > 1 else [out]
    if False not in wanted and len(earlier) == len(weights) and (whole := joined(earlier, 0)) is not None:
        matmul(whole, left, right, Backend.AUTO, add=True)
        return [None] * len(weights)
    parts = zip(weights, wanted, left.split_with_sizes([weight.shape[0] for weight in weights]), strict=True)
    return [weight_gradients([weight], [wants], part, right, adds)[0] for weight, wants, part in parts]


def _dtype_for(weights: Sequence[torch.Tensor], operand: torch.Tensor) -> torch.dtype:
    """Returns fp32 if the gradients are kept so and a matmul can write that. Autograd casts any other result."""
    is_wider = operand.dtype != torch.float32 == gradient_dtype(*weights)
    return (
        torch.float32
        if is_wider and WIDENING[operand.dtype].is_trusted(Backend.AUTO, operand.device)
        else operand.dtype
    )
