"""Short messages and long chats: the time to plan their packs, and to train on them in each layout."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from bench import models, training
from bench.epochs import message_lengths
from bench.machine import EVERYTHING, ON_GPU, REHEARSAL, sized
from fastfeed import FastFeed, chats, fuse
from fastfeed.feed.tokens.samples import Boundaries
from fastfeed.source.slices import offsets_of
from fastfeed.source.tokens import Tokens

ROWS = 16 if ON_GPU else 2  # of 512 tokens; on a CPU that is as many cells as 16 messages padded to their longest
STEPS = sized(20 if ON_GPU else 1, 1)
CHATS_A_STEP = 3  # padded, about as many cells as one packed row. A larger batch pads more, and takes 19 GB on a CPU
PLANNED = sized(10**7, 10**4)


@pytest.mark.parametrize(
    ("name", "count"), [("fastfeed, a tenth of the documents", PLANNED // 10), ("fastfeed", PLANNED)]
)
def test_planning(measure, name, count):
    offsets = offsets_of(message_lengths(count))
    layout = Boundaries.of(Tokens(np.broadcast_to(0, offsets[-1]), offsets=offsets), 512, pack=True)
    measure("planning packs", name, lambda: layout.cut(0), rounds=7, unit="plan", shape=f"{PLANNED:,} documents")


def to_the_longest(documents, size):
    """Built beforehand, and right-padded with no mask: the peers pay for no collator, and keep the causal fast path."""
    groups = [documents[start : start + size] for start in range(0, len(documents), size)]
    return [next(iter(FastFeed(groups[index], size))) for index in np.random.default_rng(0).permutation(len(groups))]


LAYOUTS = {
    "fastfeed": lambda documents: FastFeed(documents, 2 * ROWS, seq_len=256, pack=True, drop_last=True),
    "fastfeed, rows of 1,024": lambda documents: FastFeed(
        documents, ROWS // 2, seq_len=1024, pack=True, drop_last=True
    ),
    "padded to 512": lambda documents: FastFeed(documents, ROWS, seq_len=512),
    "padded to the longest of 16": lambda documents: to_the_longest(documents, 16),
    "grouped by length, as many tokens a step": lambda documents: to_the_longest(sorted(documents, key=len), 21 * ROWS),
}


def typical_steps(step, feed):
    """Steps on the batches whose size is nearest the epoch's mean, their targets at the epoch's fill, and that fill."""
    epoch = list(feed)
    cells = [batch["labels"].numel() for batch in epoch]
    fill = int(torch.stack([(batch["labels"][:, 1:] != -100).sum() for batch in epoch]).sum()) / sum(cells)
    batches = sorted(epoch, key=lambda batch: abs(batch["labels"].numel() - np.mean(cells)))[:STEPS]
    return lambda: list(map(step, batches)), fill * sum(batch["labels"].numel() for batch in batches), fill


def compare(measure_in_turn, group, layouts, **options):
    steps, counts, fills = (dict(zip(layouts, column, strict=True)) for column in zip(*layouts.values(), strict=True))
    extras = {name: {"fill": fill} for name, fill in fills.items()}
    measure_in_turn(group, steps, counts=counts, extras=extras, unit="target", **options)


@pytest.mark.headline
def test_training(measure_in_turn, plain):
    step = training.stepper(fuse(training.model()), is_ours=True)
    documents = [np.random.randint(0, training.VOCAB, length) for length in message_lengths(sized(8000, 400))]
    names = [name for name in LAYOUTS if not (plain and name.startswith("fastfeed,"))]
    layouts = {name: typical_steps(step, LAYOUTS[name](documents)) for name in names}
    compare(measure_in_turn, "training on messages", layouts, rounds=7, shape="fused GPT-2 small")


def conversations():
    """Each one's `input_ids` and `labels`, and what they are."""
    if path := os.environ.get("FASTFEED_CHATS"):
        data = chats(path, AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"))
        rows = [(batch["input_ids"][0], batch["labels"][0]) for batch in FastFeed(data, 1, seq_len=8192, device="cpu")]
        ends = [int((labels != -100).nonzero().max()) + 1 for _, labels in rows]
        return [(ids[:end], labels[:end]) for (ids, labels), end in zip(rows, ends, strict=True)], Path(path).name
    # A log-normal fit to the first 80 records of LLaMA-Factory's kto_en demo, of whose tokens 75% are learnt.
    lengths = np.random.default_rng(0).lognormal(sized(6.23, 3), 0.91, 80).clip(8, 4491).astype(np.int64)
    rows = [torch.randint(0, training.VOCAB, (length,)) for length in lengths]
    return [(ids, ids.masked_fill(torch.arange(len(ids)) < len(ids) // 4, -100)) for ids in rows], "chat-length rows"


@pytest.mark.skipif(not (EVERYTHING or REHEARSAL), reason="slow on a CPU; set FASTFEED_BENCH=all")
@pytest.mark.filterwarnings("ignore:these fields")
def test_chats(measure_in_turn):
    rows, name = conversations()

    def feed(chosen, size, **options):
        return FastFeed(dict(zip(("input_ids", "labels"), zip(*chosen, strict=True), strict=True)), size, **options)

    def padded(size):
        epochs = [np.random.default_rng(epoch).permutation(len(rows)) for epoch in range(4 * size)]
        groups = np.concatenate(epochs).reshape(-1, size)
        return [next(iter(feed([rows[at] for at in group], size))) for group in groups]

    stock = training.model(models.SMOLLM2)
    stock.config.use_cache = False
    stock_step = training.stepper(stock, is_ours=False)
    layouts = {
        "fastfeed": typical_steps(
            training.stepper(fuse(training.model(models.SMOLLM2)), is_ours=True), feed(rows, 1, pack=True)
        ),
        f"stock, padded to the longest of {CHATS_A_STEP}": typical_steps(stock_step, padded(CHATS_A_STEP)),
        "stock, one conversation a step": typical_steps(stock_step, padded(1)),
    }
    compare(measure_in_turn, "training on chats", layouts, rounds=3, shape=f"SmolLM2-135M on {name}")
