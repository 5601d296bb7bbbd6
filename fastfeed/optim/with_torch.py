"""AdamW's step in plain torch, for any device, dtype and layout. It is the reference, and does not synchronize."""

import math
from typing import Any

import torch

from fastfeed.backends.updates import CLIP_EPS, LARGEST_REST, STEP_STRIDE, Update, Updates
from fastfeed.constants import LOW_32, MULTIPLIERS

PIECE = 1 << 22  # values at a time, so that an embedding needs no temporaries of its own size


def joined(weight: torch.Tensor, rest: torch.Tensor | None) -> torch.Tensor:
    """Returns the master weight. An fp16 weight's rest is the plain difference, in fp32."""
    if rest is None:
        return weight
    if weight.dtype == torch.float16:
        return weight + rest
    rest = torch.where(weight == 0, rest.clamp(min=0), rest)  # someone may have set the weight to 0
    return (weight.float().view(torch.int32) + rest).view(torch.float32)


def _rest_of(master: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
    if rounded.dtype == torch.float16:
        return master - rounded
    rest = master.view(torch.int32) - rounded.float().view(torch.int32)
    return rest.clamp_(-LARGEST_REST, LARGEST_REST).short()


def norms(given: Updates) -> torch.Tensor:
    """Returns the norms of parts of the unscaled gradients."""
    parts = []
    for update in given.tensors:
        for gradient in _pieces(update.gradient):
            parts.append(_unscaled(gradient, given).square().sum().sqrt().float())
    return torch.stack(parts)


def step(given: Updates, all_norms: torch.Tensor | None, max_norm: float) -> torch.Tensor:
    """Given `all_norms`, clips by their total and returns that. Otherwise returns the norm of these gradients."""
    total = torch.linalg.vector_norm(norms(given) if all_norms is None else all_norms)
    clip = torch.ones_like(total)
    proceeds = torch.ones_like(total, dtype=torch.bool)
    if all_norms is not None:
        clip = (max_norm / (total + CLIP_EPS)).clamp_(max=1)
        proceeds = total.isfinite()
    if given.overflow is not None:
        proceeds = proceeds & (given.overflow == 0)

    for update, group in zip(given.tensors, given.groups, strict=True):
        first = 0
        rests = _pieces(update.weight if update.rest is None else update.rest)
        tensors = map(_pieces, (update.weight, update.gradient, update.mean, update.square))
        for weight, gradient, mean, square, rest in zip(*tensors, rests, strict=True):
            gradient = _unscaled(gradient, given) * clip
            piece = Update(weight, gradient, update.step + 1, mean, square, None if update.rest is None else rest)
            for old, new in _stepped(piece, group, first):
                torch.where(proceeds, new, old, out=old)
            first += weight.numel()
        update.step.add_(proceeds)
    return total


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else torch.atleast_1d(tensor)
    return tensor.split(max(PIECE * len(tensor) // max(tensor.numel(), 1), 1))


def _unscaled(gradient: torch.Tensor, given: Updates) -> torch.Tensor:
    gradient = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
    return gradient if given.loss_scale is None else gradient / given.loss_scale


def _stepped(piece: Update, group: dict[str, Any], first: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns each tensor that changes, with its new values. `first` is the piece's offset in its weight."""
    lr = group["lr"].to(piece.weight.device).reshape(()) if isinstance(group["lr"], torch.Tensor) else group["lr"]
    beta1, beta2 = map(float, group["betas"])
    master = joined(piece.weight, piece.rest)
    gradient = piece.gradient.to(master.dtype)
    count = piece.step.to(master.dtype)

    mean = torch.add(piece.mean.to(master.dtype) * beta1, gradient, alpha=1 - beta1)
    square = torch.addcmul(piece.square.to(master.dtype) * beta2, gradient, gradient, value=1 - beta2)
    spread = (square / _bias_correction(beta2, count)).sqrt_().add_(group["eps"])
    master = master * (1 - lr * group["weight_decay"]) - mean / spread * (lr / _bias_correction(beta1, count))

    if piece.mean.dtype == torch.bfloat16:
        noise = _noise(first, piece.step, mean)
        mean, square = _rounded_at_random(mean, noise), _rounded_at_random(square, noise >> 16)
    rounded = master.to(piece.weight.dtype)
    changes = [(piece.weight, rounded), (piece.mean, mean), (piece.square, square)]
    return changes if piece.rest is None else [*changes, (piece.rest, _rest_of(master, rounded))]


def _bias_correction(beta: float, count: torch.Tensor) -> torch.Tensor:
    """Returns 1 - beta ** count, without the cancellation of the first steps."""
    return -torch.expm1(count * (math.log(beta) if beta else -math.inf))


def _noise(first: int, count: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns 32 random bits for each value, from its index and the step alone, so ranks and resumed runs agree."""
    index = torch.arange(first, first + like.numel(), device=like.device).view(like.shape)
    bits = (index + count.long() * STEP_STRIDE) & LOW_32
    for shift, multiplier in zip((16, 15), MULTIPLIERS, strict=True):
        bits = ((bits ^ (bits >> shift)) * multiplier) & LOW_32
    return bits ^ (bits >> 15)


def _rounded_at_random(values: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Rounds stochastically. Rounding to nearest would lose each change of the second moment, which is tiny."""
    return ((values.view(torch.int32) + (noise & 0xFFFF).int()) >> 16).short().view(torch.bfloat16)
