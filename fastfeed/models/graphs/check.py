"""Holds a program's first replay against an eager run, and finds out whether filler changes its results.

These runs take made-up gradients on aliases of the weights, and leave the random state as it was. So whatever goes
wrong here, the user's step is untouched.
"""

import collections
import contextlib
import dataclasses
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from fastfeed.backends.fast_paths import SYNC_WARNING, checking
from fastfeed.models import fusion
from fastfeed.models.graphs import sizes
from fastfeed.models.graphs.capture import OTHER_RESULTS, Graph, drawing_from
from fastfeed.models.graphs.gradients import Gradients
from fastfeed.models.graphs.obstacles import NotReplayable
from fastfeed.models.graphs.program import RETURNS_MORE, Program, leaves, results_of, trained, twin, values_of
from fastfeed.models.traits import context_of, words_in

# The kernels are the same, but some add with atomics, in any order. A wrong dropout mask is off by a tenth or more.
TOLERANCE_IN_16_BITS = 3e-2
TOLERANCE = 3e-3  # this allows for TF32
# A gradient that is 0 in theory, as the keys' bias has, is all rounding. So each norm gains this share of their mean.
NOISE_FLOOR = 0.1
# Of a tensor with more values than LARGE, only one in SAMPLED is compared, so that the check needs no memory.
LARGE = 1 << 12
SAMPLED = 61  # a prime, which walks through all the columns
UPSTREAM_SCALE = 1e-2  # so that fp16 neither overflows nor underflows
# The GPU bounds the step if it finishes a backward later than the host does, by this share of the host's time.
BUSY_SHARE = 0.5
LEAST_LAG = 0.02  # seconds. Another process on the GPU can cause a shorter lag

SHORTEST_TRIAL = 16  # tokens in a row of the filler's trial, if the context allows
# sdpa gives 0 for a query that sees no key. In torch 2.11, cuDNN's gives what it would with no mask at all.
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
LEAST_LEAK = 1e-6  # two runs of one shape round alike
RESHAPED = 4  # times the tolerance is for two runs of different shapes, whose kernels add in another order


class EagerRun(NamedTuple):
    upstream: list[torch.Tensor]  # the made-up gradients of the results
    results: Gradients  # samples of those results
    gradients: Gradients  # samples of the operands' gradients
    activation_bytes: int
    keeps_gpu_busy: bool


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Surrounds a capture and its check, which are no part of the user's call and must leave no trace in it."""
    with checking(device), fusion.inside(None), torch.cuda.device(device), torch.autocast(device.type, enabled=False):
        yield


def run_eagerly(program: Program, kwargs: dict[str, Any], size: sizes.Size) -> EagerRun:
    """Runs forward and backward, which also loads the kernels. Tells `program` what it has found out about it."""
    device = program.device
    operands = leaves(program.inputs(kwargs, size) + program.weights)
    buffers = [buffer.clone() for buffer in program.model.buffers()]
    state = torch.cuda.get_rng_state(device)
    allocated = torch.cuda.memory_allocated(device)
    with drawing_from(state, device):
        with refusing_syncs():
            output = program(operands, buffers)
            program.note_form(output)
            activations = torch.cuda.memory_allocated(device) - allocated
            program.is_random = not torch.equal(state, torch.cuda.get_rng_state(device))
            if not output[0].requires_grad:
                raise NotReplayable("nothing in the backbone is trained")
            results = results_of(output)
            upstream = [torch.randn_like(each) * UPSTREAM_SCALE for each in results]
            began = time.perf_counter()
            torch.autograd.backward(*trained(results, upstream))
            launched = time.perf_counter()
        torch.cuda.synchronize(device)
        is_busy = time.perf_counter() - launched > max(BUSY_SHARE * (launched - began), LEAST_LAG)
        _check_pooler(program, output)
    if not agree(buffers, list(program.model.buffers()), 0):
        raise NotReplayable("a layer changes its buffers, as batch normalization does")

    inputs = len(program.names)
    gradients = _samples([each.grad for each in operands])
    for each in operands:  # the twin may last until a garbage collection
        each.grad = None
    used = [at for at, gradient in enumerate(gradients) if at < inputs or gradient is not None]
    program.weights = [program.weights[at - inputs] for at in used[inputs:]]
    return EagerRun(upstream, _samples(results), [gradients[at] for at in used], activations, is_busy)


def _check_pooler(program: Program, output: Any) -> None:
    """Raises unless any pooled output is just the pooler's of the last hidden state. ALBERT's, for one, is not."""
    with torch.no_grad(), program.calling():
        rebuilt = values_of(program.rebuild(*results_of(output)))
        if not agree(rebuilt[1:], values_of(output)[1:], _tolerance(program)):
            raise NotReplayable(RETURNS_MORE)


