"""Run AdamW's two operations with Triton, numba or plain torch, whichever takes the tensors."""

from typing import Any

import numpy as np
import torch

from fastfeed.backends import Backend, feed_backend
from fastfeed.backends.fast_paths import Function, Kernel
from fastfeed.backends.updates import CHUNK, Update, Updates, places_of
from fastfeed.optim import with_numba, with_torch


def norms(given: Updates) -> torch.Tensor:
    """Returns the norms of parts of the unscaled gradients."""
    return _run(NORMS, with_numba.norms, given)


def step(given: Updates, all_norms: torch.Tensor | None = None, max_norm: float = 0.0) -> torch.Tensor:
    """Given `all_norms`, clips by their total and returns that. Otherwise returns the norm of these gradients."""
    return _run(STEP, with_numba.step, given, all_norms, max_norm)


def _run(kernel: Kernel, on_a_cpu: Function, given: Updates, *arguments: Any) -> torch.Tensor:
    backend = feed_backend("auto", given.device) if given.is_flat else Backend.TORCH
    if backend is Backend.NUMBA:
        return on_a_cpu(given, *arguments)
    return kernel.run(backend, given.device, given, *arguments)


def _sample(device: torch.device, moments: torch.dtype, loss_scale: torch.Tensor | None = None) -> Updates:
    """Returns each kind of weight and gradient, with a whole chunk and with a part of one."""
    random = np.random.default_rng(0)
    given = Updates(device, True, moments, loss_scale)
    group = {"lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0.1}
    short, wide = torch.bfloat16, torch.float32
    for size, *dtypes in ((CHUNK + 5, short, short), (CHUNK + 5, wide, wide), (7, short, wide)):
        values = torch.from_numpy(random.standard_normal((4, size)))
        values[3].square_()
        weight, gradient, mean, square = (
            each.to(dtype).to(device) for each, dtype in zip(values, (*dtypes, moments, moments), strict=True)
        )
        rest = torch.full_like(weight, -9999, dtype=torch.int16) if weight.dtype == short else None
        update = Update(weight, gradient, torch.full((), 2.0, dtype=wide, device=device), mean, square, rest)
        given.add(update, group, places_of(update))
    return given


def _norms_trial(run: Function, device: torch.device) -> list[torch.Tensor]:
    return [torch.linalg.vector_norm(run(_sample(device, torch.float32)))]


def _step_trial(run: Function, device: torch.device) -> list[torch.Tensor]:
    """Runs one step with clipping, and one with a loss scale and bf16 moments."""
    three = torch.full((1,), 3.0, dtype=torch.float32, device=device)
    results = []
    for given, all_norms in (
        (_sample(device, torch.float32), three),
        (_sample(device, torch.bfloat16, three[0]), None),
    ):
        results.append(run(given, all_norms, 1.0))
        for weight, _, count, mean, square, rest in given.tensors:
            results += [with_torch.joined(weight, rest), count, mean, square]
    return results


NORMS = Kernel("gradient norm", "fastfeed.kernels.adamw:norms", with_torch.norms, _norms_trial)
STEP = Kernel("AdamW", "fastfeed.kernels.adamw:step", with_torch.step, _step_trial)
