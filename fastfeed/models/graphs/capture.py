"""Records a backbone's forward and backward as CUDA graphs, and replays them as one autograd node."""

import collections
import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from transformers import Cache

from fastfeed.models import backbone, fusion
from fastfeed.models.fusion import Call
from fastfeed.models.graphs.obstacles import NotReplayable
from fastfeed.models.traits import Traits
from fastfeed.upstream.torch import CAST_NODE, abandon_capture, copy_all

Gradients = list[torch.Tensor | None]
Rebuild = Callable[[torch.Tensor], Any]  # wraps a last hidden state in the backbone's own type of output


class Program:
    """One kind of call of a backbone, as a function from tensors to the last hidden state.

    Its *operands* are the call's tensors, and then the trained weights. All else stays as it was when it was made.
    It runs on a twin of the model. So other threads find the model unchanged, and a capture does not meet the real
    weights' autograd nodes, which DDP or an earlier loss keeps tied to another stream.
    """

    rebuild: Rebuild
    kernels: list[Any]

    def __init__(self, model: Any, traits: Traits, kwargs: dict[str, Any], call: Call, documents: int | None) -> None:
        self.names = [name for name, value in kwargs.items() if isinstance(value, torch.Tensor)]
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.documents = documents  # the most that a batch may hold, if attention is variable-length
        self.device = kwargs[self.names[0]].device
        self.autocasts = torch.is_autocast_enabled(self.device.type)
        self.model = twin(model, {id(model._fusion): dataclasses.replace(model._fusion, graphs=None)})
        self._traits = traits
        self._constants = {name: value for name, value in kwargs.items() if name not in self.names}
        self._call = call.owner, call.takes_stand_in, call.boundary
        self._autocast_dtype = torch.get_autocast_dtype(self.device.type)

    def operands(self, kwargs: dict[str, Any]) -> list[torch.Tensor]:
        return [*map(kwargs.__getitem__, self.names), *self.weights]

    def __call__(self, operands: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor] = ()) -> torch.Tensor:
        """Runs the forward, and notes its `kernels` and `rebuild`. Any `buffers` take the place of the model's own."""
        inputs = dict(zip(self.names, operands, strict=False))
        replaced = dict(zip(map(id, self.weights), operands[len(inputs) :], strict=True))
        replaced |= zip(map(id, self.model.buffers()), buffers, strict=False)
        call = Call(*self._call)
        call.most_documents = self.documents
        # A graph must cast the weights in every replay, and so cannot take them from autocast's cache.
        autocast = torch.autocast(self.device.type, self._autocast_dtype, self.autocasts, cache_enabled=False)
        with fusion.inside(call), torch.enable_grad(), autocast:
            output = backbone.run(twin(self.model, replaced), self._traits, self._constants | inputs, call)
        self.kernels = call.kernels
        hidden, self.rebuild = _split(output)
        return hidden