def compare_first_replay(graph: Graph, kwargs: dict[str, Any], eager: EagerRun) -> None:
    """Raises `NotReplayable` unless a replay gives the eager run's output and gradients."""
    program = graph.program
    tolerance = _tolerance(program)
    with drawing_from(torch.cuda.get_rng_state(program.device), program.device), torch.no_grad():
        results, random_state = graph.forward(program.inputs(kwargs, graph.size))
        gradients = _samples(graph.backward(eager.upstream, random_state) + graph.loan.tensors)
        if not (agree(_samples(results), eager.results, tolerance) and agree(gradients, eager.gradients, tolerance)):
            raise NotReplayable(OTHER_RESULTS)


def ignores_filler(program: Program, kwargs: dict[str, Any], size: sizes.Size) -> bool:
    """Runs the start of the call's first row, among far more filler than a replay has, so that any effect is large.

    The filler's values must change nothing at all, which rules out an unmasked convolution or a router that ranks
    tokens. Its amount must change only the rounding. An expert's capacity may not be reached until later in training.
    """
    kinds: set[Any] = set(map(type, program.model.modules()))
    if any("capacity" in word for kind in kinds for word in words_in(kind)):
        return False
    shortest = min(SHORTEST_TRIAL, (context_of(program.model) or SHORTEST_TRIAL * 2) - sizes.SPARE_POSITIONS)
    large = sizes.Size(2, max(size.length, shortest), max(size.source, shortest))
    small = sizes.Size(1, min(size.length, large.length // 3 | 1), min(size.source, large.source // 3 | 1))
    real = {}
    for name, axes in zip(program.names, program.axes, strict=True):
        part = kwargs[name].detach()[sizes.corner(axes, small)]
        if name.endswith("mask") and len(axes) == 2:
            part = torch.ones_like(part)
            part[:, 0].zero_()  # a token of padding, which some models let see the whole row
        real[name] = part

    def run(tried: Program, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        buffers = [buffer.clone() for buffer in tried.model.buffers()]
        with drawing_from(torch.cuda.get_rng_state(tried.device), tried.device):
            results = results_of(tried(inputs + tried.weights, buffers))
        kept = [each[sizes.corner(tried.output_axes, small)] for each in results]
        return [part for each in kept for part in each.tensor_split([1], dim=1)]  # the padding is compared by itself

    usual = program.inputs(real, large)
    others = map(_with_other_filler, program.names, usual, real.values())
    unreported = {id(program.model._fusion): dataclasses.replace(program.model._fusion, outcomes={})}
    training = program.changed(model=twin(program.model, unreported), documents=None)
    evaluating = training.changed(model=twin(training.model, {}))
    for module in evaluating.model.modules():  # `eval` may have been patched to reach the real model
        module.training = False  # dropout's masks depend on the shape
    with torch.no_grad(), sdpa_kernel(NOT_CUDNN), warnings.catch_warnings(action="ignore"):  # a checkpoint warns here
        if not agree(run(training, list(others)), run(training, usual), LEAST_LEAK):
            return False
        alone = run(evaluating, program.inputs(real, small))
        return agree(run(evaluating, usual), alone, RESHAPED * _tolerance(program))


def _with_other_filler(name: str, padded: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    if name not in ("input_ids", "inputs_embeds", "encoder_hidden_states", fusion.AUDIO):
        return padded
    numbers = torch.arange(padded.numel(), device=padded.device).view(padded.shape)
    other = (numbers.sin() if padded.is_floating_point() else 1 + numbers % 2).to(padded.dtype)
    other[tuple(map(slice, real.shape))] = real
    return other


def _tolerance(program: Program) -> float:
    is_in_16_bits = program.autocasts or any(weight.itemsize == 2 for weight in program.model.parameters())
    return TOLERANCE_IN_16_BITS if is_in_16_bits else TOLERANCE


def _samples(tensors: Sequence[torch.Tensor | None]) -> Gradients:
    def sample(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().flatten()[:: SAMPLED if tensor.numel() > LARGE else 1].clone()

    return [None if each is None else sample(each) for each in tensors]


def agree(actual: Sequence[torch.Tensor | None], expected: Sequence[torch.Tensor | None], tolerance: float) -> bool:
    """Compares pairs of tensors by their norms, with one sync. Those of one shape share their launches."""
    alike = collections.defaultdict(list)
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is not None and theirs is not None and ours.shape == theirs.shape:
            alike[theirs.shape].append((ours.flatten(), theirs.flatten()))
        elif ours is not theirs:
            return False
    norms = [_errors_and_sizes(*map(torch.stack, zip(*pairs, strict=True))) for pairs in alike.values()]
    if not norms:
        return True
    errors, sizes = torch.cat(norms, 1)
    return bool((errors <= tolerance * (sizes + NOISE_FLOOR * sizes.mean()).nan_to_num()).all())


def _errors_and_sizes(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Returns the norm of each row's difference and the norm of each expected row, as [2, rows]."""
    ours = ours.float()
    theirs = theirs.float()
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())  # both runs may overflow alike
    return torch.stack([(ours - theirs).masked_fill_(is_same, 0).norm(dim=1), theirs.nan_to_num(0, 0, 0).norm(dim=1)])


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
