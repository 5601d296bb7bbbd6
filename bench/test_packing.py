"""Message-length documents: the time to plan their packs, and to train on them in each layout."""

import numpy as np
import pytest
import torch

from bench import training
from bench.machine import ON_GPU, sized
from fastfeed import FastFeed, fuse
from fastfeed.feed.tokens.samples import Layout
from fastfeed.source.flat import Tokens, offsets_of

ROWS = 16 if ON_GPU else 2  # of 512 tokens; on a CPU that is as many cells as 16 messages padded to their longest
STEPS = sized(20 if ON_GPU else 2, 1)
PLANNED = sized(10**7, 10**4)


def message_lengths(count):
    """A log-normal fit to the GPT-2 token lengths of the SMS Spam Collection (Almeida and Gómez Hidalgo)."""
    return np.random.default_rng(0).lognormal(2.94, 0.68, count).round().clip(2, 258).astype(np.int64)


@pytest.mark.parametrize(
    ("name", "count"), [("fastfeed, a tenth of the documents", PLANNED // 10), ("fastfeed", PLANNED)]
)
def test_planning(measure, name, count):
    offsets = offsets_of(message_lengths(count))
    layout = Layout(Tokens(np.broadcast_to(0, offsets[-1]), offsets=offsets), 512, pack=True)
    measure("planning packs", name, lambda: layout.cut(0), rounds=7, unit="plan", shape=f"{PLANNED:,} documents")


def to_the_longest(documents, size):
    """Built beforehand, and right-padded with no mask: the peers pay for no collator, and keep the causal fast path."""
    groups = [documents[start : start + size] for start in range(0, len(documents), size)]
    return [next(iter(FastFeed(groups[index], size))) for index in np.random.default_rng(0).permutation(len(groups))]


LAYOUTS = {
    "fastfeed": lambda documents: FastFeed(documents, 2 * ROWS, seq_len=256, pack=True, drop_last=True),
    "fastfeed, rows of 512": lambda documents: FastFeed(documents, ROWS, seq_len=512, pack=True, drop_last=True),
    "padded to 512": lambda documents: FastFeed(documents, ROWS, seq_len=512),
    "padded to the longest of 16": lambda documents: to_the_longest(documents, 16),
    "grouped by length, as many tokens a step": lambda documents: to_the_longest(sorted(documents, key=len), 21 * ROWS),
}


@pytest.fixture(scope="module")
def step():
    return training.stepper(fuse(training.gpt2()))


@pytest.mark.parametrize("name", LAYOUTS)
def test_training(measure, step, name):
    documents = [np.random.randint(0, training.VOCAB, length) for length in message_lengths(sized(8000, 400))]
    epoch = list(LAYOUTS[name](documents))
    cells = [batch["labels"].numel() for batch in epoch]
    fill = int(torch.stack([(batch["shift_labels"] != -100).sum() for batch in epoch]).sum()) / sum(cells)
    typical = sorted(epoch, key=lambda batch: abs(batch["labels"].numel() - np.mean(cells)))
    batches = typical[:STEPS]
    useful = fill * sum(batch["labels"].numel() for batch in batches)
    options = {"count": useful, "unit": "target", "fill": fill, "rounds": 2, "shape": "fused GPT-2 small"}
    measure("training on messages", name, lambda: list(map(step, batches)), **options)
