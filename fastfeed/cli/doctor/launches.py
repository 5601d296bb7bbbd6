"""Try CUDA graphs on this GPU, and predict the batch size below which a step would need them."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fastfeed import fuse
from fastfeed.backends import toolchain
from fastfeed.backends.devices import precision_for

LAYERS = 2
BYTES_A_TOKEN = 170e3  # that a fused layer of SmolLM2-135M moves, forward and backward, as the ledger counts them
USUAL_TOKENS = 4 * 512  # the smallest batch that is worth a word
COPIED_BYTES = 128 << 20  # more than any GPU's cache


class Launches(NamedTuple):
    graphs: str  # "ok", or why they were not replayed
    host_bound_below: int  # tokens a batch

    def __str__(self) -> str:
        if self.graphs != "ok":
            return f"CUDA graphs cannot be used here, since {self.graphs}."
        if self.host_bound_below < USUAL_TOKENS:
            return "CUDA graphs work here, but this host is predicted to keep the GPU busy without them."
        return (
            f"A small model such as SmolLM2-135M is predicted to be bound by this host below {self.host_bound_below:,} "
            "tokens a batch.\n  CUDA graphs work here, so a fused model replays them, which cures that."
        )


def run(device: torch.device) -> Launches:
    try:
        return _measure(device)
    except Exception as error:  # the other checks name a broken kernel
        return Launches(f"a small model failed to train ({toolchain.describe(error)})", 0)


def _measure(device: torch.device) -> Launches:
    """The model is so thin that the GPU's work takes no time."""
    from transformers import LlamaConfig, LlamaModel

    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=LAYERS, use_cache=False, **sizes)
    model: Any = fuse(LlamaModel(config).to(device), graphs=False)
    ids = torch.zeros((1, 16), dtype=torch.int64, device=device)

    def step() -> None:
        with torch.autocast(device.type, precision_for(device)):
            hidden = model(ids).last_hidden_state
        hidden.sum().backward()
        model.zero_grad()

    layer_seconds = _best_seconds(step, device) / LAYERS
    buffer = torch.empty(COPIED_BYTES, dtype=torch.uint8, device=device)
    bytes_a_second = 2 * COPIED_BYTES / _best_seconds(buffer.clone, device)

    tally = fuse(model, graphs=True)._fusion.graphs.tally
    _best_seconds(step, device)
    return Launches(
        "ok" if tally.replays else tally.cause, int(round(layer_seconds * bytes_a_second / BYTES_A_TOKEN, -2))
    )


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    taken = []
    for _ in range(4):
        began = time.perf_counter()
        work()
        torch.cuda.synchronize(device)
        taken.append(time.perf_counter() - began)
    return min(taken)
