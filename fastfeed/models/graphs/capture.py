"""Record a program's forward and its backward, and run them again."""

import contextlib
import functools
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fastfeed.models.graphs import gradients
from fastfeed.models.graphs.gradients import Gradients
from fastfeed.models.graphs.program import Program, leaves
from fastfeed.upstream.torch import abandon_capture


class Graph:
    """Two CUDA graphs. Backward reuses the memory of the activations, so it can run only once after each forward.

    What these methods return is the graph's own memory, which the next replay in the pool overwrites.
    """

    def __init__(self, program: Program, operands: Sequence[torch.Tensor], is_random: bool, pool: Any) -> None:
        self.program = program
        self._is_random = is_random
        torch.cuda.empty_cache()  # or the pool would come on top of an eager run's memory
        reserved, allocated = _memory(program.device)
        given = leaves(operands)
        self._operands = [each.detach() for each in given]  # they keep the captured addresses from being freed
        self._weights = list(program.model.parameters())
        self._addresses = _addresses(self._weights)
        recording = functools.partial(_recording, pool.handle, pool.stream)

        torch.cuda.synchronize(program.device)  # a capture resets the seed that graphs in flight read
        with recording() as self._forward:
            hidden, self.rebuild, self.kernels = program(given)
        self._hidden = hidden.detach()
        self._upstream = torch.empty_like(hidden)
        with recording() as self._backward:
            self._gradients = gradients.backward(hidden, self._upstream, given)
            if is_random:  # torch hands the generator's state only to a graph that advances it
                torch.rand(1, device=program.device)
        torch.cuda.synchronize(program.device)
        now_reserved, now_allocated = _memory(program.device)
        self.reserved_bytes = now_reserved - reserved
        self.allocated_bytes = now_allocated - allocated  # the operands, the output and the gradients

    def has_weights_in_place(self) -> bool:
        return self._addresses == _addresses(self._weights)

    def forward(self, operands: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The last hidden state, and the random state that it began from, if it depends on that."""
        for at in range(len(self.program.names)):
            self._operands[at].copy_(operands[at])
        random_state = torch.cuda.get_rng_state(self.program.device) if self._is_random else None
        self._forward.replay()
        return self._hidden, random_state

    def backward(self, upstream: torch.Tensor, random_state: torch.Tensor | None) -> Gradients:
        self._upstream.copy_(upstream)
        with drawing_from(random_state, self.program.device):  # a checkpoint draws the forward's masks again
            self._backward.replay()
        return self._gradients


@contextlib.contextmanager
def drawing_from(state: torch.Tensor | None, device: torch.device) -> Iterator[None]:
    """The block draws from `state`, and leaves the generator as it was. With None, it draws nothing."""
    with contextlib.ExitStack() as undo:
        if state is not None:
            undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
            torch.cuda.set_rng_state(state, device)
        yield


def _memory(device: torch.device) -> tuple[int, int]:
    return torch.cuda.memory_reserved(device), torch.cuda.memory_allocated(device)


def _addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


@contextlib.contextmanager
def _recording(handle: Any, stream: torch.cuda.Stream) -> Iterator[torch.cuda.CUDAGraph]:
    """`torch.cuda.graph` would leave its stream current after a failure."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), contextlib.ExitStack() as undo:
        if gc.isenabled():  # collecting a dropped model would destroy its graphs, which spoils this capture
            gc.disable()
            undo.callback(gc.enable)
        graph.capture_begin(handle, capture_error_mode="thread_local")  # loaders and NCCL go on in their threads
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the first error names the cause
                _end(graph, handle, stream.device)
            raise
        _end(graph, handle, stream.device)


def _end(graph: torch.cuda.CUDAGraph, handle: Any, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        abandon_capture(device, handle)
        _leave_capture_mode(device)
        raise


def _leave_capture_mode(device: torch.device) -> None:
    """After a failed capture, torch 2.11 refuses to draw random numbers until another capture has ended."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()
