"""The ways to run one model that the step is compared in, each at its best settings."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from bench import models, peers
from fastfeed import fuse
from fastfeed.models import layers

STOCK = "stock"
COMPILED = "compiled"
LIGER = "Liger"  # all its patches, at their defaults
LIGER_FUSED = "Liger, then fused"  # its layers, and our loss
LIGERS = (LIGER, LIGER_FUSED)
FUSED = "fused"  # with graphs=False
GRAPHED = "fused, graphs"  # the default
REDUCE_OVERHEAD = "compiled, reduce-overhead"  # torch.compile's own CUDA graphs
FUSED_COMPILED = "fused, compiled"
FUSED_LOSS = "fused, with the stock layers"
WITH_FUSE = (FUSED, GRAPHED, FUSED_COMPILED, FUSED_LOSS, LIGER_FUSED)

# In results, where a name that starts with "fastfeed" is no peer.
LABELS = {
    STOCK: "stock, eager",
    COMPILED: "stock, compiled",
    REDUCE_OVERHEAD: "stock, compiled with reduce-overhead",
    LIGER: "Liger, all its patches",
    LIGER_FUSED: "Liger's layers, fastfeed's loss",
    FUSED: "fastfeed, no graphs",
    GRAPHED: "fastfeed",
    FUSED_COMPILED: "fastfeed, compiled",
    FUSED_LOSS: "fastfeed, with the stock layers",
}

Scope = Callable[[], contextlib.AbstractContextManager[Any]]


def loses_updates(variant: str, weights: str) -> str:
    """A peer's step has torch's AdamW, which rounds a bf16 weight in each step."""
    return "yes" if weights == models.BF16 and variant not in WITH_FUSE else "no"


def eager(model: str) -> list[str]:
    """Liger has no patch for GPT-2."""
    has_liger = model != models.GPT2 and peers.is_installed("Liger")
    return [STOCK, *LIGERS * has_liger, FUSED]


def apply(variant: str, model: Any) -> Scope:
    """Changes `model` in place, short of compiling it. Its steps must run inside the scope that this returns.

    That is for Liger, which also patches transformers' module, and so every other model of the family.
    """
    home = vars(sys.modules[type(model).__module__])
    patches = {}
    if variant != STOCK:  # without its cache, an eager stock model waits for the device in each step
        model.config.use_cache = False
    model.loss_type = "ForCausalLM"  # or GPT-2's warning about it would break a compiled graph before the loss
    if variant in LIGERS:
        with peers.ligers_patches(model):
            patches = dict(home)
    if variant in WITH_FUSE:
        with warnings.catch_warnings(action="ignore"):  # that Liger's loss is set aside
            fuse(model, graphs=None if variant == GRAPHED else False)
    if variant == FUSED_LOSS:
        layers.restore(model)
    return functools.partial(mock.patch.dict, home, patches) if patches else contextlib.nullcontext


def without_values(name: str, variant: str, weights: str, device: str, **changes: int) -> tuple[Any, Scope]:
    """A model whose weights hold no values, and so take no memory."""
    with torch.device("meta"):
        base = models.build(name, **changes)
        model = models.with_weights(base, weights)
    model.to_empty(device=device)
    base.tie_weights()
    return model, apply(variant, base)
