"""Holds a new graph's first replay against an eager run. The graph is trusted only if the two agree.

Both runs take made-up gradients on aliases of the weights, and leave the random state as it was. So whatever goes
wrong here, the user's step is untouched.
"""

import collections
import contextlib
import functools
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fastfeed.backends.fast_paths import SYNC_WARNING, checking
from fastfeed.models import fusion
from fastfeed.models.graphs.capture import Gradients, Graph, Program, drawing_from, leaves
from fastfeed.models.graphs.obstacles import DRAWS_ON_THE_HOST, NotReplayable

# The kernels are the same, but some add with atomics, in any order. A wrong dropout mask is off by a tenth or more.
TOLERANCE_IN_16_BITS = 3e-2
TOLERANCE = 3e-3  # this allows for TF32
# A gradient that is 0 in theory, as the keys' bias has, is all rounding. So each norm gains this share of their mean.
NOISE_FLOOR = 0.1
PIECE = 1 << 22  # values that are compared at once, so that an embedding takes no memory of its own size
UPSTREAM_SCALE = 1e-2  # so that fp16 neither overflows nor underflows
# The GPU bounds the step if it finishes a backward later than the host does, by this share of the host's time.
BUSY_SHARE = 0.5
LEAST_LAG = 0.02  # seconds. Another process on the GPU can cause a shorter lag


class EagerRun(NamedTuple):
    hidden: torch.Tensor
    upstream: torch.Tensor  # the made-up gradient of `hidden`
    gradients: Gradients
    activation_bytes: int
    is_random: bool
    keeps_gpu_busy: bool


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Surrounds a capture and its check, which are no part of the user's call and must leave no trace in it."""
    with checking(device), fusion.inside(None), torch.cuda.device(device), torch.autocast(device.type, enabled=False):
        yield


def run_eagerly(program: Program, kwargs: dict[str, Any]) -> EagerRun:
    """Runs forward and backward, which also loads the kernels. Drops from `program` the weights with no gradient."""
    device = program.device
    operands = leaves(program.operands(kwargs))
    buffers = [buffer.clone() for buffer in program.model.buffers()]
    state = torch.cuda.get_rng_state(device)
    allocated = torch.cuda.memory_allocated(device)
    with drawing_from(state, device), refusing_syncs():
        with refusing_host_randomness():
            hidden = program(operands, buffers)
        activations = torch.cuda.memory_allocated(device) - allocated
        is_random = not torch.equal(state, torch.cuda.get_rng_state(device))
        if not hidden.requires_grad:
            raise NotReplayable("nothing in the backbone is trained")
        upstream = torch.randn_like(hidden) * UPSTREAM_SCALE
        began = time.perf_counter()
        hidden.backward(upstream)
        launched = time.perf_counter()
    torch.cuda.synchronize(device)
    is_busy = time.perf_counter() - launched > max(BUSY_SHARE * (launched - began), LEAST_LAG)
    if not agree(buffers, list(program.model.buffers()), 0):
        raise NotReplayable("a layer changes its buffers, as batch normalization does")

    inputs = len(program.names)
    gradients = [each.grad for each in operands]
    used = [at for at, gradient in enumerate(gradients) if at < inputs or gradient is not None]
    program.weights = [program.weights[at - inputs] for at in used[inputs:]]
    return EagerRun(hidden.detach(), upstream, [gradients[at] for at in used], activations, is_random, is_busy)


def compare_first_replay(graph: Graph, kwargs: dict[str, Any], eager: EagerRun) -> None:
    """Raises `NotReplayable` unless a replay gives the eager run's output and gradients."""
    program = graph.program
    is_in_16_bits = program.autocasts or any(weight.itemsize == 2 for weight in program.model.parameters())
    tolerance = TOLERANCE_IN_16_BITS if is_in_16_bits else TOLERANCE
    with drawing_from(torch.cuda.get_rng_state(program.device), program.device), torch.no_grad():
        hidden, random_state = graph.forward(program.operands(kwargs))
        gradients = graph.backward(eager.upstream, random_state)
        if not (agree([hidden], [eager.hidden], tolerance) and agree(gradients, eager.gradients, tolerance)):
            raise NotReplayable("the first replay gave other results than an eager run")


def agree(actual: Sequence[torch.Tensor | None], expected: Sequence[torch.Tensor | None], tolerance: float) -> bool:
    """Compares pairs of tensors by their norms, with one sync. Small ones of one shape share their launches."""
    alike = collections.defaultdict(list)
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is not None and theirs is not None:
            alike[theirs.shape].append((ours, theirs))
        elif ours is not theirs:
            return False
    norms = []
    for shape, pairs in alike.items():
        count = max(PIECE // max(shape.numel(), 1), 1)
        for start in range(0, len(pairs), count):
            pieces = (_as_rows(side).split(PIECE, 1) for side in zip(*pairs[start : start + count], strict=True))
            norms.append(torch.stack([_errors_and_sizes(*each) for each in zip(*pieces, strict=True)]).norm(dim=0))
    if not norms:
        return True
    errors, sizes = torch.cat(norms, 1)
    return bool((errors <= tolerance * (sizes + NOISE_FLOOR * sizes.mean()).nan_to_num()).all())


def _as_rows(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    return (torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0]).reshape(len(tensors), tensors[0].numel())


def _errors_and_sizes(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Returns the norm of each row's difference and the norm of each expected row, as [2, rows]."""
    ours = ours.float()
    theirs = theirs.float()
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())  # both runs may overflow alike
    return torch.stack([(ours - theirs).masked_fill_(is_same, 0).norm(dim=1), theirs.nan_to_num(0, 0, 0).norm(dim=1)])


class refusing_host_randomness(TorchFunctionMode):
    """Raises if the block draws random numbers on the CPU, which a replay would not draw again.

    It watches this thread's calls and not the generator, which a loader's thread may be drawing from.
    """

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        state = torch.get_rng_state() if _may_draw(getattr(function, "__name__", "")) else None
        result = function(*args, **kwargs or {})
        if state is not None and isinstance(result, torch.Tensor) and result.is_cpu:
            torch.set_rng_state(state)
            raise NotReplayable(DRAWS_ON_THE_HOST)
        return result


@functools.cache
def _may_draw(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if op is not None and hasattr(op, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(op, overload).tags for overload in overloads)


@contextlib.contextmanager
def refusing_syncs() -> Iterator[None]:
    """Raises if this thread synchronizes in the block. torch's "error" mode would raise in other threads too."""
    thread = threading.current_thread()
    syncs: list[Any] = []

    def show(message: Any, *place: Any) -> None:
        if SYNC_WARNING not in str(message):
            original(message, *place)
        elif threading.current_thread() is thread:
            syncs.append(message)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", SYNC_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        original = warnings.showwarning
        warnings.showwarning = show  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    if syncs:
        raise NotReplayable("a layer synchronizes with the GPU")
