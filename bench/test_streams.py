"""A stream of pre-tokenized documents: its speed, the wait at its windows' edges, and its memory."""

import functools
import time
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from transformers import DataCollatorWithFlattening

from bench.epochs import BATCH, SEQ_LEN, WORKERS, drain
from bench.machine import DEVICE, sized
from bench.targets import STREAMS
from fastfeed import StreamFeed

WINDOW = sized(1 << 20, 1 << 14)
MEAN_LENGTH = 256
TOKENS = 4 * WINDOW
STEP_SECONDS = sized(BATCH * SEQ_LEN / 400e3, 0)  # GPT-2 small's, at the speed that it aims for on a GPU
SHAPE = f"documents of about {MEAN_LENGTH} tokens, windows of {WINDOW:,}, batches of {BATCH} x {SEQ_LEN}"


@functools.cache
def pool():
    random = np.random.default_rng(0)
    return [random.integers(50257, size=length).tolist() for length in random.integers(2, 2 * MEAN_LENGTH, 1024)]


class Documents(IterableDataset):
    """It costs almost nothing, and a DataLoader's workers each take their share."""

    def __init__(self, tokens):
        self.count = tokens // MEAN_LENGTH

    def __iter__(self):
        worker = get_worker_info()
        own = range(worker.id, self.count, worker.num_workers) if worker else range(self.count)
        documents = pool()
        return ({"input_ids": documents[at % len(documents)]} for at in own)


def source_of(kind, tokens):
    documents = Documents(tokens)
    if kind == STREAMS[0]:
        return documents
    return pytest.importorskip("datasets").Dataset.from_list(list(documents)).to_iterable_dataset(max(*WORKERS, 1))


def feed(source):
    return StreamFeed(source, BATCH, seq_len=SEQ_LEN, window=WINDOW, pack=True)


def load(loader):
    drain([value.to(DEVICE) for value in batch.values() if torch.is_tensor(value)] for batch in loader)


@pytest.mark.parametrize("kind", STREAMS)
def test_against_a_dataloader(measure_in_turn, kind):
    """The collator puts as many tokens in a batch, and does not shuffle."""
    passes = {"fastfeed": functools.partial(drain, feed(source_of(kind, TOKENS)))}
    shorter = source_of(kind, WINDOW)
    for workers in WORKERS:
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        loader = DataLoader(shorter, BATCH * SEQ_LEN // MEAN_LENGTH, collate_fn=DataCollatorWithFlattening(), **options)
        passes[f"DataLoader, {workers} workers"] = functools.partial(load, loader)
    counts = dict.fromkeys(passes, WINDOW // (BATCH * SEQ_LEN)) | {"fastfeed": TOKENS // (BATCH * SEQ_LEN)}
    measure_in_turn(f"streaming from {kind}", passes, counts=counts, unit="batch", rounds=3, shape=SHAPE)


def test_wait_at_edges(collect):
    """A sleep stands for the step. All time in `next` after the first batch counts, at an edge or not."""
    group = "a stream's edges"

    def records():
        batches = iter(feed(Documents(TOKENS)))
        next(batches)
        waits = []
        start = time.perf_counter()
        while True:
            time.sleep(STEP_SECONDS)
            asked = time.perf_counter()
            if next(batches, None) is None:
                break
            waits.append(time.perf_counter() - asked)
        for name, seconds in {"fastfeed": sum(waits), "the whole loop": time.perf_counter() - start}.items():
            yield {"group": group, "name": name, "unit": "batch", "seconds": seconds / len(waits), "shape": SHAPE}

    collect(group, ["fastfeed"], records)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("name", "tokens"), [("fastfeed, a tenth of the stream", TOKENS), ("fastfeed", 10 * TOKENS)])
def test_memory(measure, name, tokens):
    """On a CPU, a feed's memory is numpy's and Python's, and tracemalloc sees both."""

    def peak():
        tracemalloc.start()
        try:
            drain(feed(Documents(tokens)))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    options = {"count": tokens // (BATCH * SEQ_LEN), "unit": "batch", "shape": SHAPE}
    measure(
        "a stream's memory", name, lambda: drain(feed(Documents(tokens))), rounds=1, warm=False, peak=peak, **options
    )
