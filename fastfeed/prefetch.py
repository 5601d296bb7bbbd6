"""Run the gather ahead of the training loop. The only module that touches streams and events."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from fastfeed.gather import Gather
from fastfeed.order import Block

CPU_BLOCK_BYTES = 3 << 19  # 8 batches of 16 x 512: enough to share the cost of a call, and still in cache
DEVICE_BLOCK_BYTES = 32 << 20  # two blocks are alive at a time
MAX_BLOCK_STEPS = 64  # by here a launch costs each batch less than its views do


def _fill(gather: Gather, block: Block) -> list[torch.Tensor]:
    if not torch.is_inference_mode_enabled():
        return gather.fill(block)
    with torch.inference_mode(False):  # the block's later batches may be trained on
        return gather.fill(block)


class Inline:
    """Fill each block when it is wanted, on the caller's stream."""

    def __init__(self, gather: Gather, device: torch.device) -> None:
        self.gather, self._device = gather, device

    def steps_a_block(self, rows: int) -> int:
        budget = CPU_BLOCK_BYTES if self._device.type == "cpu" else DEVICE_BLOCK_BYTES
        return max(1, min(MAX_BLOCK_STEPS, budget // (rows * self.gather.row_bytes)))

    def batches(self, blocks: Iterable[Block]) -> Iterator[Any]:
        for block in blocks:
            yield from self.gather.split(block, _fill(self.gather, block))


class SideStream(Inline):
    """Fill each block on a stream of its own, one block ahead. Nothing here makes the host wait.

    Every block is a new allocation, so the only hazards are a read that comes too early and memory that the caching
    allocator hands out again too soon. Waits prevent the first, and `record_stream` the second.
    """

    def __init__(self, gather: Gather, device: torch.device) -> None:
        super().__init__(gather, device)
        self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))  # for the upload
        for tensor in gather.tensors:
            tensor.record_stream(self._stream)  # the feed may be dropped while a block is being filled

    def batches(self, blocks: Iterable[Block]) -> Iterator[Any]:
        launched = map(self._launch, blocks)
        ahead = next(launched, None)
        while ahead is not None:
            (block, buffers, filled), ahead = ahead, next(launched, None)
            joined = None
            for batch in self.gather.split(block, buffers):
                # The caller may change streams between two batches. This is the cheapest public way to ask.
                if (current := torch.accelerator.current_stream(self._device.index).stream_id) != joined:
                    joined, consumer = current, torch.cuda.current_stream(self._device)
                    consumer.wait_event(filled)
                    for buffer in buffers:
                        buffer.record_stream(consumer)
                yield batch

    def _launch(self, block: Block) -> tuple[Block, list[torch.Tensor], torch.cuda.Event]:
        with torch.cuda.stream(self._stream):
            return block, _fill(self.gather, block), self._stream.record_event()


def prefetcher(gather: Gather, device: torch.device) -> Inline:
    return SideStream(gather, device) if device.type == "cuda" else Inline(gather, device)
