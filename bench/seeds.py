"""Does the fused dropout train as torch's does? `python -m bench.seeds TEXT` compares them over many seeds.

Each seed gives both a fresh GPT-2 with dropout, and the same batches of the text's bytes. They draw other masks, so
only the mean over seeds can agree. A CPU trains a smaller model, with the kernels' references, which draw their masks.
"""

import argparse
import contextlib
import copy
import itertools
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench import models
from bench.machine import DEVICE, ON_GPU, autocast
from fastfeed import AdamW, FastFeed, fuse
from tests.support.oracles import swapped_layers_on_the_cpu

STEPS = 120
LAST = 30  # steps, whose mean is a run's loss
RATE = 3e-4 if ON_GPU else 6e-4
ROWS, SEQ_LEN = (4, 256) if ON_GPU else (4, 64)
SIZES = {} if ON_GPU else {"n_layer": 4, "n_embd": 96}


def _loss(model: Any, optimizer: torch.optim.Optimizer, text: np.ndarray, seed: int) -> float:
    feed = FastFeed(text, ROWS, seq_len=SEQ_LEN, seed=seed, drop_last=True)
    losses = []
    for batch in itertools.islice(feed.repeat(), STEPS):
        with autocast():
            loss = model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses[-LAST:]).mean().item()


def losses(text: np.ndarray, seed: int) -> tuple[float, float]:
    """Of the unmodified model with torch's AdamW, and of the fused one with fastfeed's."""
    torch.manual_seed(seed)
    with DEVICE:
        stock = models.build(models.GPT2, vocab_size=256, **SIZES)
    fused = fuse(copy.deepcopy(stock))
    unmodified = _loss(stock, torch.optim.AdamW(stock.parameters(), RATE, fused=True), text, seed)
    with contextlib.nullcontext() if ON_GPU else swapped_layers_on_the_cpu():
        ours = _loss(fused, AdamW(fused.parameters(), RATE), text, seed)
    assert "residual adds" in repr(fused), "the fused dropout has not run"
    return unmodified, ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, default=32)
    given = parser.parse_args()
    text = np.fromfile(given.text, np.uint8).astype(np.int64)
    differences = []
    for seed in range(given.seeds):
        stock, fused = losses(text, seed)
        differences.append(fused - stock)
        print(f"unmodified {stock:.4f}, fused {fused:.4f}", flush=True)
    spread = statistics.stdev(differences)
    mean = f"{statistics.mean(differences):+.4f} +- {spread / len(differences) ** 0.5:.4f}"
    print(f"fused less unmodified: {mean}; one seed's difference varies by {spread:.4f}")


if __name__ == "__main__":
    main()
