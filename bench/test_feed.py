"""One epoch of (inputs, targets) batches, on the device. fastfeed also makes `labels`, which the peers do not."""

import collections
import os

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from bench.machine import DEVICE, ON_GPU, sized
from fastfeed import FastFeed

BATCH, SEQ_LEN, ROWS = 16, 512, sized(32_768, 256)
EPOCH = {"count": ROWS // BATCH, "unit": "batch", "shape": f"{ROWS:,} rows, batches of {BATCH} x {SEQ_LEN}"}
WORKERS = sized([count for count in (0, 1, 2, 4, 8) if count <= (os.cpu_count() or 1)], [0])


@pytest.fixture(scope="module")
def rows():
    return torch.randint(0, 50257, (ROWS, SEQ_LEN), generator=torch.Generator().manual_seed(0))


def drain(batches):
    collections.deque(batches, maxlen=0)


def uploaded(batches):
    return ((x.to(DEVICE, non_blocking=True), y.to(DEVICE, non_blocking=True)) for x, y in batches)


def test_fastfeed(measure, rows):
    feed = FastFeed(rows, BATCH)
    measure("feed", "fastfeed", lambda: drain(feed), rounds=21, **EPOCH)


@pytest.mark.parametrize("workers", WORKERS)
def test_dataloader(measure, rows, workers):
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": ON_GPU}
    loader = DataLoader(TensorDataset(rows, rows.roll(-1, 1)), BATCH, shuffle=True, **options)
    batches = uploaded if DEVICE.type != "cpu" else iter
    measure(
        "feed", f"DataLoader, {workers} workers", lambda: drain(batches(loader)), rounds=3 if workers else 7, **EPOCH
    )


def test_indexing(measure, rows):
    x, y = rows.to(DEVICE), rows.roll(-1, 1).to(DEVICE)

    def epoch():
        drain((x[perm], y[perm]) for perm in torch.randperm(ROWS, device=DEVICE).split(BATCH))

    measure("feed", "indexing: x[perm], y[perm]", epoch, rounds=21, **EPOCH)


@pytest.mark.parametrize(("name", "count"), [("fastfeed, a tenth of the rows", ROWS), ("fastfeed", 10 * ROWS)])
def test_first_batch(measure, name, count):
    feed = FastFeed(torch.randint(0, 32767, (count, SEQ_LEN), dtype=torch.int16), BATCH)
    measure("first batch of an epoch", name, lambda: next(iter(feed)), rounds=201, shape=f"{10 * ROWS:,} rows")
