"""Run a pipeline ahead of the training loop. This is the feed's only module that touches CUDA streams and events."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch

from fastfeed.backends.operands import Block
from fastfeed.feed.pipeline import Filled, Pipeline
from fastfeed.feed.residency import Placement
from fastfeed.feed.tokens.pipeline import TokenPipeline

Item = TypeVar("Item")

CPU_BLOCK_BYTES = 15 << 18  # 20 batches of 16 x 512 share the cost of a call; from 4 MB on, numpy allocates slowly
DEVICE_BLOCK_BYTES = 32 << 20  # two blocks are alive at a time
MAX_BLOCK_STEPS = 64  # with this many, a batch's share of the launch costs less than making its views


def one_ahead(items: Iterator[Item]) -> Generator[Item]:
    """Yield each item only after the next one has been asked for."""
    ahead = next(items, None)
    while ahead is not None:
        item = ahead
        ahead = next(items, None)
        yield item


def _in_background(make: Callable[[Block], Item], blocks: Iterable[Block]) -> Generator[Item]:
    """Make each block in a thread that ends with the pass. An error there is raised here, when its block is due."""
    with ThreadPoolExecutor(1, "fastfeed") as worker:
        for future in one_ahead(worker.submit(make, block) for block in blocks):
            yield future.result()


def _moved(filled: Filled, move: Callable[[torch.Tensor], torch.Tensor]) -> Filled:
    return filled._replace(buffers={name: move(buffer) for name, buffer in filled.buffers.items()})


class Inline:
    """Fills each block on the caller's stream. Data that stays on the host is gathered in a thread, a block ahead."""

    def __init__(self, pipeline: Pipeline, device: torch.device) -> None:
        self.pipeline = pipeline
        self._device = device

    def steps_per_block(self, rows: int) -> int:
        budget = CPU_BLOCK_BYTES if self._device.type == "cpu" else DEVICE_BLOCK_BYTES
        return max(1, min(MAX_BLOCK_STEPS, budget // (rows * self.pipeline.row_bytes)))

    def batches(self, blocks: Iterable[Block]) -> Iterator[Any]:
        ready = self._staged(blocks) if self.pipeline.placement.staged else map(self._fill, blocks)
        return itertools.chain.from_iterable(map(self._split, ready))

    def _staged(self, blocks: Iterable[Block]) -> Iterator[Filled]:
        with contextlib.closing(_in_background(self._fill, blocks)) as ready:
            for filled in ready:
                with torch.inference_mode(False):
                    filled = _moved(filled, lambda buffer: buffer.to(self._device))
                yield filled

    def _fill(self, block: Block) -> Filled:
        if not torch.is_inference_mode_enabled():
            return self.pipeline.fill(block)
        with torch.inference_mode(False):  # the block's later batches may be trained on
            return self.pipeline.fill(block)

    def _split(self, filled: Filled) -> Iterable[Any]:
        if not torch.is_inference_mode_enabled():
            return self.pipeline.split(filled)
        with torch.inference_mode(False):  # inference tensors hide edits, so a stale hint would be trusted
            return self.pipeline.split(filled)


class SideStream(Inline):
    """Fills each block on a stream of its own, one block ahead. Nothing here synchronizes with the GPU.

    Every block is a new allocation, so the only hazards are a read that comes too early and memory that the caching
    allocator hands out again too soon. Events prevent the first, and `record_stream` the second. Pinned buffers are
    new too: torch's allocator for them reuses one only after its copy has ended.
    """

    def __init__(self, pipeline: Pipeline, device: torch.device, uploaded_on: torch.cuda.Stream | None = None) -> None:
        super().__init__(pipeline, device)
        if uploaded_on is not None:  # fills then follow the upload, on the stream that owns its memory
            self._stream = uploaded_on
            return
        self._stream = torch.cuda.Stream(device)
        self._stream.wait_stream(torch.cuda.current_stream(device))  # the data was uploaded on that stream
        if not pipeline.placement.staged:
            for tensor in pipeline.tensors + pipeline.order.tensors:
                tensor.record_stream(self._stream)  # the feed may be dropped while a block is being filled

    def batches(self, blocks: Iterable[Block]) -> Iterator[Any]:
        if self.pipeline.placement.staged:
            ahead = _in_background(self._launch, blocks)
        else:
            ahead = one_ahead(map(self._launch, blocks))
        index = self._device.index
        with contextlib.closing(ahead):
            for filled, done in ahead:
                waiting_stream = None
                for batch in self._split(filled):
                    # The caller may change streams between two batches. This is the cheapest public way to ask.
                    current = torch.accelerator.current_stream(index).stream_id
                    if current != waiting_stream:
                        waiting_stream = current
                        consumer = torch.cuda.current_stream(index)
                        consumer.wait_event(done)
                        for buffer in filled.buffers.values():
                            buffer.record_stream(consumer)
                    yield batch

    def _launch(self, block: Block) -> tuple[Filled, torch.cuda.Event]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            filled = self._fill(block)
            if self.pipeline.placement.staged:
                filled = _moved(filled, lambda buffer: buffer.pin_memory().to(self._device, non_blocking=True))
            return filled, self._stream.record_event()


def prefetcher(pipeline: Pipeline, device: torch.device) -> Inline:
    return SideStream(pipeline, device) if device.type == "cuda" else Inline(pipeline, device)


class Uploader:
    """Sends a stream's windows from the host to their place. They share one side stream, and nothing synchronizes."""

    def __init__(self, placement: Placement, device: torch.device) -> None:
        self._placement = placement
        self._device = device

    def upload(self, on_host: TokenPipeline) -> Inline:
        target = self._placement.device
        with torch.inference_mode(False):
            if self._device.type != "cuda":
                return Inline(on_host.moved(self._placement, lambda tensor: tensor.to(target)), self._device)
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                pipeline = on_host.moved(self._placement, self._send)
        return SideStream(pipeline, self._device, self._stream)

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def _send(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self._placement.staged else tensor.pin_memory().to(self._device, non_blocking=True)


class Sent(NamedTuple):
    batch: Any
    uploads: list[torch.Tensor]
    done: torch.cuda.Event


class Sender:
    """Sends a DataLoader's batches to a GPU, on a side stream. `map_tensors(function, batch)` reaches their tensors."""

    def __init__(self, device: torch.device, map_tensors: Callable[[Any, Any], Any]) -> None:
        self._device = device
        self._map_tensors = map_tensors
        self._stream = torch.cuda.Stream(device)

    def send(self, batch: Any) -> Sent:
        uploads = []

        def upload(part: Any) -> Any:
            is_dense = type(part) is torch.Tensor and part.layout is torch.strided and not part.is_nested
            if not (is_dense and part.is_cpu) or part.requires_grad:
                return part.to(self._device)  # on the loop's stream, as the loop itself would
            pinned = part if part.is_pinned() else torch.empty_like(part, pin_memory=True).copy_(part)
            with torch.cuda.stream(self._stream):
                uploads.append(pinned.to(self._device, non_blocking=True))
            return uploads[-1]

        with torch.cuda.device(self._device):
            return Sent(self._map_tensors(upload, batch), uploads, self._stream.record_event())

    def receive(self, sent: Sent) -> Any:
        consumer = torch.cuda.current_stream(self._device)
        consumer.wait_event(sent.done)
        for upload in sent.uploads:
            upload.record_stream(consumer)
        return sent.batch
