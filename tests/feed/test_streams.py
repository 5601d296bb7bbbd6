"""The shipped prefetch code under the happens-before checker, which fails any test on a simulated GPU that races."""

import copy
import gc
import inspect
import re

import pytest
import torch

from fastfeed import FastFeed
from fastfeed.feed import prefetch
from tests.support.oracles import numbered, shuffled

ROWS = numbered(23)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_BLOCK_STEPS", 3)


@pytest.fixture(params=[{}, {"backend": "torch"}, {"residency": "host"}], ids=["triton", "torch", "host"])
def options(request):
    return request.param


def consume(batch):
    """Reads and writes the batch on the current stream, without synchronizing."""
    return batch["input_ids"].add_(0)[:, 0].clone()


def assert_epochs(served, device, *epochs):
    torch.cuda.synchronize(device)
    assert torch.cat(served).tolist() == [shuffled(p, 23, 0, epoch) for epoch in epochs for p in range(23)]


def several_epochs(device, **options):
    feed = FastFeed(ROWS, 2, device=device, **options)
    assert_epochs([consume(batch) for _ in range(3) for batch in feed], device, 0, 1, 2)


def an_abandoned_pass(device, **options):
    feed = FastFeed(ROWS, 2, device=device, **options)
    consume(next(iter(feed)))
    served = [consume(batch) for batch in feed]
    consume(next(iter(feed)))
    del feed  # with a block in flight
    assert_epochs(served, device, 1)


def two_feeds_at_once(device, **options):
    feeds = [FastFeed(ROWS, 2, device=device, **options) for _ in range(2)]
    first, second = zip(*(map(consume, pair) for pair in zip(*feeds, strict=True)), strict=True)
    assert_epochs([*first, *second], device, 0, 0)


def a_consumer_that_changes_streams(device, **options):
    feed, served = FastFeed(ROWS, 2, device=device, **options), []
    streams, batches = [torch.cuda.Stream(device) for _ in range(2)], iter(feed)
    for step in range(len(feed)):
        with torch.cuda.stream(streams[step % 2]):
            served.append(next(batches)["input_ids"][:, 0].clone())
    assert_epochs(served, device, 0)


def an_upload_that_is_still_running(device, **options):
    """A blocking copy hides a missing wait for the upload, so this one leaves work on the stream behind it."""
    feed = FastFeed(ROWS, 2, device=device, **options)
    torch.cuda.synchronize(device)
    for tensor in feed._supply.pipeline.tensors:
        tensor.add_(0)
    feed._supply = feed._supply.using(copy.copy(feed._supply.pipeline))
    assert_epochs([consume(batch) for batch in feed], device, 0)


SCENARIOS = [
    several_epochs,
    an_abandoned_pass,
    two_feeds_at_once,
    a_consumer_that_changes_streams,
    an_upload_that_is_still_running,
]
SOURCE = inspect.getsource(prefetch.SideStream)
GUARDS = list(re.finditer(r"[\w.]+\.(wait_\w+|record_stream)\(.*", SOURCE))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_prefetching_does_not_race(gpu, scenario, options):
    scenario(gpu, **options)


@pytest.mark.kernels
@pytest.mark.parametrize(("index", "residency"), [*((index, "device") for index in range(4)), (2, "host"), (3, "host")])
def test_dropping_any_one_wait_or_record_stream_is_a_race(monkeypatch, index, residency):
    from tests.gpusim.cuda import Card

    assert len(GUARDS) == 4
    namespace = dict(vars(prefetch))
    exec(SOURCE[: GUARDS[index].start()] + "pass" + SOURCE[GUARDS[index].end() :], namespace)
    monkeypatch.setattr(prefetch, "SideStream", namespace["SideStream"])
    with pytest.raises(AssertionError, match=r"does not wait for|is freed while"), Card():
        for scenario in SCENARIOS:
            scenario(torch.device("cuda", 1), residency=residency)


@pytest.mark.gpu
def test_a_slow_consumer_never_sees_an_overwritten_batch(options):
    rows = numbered(4096, 512)
    feed, served = FastFeed(rows, 16, shuffle=False, **options), []
    for batch in feed:
        torch.cuda._sleep(2_000_000)  # about a millisecond: the host and the side stream run far ahead
        served.append(batch["input_ids"].clone())
    assert torch.equal(torch.cat(served).cpu(), rows)


def test_memory_is_flat_over_30_epochs(gpu):
    feed, used = FastFeed(numbered(8), 2, device=gpu), []
    gc.collect()
    for _ in range(30):
        for batch in feed:
            consume(batch)
        torch.cuda.synchronize(gpu)
        used.append((torch.cuda.memory_allocated(gpu), torch.cuda.memory_reserved(gpu)))
    assert all(late <= early for early, late in zip(used[10], used[-1], strict=True))
