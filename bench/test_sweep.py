"""The constants that only a card can tune: rows a chunk, the row kernel's shape, and batches a block."""

import itertools

import pytest
import torch

from bench import epochs, heads
from bench.machine import PRECISION, autocast
from fastfeed import FastFeed, linear_cross_entropy
from fastfeed.feed import prefetch
from fastfeed.loss import folded
from fastfeed.loss.plan import VOCAB_ALIGN

pytestmark = pytest.mark.card_only


@pytest.fixture(scope="module")
def step():
    hidden, weight, targets = heads.inputs(heads.USUAL, heads.GPT2, 0)

    def run(**options):
        with autocast():
            loss = linear_cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), targets, **options)
        torch.autograd.grad(loss, (hidden, weight))

    return run


@pytest.mark.parametrize("rows", [512, 1024, 2048, 2752, 4096, 8192])
def test_chunk(measure, step, rows):
    budget = rows * -(-heads.GPT2 // VOCAB_ALIGN) * VOCAB_ALIGN * PRECISION.itemsize
    measure("sweep of rows a chunk", str(rows), lambda: step(memory_budget=budget), rounds=20, memory=lambda: None)


@pytest.mark.parametrize(("warps", "warp_bytes"), list(itertools.product([4, 8, 16, 32], [512, 1024, 2048])))
def test_row_kernel(measure, step, monkeypatch, warps, warp_bytes):
    kernel = pytest.importorskip("fastfeed.kernels.cross_entropy")
    monkeypatch.setattr(folded, "OLDEST_GPU", (99, 0))
    monkeypatch.setattr(kernel, "MAX_WARPS", warps)
    monkeypatch.setattr(kernel, "WARP_BYTES", warp_bytes)
    measure("sweep of the row kernel", f"{warps} warps of {warp_bytes} bytes", step, rounds=20)


@pytest.mark.parametrize("steps", [8, 16, 32, 64, 128])
def test_block(measure, monkeypatch, steps):
    monkeypatch.setattr(prefetch, "MAX_BLOCK_STEPS", steps)
    feed = FastFeed(torch.randint(0, 50257, (epochs.ROWS, epochs.SEQ_LEN)), epochs.BATCH)
    measure("sweep of batches a block", str(steps), lambda: epochs.drain(feed), wait=False, **epochs.EPOCH)
