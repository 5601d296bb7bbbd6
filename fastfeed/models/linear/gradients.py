"""Compute weights' gradients in the dtype that they are kept in, and add them to earlier ones inside the matmul."""

from collections.abc import Sequence

import torch

from fastfeed.backends import Backend
from fastfeed.loss.matmul import WIDENING, matmul
from fastfeed.models.linear.merged import joined
from fastfeed.models.ops.running import gradient_dtype
from fastfeed.upstream.torch import has_gradient_hooks, is_plain_backward

Gradients = Sequence[torch.Tensor | None]


def weight_gradients(
    weights: Sequence[torch.Tensor], wanted: Sequence[bool], left: torch.Tensor, right: torch.Tensor
) -> Gradients:
    """Returns `left @ right`, cut into the rows of each weight. It is None for one whose `grad` has gained it."""
    if True not in wanted:
        return [None] * len(weights)
    dtype = _dtype_for(weights, right)
    earlier = [grad for weight in weights if (grad := _grad_to_add_to(weight, dtype)) is not None]
    if False not in wanted and not earlier:
        out = right.new_empty((left.shape[0], right.shape[1]), dtype=dtype)
        matmul(out, left, right, Backend.AUTO)
        return out.split_with_sizes([weight.shape[0] for weight in weights]) if len(weights) > 1 else [out]
    if False not in wanted and len(earlier) == len(weights) and (whole := joined(earlier, 0)) is not None:
        matmul(whole, left, right, Backend.AUTO, add=True)
        return [None] * len(weights)
    parts = zip(weights, wanted, left.split_with_sizes([weight.shape[0] for weight in weights]), strict=True)
    return [weight_gradients([weight], [wants], part, right)[0] for weight, wants, part in parts]


def _dtype_for(weights: Sequence[torch.Tensor], operand: torch.Tensor) -> torch.dtype:
    """Returns fp32 if the gradients are kept so and a matmul can write that. Autograd casts any other result."""
    is_wider = operand.dtype != torch.float32 == gradient_dtype(*weights)
    return (
        torch.float32
        if is_wider and WIDENING[operand.dtype].is_trusted(Backend.AUTO, operand.device)
        else operand.dtype
    )


def _grad_to_add_to(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    """Returns the weight's gradient so far, if autograd would do nothing with the new one but add it there."""
    grad = weight.grad if weight.is_leaf else None
    if grad is None or type(grad) is not torch.Tensor or grad.dtype != dtype or grad.requires_grad or grad.is_sparse:
        return None
    return grad if is_plain_backward() and not has_gradient_hooks([weight]) else None
