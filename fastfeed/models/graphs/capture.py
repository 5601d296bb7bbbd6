"""Records a backbone's forward and backward as CUDA graphs, and replays them as one autograd node."""

import contextlib
import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fastfeed.models.graphs import sizes
from fastfeed.models.graphs.gradients import Gradients, Loan
from fastfeed.models.graphs.obstacles import NotReplayable
from fastfeed.models.graphs.program import Program, leaves, results_of, trained
from fastfeed.models.linear.gradients import nodes_after
from fastfeed.upstream.torch import abandon_capture, borrowed

OTHER_RESULTS = "the first replay gave other results than an eager run"


class Graph:
    """A program's forward and backward at one size, as two CUDA graphs.

    It owns none of the pool's memory, so a graph of another size takes the same, even for its inputs and gradients.
    Backward reuses the memory of the activations, so it can run only once after each forward.
    """

    def __init__(
        self, program: Program, kwargs: dict[str, Any], size: sizes.Size, pool: Any, stream: torch.cuda.Stream
    ) -> None:
        self.program = program
        self.size = size
        self._weights = list(program.model.parameters())
        self._addresses = _addresses(self._weights)
        examples = program.inputs(kwargs, size)
        reserved = torch.cuda.memory_reserved(program.device)

        torch.cuda.synchronize(program.device)  # a capture resets the seed that graphs in flight read
        with _recording(pool, stream) as self._forward:
            inputs = [torch.empty_like(each).requires_grad_(each.requires_grad) for each in examples]
            given = inputs + leaves(program.weights)
            results = results_of(program(given))
            upstream = list(map(torch.empty_like, results))
        with _recording(pool, stream) as self._backward:
            torch.autograd.backward(*trained(results, upstream))
            if program.is_random:  # torch hands the generator's state only to a graph that advances it
                torch.rand(1, device=program.device)
        self.reserved_bytes = torch.cuda.memory_reserved(program.device) - reserved

        gradients = [each.grad for each in given]
        for each in given:  # the twin may last until a garbage collection
            each.grad = None
        of_weights = [each for each in gradients[len(inputs) :] if each is not None]
        if len(of_weights) < len(program.weights):
            raise NotReplayable(OTHER_RESULTS)
        self.loan = Loan(program.weights, of_weights, self._backward)
        self._of_inputs = [None if each is None else borrowed(each) for each in gradients[: len(inputs)]]
        self.has_gradient = [each.requires_grad for each in results]
        self._results, self._upstream, self._inputs = (
            list(map(borrowed, each)) for each in (results, upstream, inputs)
        )

    def has_weights_in_place(self) -> bool:
        return self._addresses == _addresses(self._weights)

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], torch.Tensor | None]:
        """Returns the results, in the pool's memory, and the random state that they began from, if any."""
        for place, values in zip(self._inputs, inputs, strict=True):
            place.copy_(values)
        random_state = torch.cuda.get_rng_state(self.program.device) if self.program.is_random else None
        self._forward.replay()
        return self._results, random_state

    def backward(self, upstream: Sequence[torch.Tensor | None], random_state: torch.Tensor | None) -> Gradients:
        """Returns the gradients of the inputs. Those of the weights are in `loan`. Filler gets no `upstream`."""
        for place, given in zip(self._upstream, upstream, strict=True):
            if given is None or given.shape != place.shape:
                place.zero_()
            if given is not None:
                place[tuple(map(slice, given.shape))].copy_(given)
        with drawing_from(random_state, self.program.device):  # a checkpoint draws the forward's masks again
            self._backward.replay()
        return [None if each is None else each.clone() for each in self._of_inputs]


@contextlib.contextmanager
def drawing_from(state: torch.Tensor | None, device: torch.device) -> Iterator[None]:
    """Makes the block draw its random numbers from `state`, and then restores the generator. None does nothing."""
    with contextlib.ExitStack() as undo:
        if state is not None:
            undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
            torch.cuda.set_rng_state(state, device)
        yield


def _addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


@contextlib.contextmanager
def _recording(pool: Any, stream: torch.cuda.Stream) -> Iterator[torch.cuda.CUDAGraph]:
    """Captures the block. Unlike `torch.cuda.graph`, it restores the current stream after a failure too."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream), contextlib.ExitStack() as undo:
        if gc.isenabled():  # collecting a dropped model would destroy its graphs, which spoils this capture
            gc.disable()
            undo.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")  # loaders and NCCL go on in their threads
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the first error names the cause
                _end(graph, pool, stream.device)
            raise
        _end(graph, pool, stream.device)


def _end(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        abandon_capture(device, pool)
        _leave_capture_mode(device)
        raise


def _leave_capture_mode(device: torch.device) -> None:
    """After a failed capture, torch 2.11 refuses to draw random numbers until another capture has ended."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")
    torch.zeros(1, device=device)
    graph.capture_end()


class Replay(torch.autograd.Function):
    """Replays a graph, and returns copies of its results without their filler.

    Until its first backward, `ctx.graph` marks the pool's activations as this forward's. After that, a loss that the
    user keeps no longer keeps the graph alive.
    """

    @staticmethod
    def forward(ctx: Any, graph: Graph, size: sizes.Size, *operands: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.graph = graph
        ctx.program = program = graph.program
        ctx.corner = sizes.corner(program.output_axes, size)
        results, ctx.random_state = graph.forward(operands[: len(program.names)])
        for _ in range(program.host_draws or 0):  # so that later draws are those of an eager run
            torch.rand([])
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        copies = tuple(each[ctx.corner].clone() for each in results)
        ctx.mark_non_differentiable(*(each for each, has in zip(copies, graph.has_gradient, strict=True) if not has))
        return copies

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        _ = ctx.saved_tensors  # as in eager mode, this raises if a weight has been stepped since forward
        is_usual = upstream[0] is not None and not torch.is_grad_enabled()  # a router's loss alone misses some weights
        try:
            if ctx.graph is not None and is_usual and ctx.graph.has_weights_in_place():
                of_inputs = ctx.graph.backward(upstream, ctx.random_state)
                return None, None, *of_inputs, *ctx.graph.loan.hand_out(nodes_after(ctx, len(of_inputs)))
        finally:
            ctx.graph = None
        return None, None, *_eagerly(ctx, upstream)


def run_again(ctx: Any) -> tuple[list[torch.Tensor], Any]:
    """Runs the forward of a `Replay` eagerly, in its backward. Returns the new operands, and the backbone's output."""
    operands = ctx.saved_tensors
    given = [each.view_as(each) for each in operands] if torch.is_grad_enabled() else leaves(operands)
    with torch.enable_grad(), drawing_from(ctx.random_state, ctx.program.device):
        return given, ctx.program(given)


def _eagerly(ctx: Any, upstream: Sequence[torch.Tensor | None]) -> Gradients:
    """Runs the forward again and differentiates that: for a second backward, `create_graph=True`, or moved weights."""
    given, output = run_again(ctx)
    with torch.enable_grad():
        results, upstream = trained([each[ctx.corner] for each in results_of(output)], upstream)
    if not torch.is_grad_enabled():
        torch.autograd.backward(results, upstream)  # `grad` does not work through a reentrant checkpoint
        return [each.grad for each in given]
    wanted = [each for each in given if each.requires_grad]
    found = iter(torch.autograd.grad(results, wanted, upstream, create_graph=True, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in given]