def leaves(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns new leaves with no hint, hook or gradient. Weights share their memory, and inputs are copied."""
    return [
        torch.nn.Parameter(each.detach()) if isinstance(each, torch.nn.Parameter) else _leaf(each) for each in operands
    ]


def _leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).requires_grad_(tensor.requires_grad)


def _split(output: Any) -> tuple[torch.Tensor, Rebuild]:
    """Takes the last hidden state out of a backbone's output, which must hold nothing else.

    A second tensor would come from inside the graph, where no hook or `autograd.grad` could reach its gradient.
    """
    kind = type(output)
    values = list(output.values() if isinstance(output, dict) else output)
    if any(isinstance(each, Cache) for each in values):
        raise NotReplayable("the model returns a key-value cache; pass use_cache=False")
    if not isinstance(values[0], torch.Tensor) or any(each is not None for each in values[1:]):
        raise NotReplayable("the backbone returns more than its last hidden state")
    if isinstance(output, dict):
        name = next(iter(output))
        return values[0], lambda hidden: kind(**{name: hidden})
    nones = values[1:]
    return values[0], lambda hidden: (hidden, *nones)


def twin(value: Any, replaced: dict[int, Any]) -> Any:
    """Copies a tree of modules, but not its tensors.

    `replaced` maps an object's id to what takes its place in the copy. It gains each module that is copied.
    """
    if id(value) in replaced:
        return replaced[id(value)]
    if isinstance(value, torch.nn.Module):
        copy = replaced[id(value)] = object.__new__(type(value))
        vars(copy).update(twin(vars(value), replaced))
        return copy
    if isinstance(value, MethodType) and isinstance(value.__self__, torch.nn.Module):
        return MethodType(value.__func__, twin(value.__self__, replaced))
    if isinstance(value, dict):
        return {key: twin(item, replaced) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(twin(item, replaced) for item in value)
    return value


class Graph:
    """A program's forward and backward, as two CUDA graphs.

    Backward reuses the memory of the activations, so it can run only once after each forward. Both methods return the
    graph's own memory, which the next replay in the pool overwrites.
    """

    def __init__(
        self, program: Program, operands: Sequence[torch.Tensor], is_random: bool, pool: Any, stream: torch.cuda.Stream
    ) -> None:
        self.program = program
        self._is_random = is_random
        torch.cuda.empty_cache()  # or the pool would come on top of an eager run's memory
        reserved = torch.cuda.memory_reserved(program.device)
        given = leaves(operands)
        self._operands = [each.detach() for each in given]  # they keep the captured addresses from being freed
        self._weights = list(program.model.parameters())
        self._addresses = _addresses(self._weights)

        torch.cuda.synchronize(program.device)  # a capture resets the seed that graphs in flight read
        with _recording(pool, stream) as self._forward:
            hidden = program(given)
        self._hidden = hidden.detach()
        self._upstream = torch.empty_like(hidden)
        with _recording(pool, stream) as self._backward:
            self._gradients = narrow_gradients(hidden, self._upstream, given)
            if is_random:  # torch hands the generator's state only to a graph that advances it
                torch.rand(1, device=program.device)
        torch.cuda.synchronize(program.device)
        self.reserved_bytes = torch.cuda.memory_reserved(program.device) - reserved

    def has_weights_in_place(self) -> bool:
        return self._addresses == _addresses(self._weights)

    def forward(self, operands: Sequence[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns the last hidden state, and the random state that it began from, if it draws random numbers."""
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


def narrow_gradients(output: torch.Tensor, upstream: torch.Tensor, operands: list[torch.Tensor]) -> Gradients:
    """Runs backward, and returns the operands' gradients.

    The gradient of a weight that autocast has lowered stays in 16 bits. `copied` widens it, for no extra traffic.
    """
    narrow: dict[int, torch.Tensor] = {}

    def divert(at: int, gradients: tuple[torch.Tensor | None, ...]) -> tuple[None] | None:
        if gradients[0] is None or gradients[0].stride() != operands[at].stride() or at in narrow:
            return None
        narrow[at] = gradients[0]
        return (None,)

    for node, at in _edges_to(operands, output):
        if node.name() == CAST_NODE:
            node.register_prehook(functools.partial(divert, at))
    output.backward(upstream)
    gradients = [each.grad for each in operands]
    for at, gradient in narrow.items():
        others = gradients[at]
        gradients[at] = gradient if others is None else others.add_(gradient)
    narrow.clear()  # the hooks live as long as the output
    return gradients


def copied(gradients: Gradients, operands: Sequence[torch.Tensor]) -> Gradients:
    """Copies the gradients out of the graph's memory, into the dtypes that the operands keep their gradients in."""
    copies: Gradients = []
    groups: dict[Any, tuple[list[torch.Tensor], list[torch.Tensor]]] = collections.defaultdict(lambda: ([], []))
    for gradient, operand in zip(gradients, operands, strict=True):
        if gradient is None:
            copies.append(None)
            continue
        copy = torch.empty_like(gradient, dtype=operand.grad_dtype if operand.is_leaf else operand.dtype)
        copies.append(copy)
        targets, sources = groups[gradient.dtype, copy.dtype]
        targets.append(copy)
        sources.append(gradient)
    for targets, sources in groups.values():
        copy_all(targets, sources)
    return copies


def _edges_to(operands: list[torch.Tensor], output: torch.Tensor) -> Iterator[tuple[Any, int]]:
    """Yields each autograd node below `output` that hands an operand its gradient, with that operand's index."""
    places = {id(each): at for at, each in enumerate(operands)}
    nodes: list[Any] = [output.view_as(output).grad_fn]  # the output may itself be a leaf
    seen = set(nodes)
    for node in nodes:
        for following, _ in node.next_functions:
            if (at := places.get(id(getattr(following, "variable", None)))) is not None:
                yield node, at
            elif following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)


class Replay(torch.autograd.Function):
    """Replays a graph. It hands out copies, so no later replay changes what the user holds.

    Until its first backward, `ctx.graph` marks the pool's activations as this forward's. After that, a loss that the
    user keeps no longer keeps the graph alive.
    """

    @staticmethod
    def forward(ctx: Any, graph: Graph, *operands: torch.Tensor) -> torch.Tensor:
        ctx.graph = graph
        ctx.program = graph.program
        hidden, ctx.random_state = graph.forward(operands)
        count = len(ctx.program.names)
        inputs = [each if each.requires_grad else each.clone() for each in operands[:count]]  # a feed may refill them
        ctx.save_for_backward(*inputs, *operands[count:])
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        operands = ctx.saved_tensors  # as in eager mode, this raises if a weight has been stepped since forward
        try:
            if ctx.graph is not None and not torch.is_grad_enabled() and ctx.graph.has_weights_in_place():
                return None, *copied(ctx.graph.backward(upstream, ctx.random_state), operands)
        finally:
            ctx.graph = None
        return None, *_eagerly(ctx, operands, upstream)


def _eagerly(ctx: Any, operands: tuple[torch.Tensor, ...], upstream: torch.Tensor) -> Gradients:
    """Runs the forward again and differentiates that: for a second backward, `create_graph=True`, or moved weights."""
    creates_graph = torch.is_grad_enabled()
    given = [each.view_as(each) for each in operands] if creates_graph else leaves(operands)
    with drawing_from(ctx.random_state, ctx.program.device):
        hidden = ctx.program(given)
    if not creates_graph:
        hidden.backward(upstream)  # `grad` does not work through a reentrant checkpoint
        return [each.grad for each in given]
    wanted = [each for each in given if each.requires_grad]
    found = iter(torch.autograd.grad(hidden, wanted, upstream, create_graph=True, allow_unused=True))
    return [next(found) if each.requires_grad else None for each in given]
