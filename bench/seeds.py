"""Does the fused dropout train as torch's does? `python -m bench.seeds TEXT` compares them over many seeds.

Each seed gives both a fresh GPT-2 with dropout and the same batches. They draw other masks, so only the mean over
seeds can agree.
"""

import argparse
import copy
import itertools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch

from bench import training
from bench.machine import autocast, sized
from fastfeed import AdamW, FastFeed, fuse

STEPS, LAST = sized((120, 30), (2, 1))  # the loss is the mean of the last ones
ROWS, SEQ_LEN = sized((4, 256), (2, 16))
RATE = 3e-4


def _loss(model: Any, optimizer: torch.optim.Optimizer, feed: FastFeed) -> float:
    losses = []
    for batch in itertools.islice(feed.repeat(), STEPS):
        with autocast():
            loss = model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses[-LAST:]).mean().item()


def losses(seed: int, text: str, tokenizer: str) -> tuple[float, float]:
    """Of the unmodified model with torch's AdamW, and of the fused one with fastfeed's."""
    torch.manual_seed(seed)
    stock = training.model()
    stock.resize_token_embeddings(50_257, mean_resizing=False)
    fused = fuse(copy.deepcopy(stock))
    feed = partial(FastFeed, text, ROWS, seq_len=SEQ_LEN, tokenizer=tokenizer, seed=seed, drop_last=True)
    unmodified = _loss(stock, torch.optim.AdamW(stock.parameters(), RATE, fused=True), feed())
    return unmodified, _loss(fused, AdamW(fused.parameters(), RATE), feed())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--processes", type=int, default=4)
    given = parser.parse_args()
    differences = []
    with ProcessPoolExecutor(given.processes, multiprocessing.get_context("spawn")) as pool:
        for stock, fused in pool.map(partial(losses, text=given.text, tokenizer=given.tokenizer), range(given.seeds)):
            differences.append(fused - stock)
            print(f"unmodified {stock:.4f}, fused {fused:.4f}", flush=True)
    mean, spread = statistics.mean(differences), statistics.stdev(differences)
    print(
        f"fused less unmodified: {mean:+.4f} +- {spread / len(differences) ** 0.5:.4f}; one seed varies by {spread:.4f}"
    )


if __name__ == "__main__":
    main()
