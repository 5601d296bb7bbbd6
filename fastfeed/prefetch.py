"""Run the gather ahead of the training loop. The only module that touches streams, events and threads."""

import contextlib
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from fastfeed.gather import Filled, Gather
from fastfeed.order import Block

Item = TypeVar("Item")

CPU_BLOCK_BYTES = 3 << 20  # 16 batches of 16 x 512: enough to share the cost of a call, and still in cache
DEVICE_BLOCK_BYTES = 32 << 20  # two blocks are alive at a time
MAX_BLOCK_STEPS = 64  # by here a launch costs each batch less than its views do


def _one_ahead(items: Iterator[Item]) -> Generator[Item]:
    """Yields each item only after the next one has been asked for."""
    ahead = next(items, None)
    while ahead is not None:
        item, ahead = ahead, next(items, None)
        yield item


def _in_background(make: Callable[[Block], Item], blocks: Iterable[Block]) -> Generator[Item]:
    """The thread belongs to this pass, and ends with it. An error in it is raised here, when its block is due."""
    with ThreadPoolExecutor(1, "fastfeed") as worker:
        for future in _one_ahead(worker.submit(make, block) for block in blocks):
            yield future.result()


class Inline:
    """Fill each block on the caller's stream. A gather that works on the host does so in a thread, a block ahead."""

    def __init__(self, gather: Gather, device: torch.device, on_host: bool) -> None:
        self.gather, self._device, self._on_host = gather, device, on_host

    def steps_a_block(self, rows: int) -> int:
        budget = CPU_BLOCK_BYTES if self._device.type == "cpu" else DEVICE_BLOCK_BYTES
        return max(1, min(MAX_BLOCK_STEPS, budget // (rows * self.gather.row_bytes)))

    def batches(self, blocks: Iterable[Block]) -> Iterator[Any]:
        if not self._on_host:
            for block in blocks:
                yield from self.gather.split(self._fill(block))
            return
        with contextlib.closing(_in_background(self._fill, blocks)) as ready:
            for filled in ready:
                with torch.inference_mode(False):
                    filled = filled._replace(buffers=[buffer.to(self._device) for buffer in filled.buffers])
                yield from self.gather.split(filled)

    def _fill(self, block: Block) -> Filled:
        if not torch.is_inference_mode_enabled():
            return self.gather.fill(block)
        with torch.inference_mode(False):  # the block's later batches may be trained on
            return self.gather.fill(block)


class SideStream(Inline):
    """Fill each block on a stream of its own, one block ahead. Nothing here makes the host wait for the device.

    Every block is a new allocation, so the only hazards are a read that comes too early and memory that the caching
    allocator hands out again too soon. Waits prevent the first, and `record_stream` the second. Pinned buffers are
    new too: torch's allocator for them reuses one only after its copy has ended.
    """

    def __init__(self, gather: Gather, device: torch.device, on_host: bool) -> None:
        super().__init__(gather, device, on_host)
        self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))  # for the upload
        for tensor in () if on_host else gather.tensors:
            tensor.record_stream(self._stream)  # the feed may be dropped while a block is being filled

    def batches(self, blocks: Iterable[Block]) -> Iterator[Any]:
        ahead = _in_background(self._launch, blocks) if self._on_host else _one_ahead(map(self._launch, blocks))
        index = self._device.index
        with contextlib.closing(ahead):
            for filled, done in ahead:
                joined = None
                for batch in self.gather.split(filled):
                    # The caller may change streams between two batches. This is the cheapest public way to ask.
                    if (current := torch.accelerator.current_stream(index).stream_id) != joined:
                        joined, consumer = current, torch.cuda.current_stream(index)
                        consumer.wait_event(done)
                        for buffer in filled.buffers:
                            buffer.record_stream(consumer)
                    yield batch

    def _launch(self, block: Block) -> tuple[Filled, torch.cuda.Event]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            filled = self._fill(block)
            if self._on_host:
                buffers = [buffer.pin_memory().to(self._device, non_blocking=True) for buffer in filled.buffers]
                filled = filled._replace(buffers=buffers)
            return filled, self._stream.record_event()


def prefetcher(gather: Gather, device: torch.device, on_host: bool) -> Inline:
    return (SideStream if device.type == "cuda" else Inline)(gather, device, on_host)
