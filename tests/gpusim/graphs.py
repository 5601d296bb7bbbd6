"""The stand-in for `torch.cuda.CUDAGraph`. Where torch 2.11 and 2.14 differ, it takes the one that forgives less.

A capture computes nothing: it notes each op and launch with its addresses and scalars, and its results hold poison.
A replay runs no Python of the code under test.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from tests.gpusim import generators
from tests.gpusim.pools import Address, Pool, over
from tests.gpusim.tensors import UNKNOWN, on_meta, tensors_in, written_by

MADE_ON = "stream"  # in an autograd node's metadata


class Capture:
    def __init__(self, card, stream, pool, is_global):
        self.card, self.stream, self.pool = card, stream, pool
        self.is_global = is_global  # whether it also forbids other threads to synchronize
        self.steps = []  # each takes the seed and the offset at which the replay began
        self.offset = 0  # of the random numbers
        self.thread = threading.current_thread()
        self.is_invalid = False

    def refuse(self, why):
        """As CUDA does, it also spoils the capture."""
        self.is_invalid = True
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({why})")

    def check_wait(self, why):
        if self.is_global or threading.current_thread() is self.thread:
            self.refuse(why)

    def _addresses(self, values):
        return tree_map_only(torch.Tensor, lambda tensor: Address.of(tensor, self.card), values)

    def note_poison(self, block):
        self.steps.append(functools.partial(_poison, self.card, block))

    def note_op(self, func, args, kwargs, place):
        """Returns what the op would, with no values in it."""
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            self.pool.take_workspace()
        if written := written_by(func, args, kwargs):
            result, fresh = written[0] if func._schema.returns else None, []
        else:
            result = tree_map_only(torch.Tensor, self.pool.allocate, on_meta(func, args, kwargs))
            fresh = tensors_in(result)
        if "empty" not in func.overloadpacket.__name__:
            offset = self.offset if generators.draws(func, args, kwargs) else None
            self.offset += 0 if offset is None else generators.STEP
            index = self.stream.device.index if place == UNKNOWN else place
            addresses = self._addresses((args, kwargs, fresh))
            self.steps.append(functools.partial(_run_op, self.card, func, addresses, index, offset))
            if place == UNKNOWN:  # torch made it by itself, perhaps for the host
                _run_op(self.card, func, addresses, UNKNOWN, None, 0, 0)
        return result

    def note_launch(self, launch):
        arguments = [(kind, self._addresses(value)) for kind, value in launch.arguments]
        self.steps.append(functools.partial(_run_launch, self.card, dataclasses.replace(launch, arguments=arguments)))

    def check_backward(self, outputs):
        """A node runs on the stream that it was made on, and the engine would join that stream with this one."""
        nodes = [each.grad_fn for each in outputs if getattr(each, "grad_fn", None)]
        seen = set(nodes)
        for node in nodes:
            if node.metadata.get(MADE_ON, self.stream) is not self.stream:
                self.refuse("it would make the legacy stream depend on a capturing blocking stream")
            nodes += [each for each, _ in node.next_functions if each and each not in seen and not seen.add(each)]


def _mark_nodes(card, stream=None):
    """Those of the leaves, if they have no mark yet. A mark lasts only if something else holds the node."""
    with torch.enable_grad(), _disable_current_modes():
        for leaf, used_on in list(card.tensors.leaves.items()):
            if leaf.requires_grad:
                torch.autograd.graph.get_gradient_edge(leaf).node.metadata.setdefault(MADE_ON, stream or used_on)


def _tensors(addresses):
    return tree_map_only(Address, Address.tensor, addresses, is_leaf=lambda each: isinstance(each, Address))


def _poison(card, block, *_):
    card.poison(block)


def _run_op(card, func, addresses, place, within, seed, offset):
    args, kwargs, results = _tensors(addresses)
    with contextlib.nullcontext() if within is None else generators.drawing_at(seed, offset + within):
        computed = card.compute(card.tensors.work_of(func, args, kwargs, place), func, args, kwargs, place)
    for result, values in zip(results, tensors_in(computed) if results else (), strict=True):
        card.store(result, values)
    if place != UNKNOWN:
        card.ran(func, args, kwargs, place, tensors_in(args, kwargs), written_by(func, args, kwargs) + results)


def _run_launch(card, launch, *_):
    card.run_kernel(dataclasses.replace(launch, arguments=_tensors(launch.arguments)))


class CUDAGraph:
    _card = _steps = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        card = self._card
        stream = card.current_stream()
        if self._steps is not None:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        if stream is card.default_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if card.capture:
            card.capture.refuse("a second capture")
        self._handle = pool or card.graph_pool_handle()
        self._pool = card.pools.setdefault(self._handle, Pool(card))
        if self._pool.is_recording:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        if self._pool.blocks and not self._pool.graphs:
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: the pool's last graph has gone")
        _mark_nodes(card)
        self._index, self._generator = stream.device.index, card.generators[stream.device.index]
        self._seed = self._generator.seed
        self._pool.graphs.add(self)
        self._pool.is_recording = self._generator.is_in_capture_mode = True
        card.capture = self._pool.capture = Capture(card, stream, self._pool, capture_error_mode == "global")

    def capture_end(self):
        capture = self._card.current_capture()
        if capture is None:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._card.capture = self._pool.capture = None
        _mark_nodes(self._card, capture.stream)
        if capture.is_invalid:
            self._pool.graphs.add(self._pool)  # it is held until someone releases it
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._pool.is_recording = self._generator.is_in_capture_mode = False
        self._steps, self._increment = capture.steps, capture.offset
        self._card.graphs.append(weakref.ref(self))

    def replay(self):
        card = self._card
        if self._steps is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        if capture := card.current_capture():
            capture.refuse("a replay")
        # torch hands a graph the present seed and offset only if its capture advanced the offset.
        start = (self._generator.seed, self._generator.advance(self._increment)) if self._increment else (self._seed, 0)
        with (
            card.replaying(),
            card.on_device(self._index),
            _disable_current_modes(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
        ):
            card.checker.access(card.current_stream(), "a replay", [], [self._pool.memory])
            for step in self._steps:
                step(*start)

    def __del__(self):
        if self._steps is not None and (capture := self._card.capture) and capture.thread is threading.current_thread():
            capture.is_invalid = True

    def pool(self):
        return self._handle

    def reset(self):
        self._steps = None
        self._pool.graphs.discard(self)


def stand_ins(card):
    """(owner, name, replacement)."""

    @contextlib.contextmanager
    def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        torch.cuda.synchronize()
        empty_cache()
        with torch.cuda.stream(stream or default_capture_stream()):
            cuda_graph.capture_begin(pool, capture_error_mode)
            try:
                yield
            finally:
                cuda_graph.capture_end()

    def empty_cache():
        if any(pool.is_recording for pool in card.pools.values()):
            raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")
        for pool in card.pools.values():
            pool.empty_cache()

    def end_allocate_to_pool(device, handle):
        if not (handle in card.pools and card.pools[handle].is_recording):
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        card.pools[handle].is_recording = False

    def borrow(address, device, size):
        found = (pool.borrow(address, size) for pool in card.pools.values())
        storage = next(each for each in found if each is not None)
        card.tensors.place(over(storage, torch.uint8, 0, (size,), (1,)), device.index)
        return storage

    def run_backward(outputs, *args, **kwargs):
        if capture := card.current_capture():
            capture.check_backward(outputs)
        return real_backward(outputs, *args, **kwargs)

    default_capture_stream = functools.cache(lambda: torch.cuda.Stream())
    real_backward = torch.autograd._engine_run_backward
    return [
        (torch.cuda, "CUDAGraph", type("CUDAGraph", (CUDAGraph,), {"_card": card})),
        (torch.cuda, "graph", graph),
        (torch.cuda, "graph_pool_handle", card.graph_pool_handle),
        (torch.cuda, "empty_cache", empty_cache),
        (torch._C, "_construct_storage_from_data_pointer", borrow),
        (torch._C, "_cuda_endAllocateToPool", end_allocate_to_pool),
        (torch._C, "_cuda_releasePool", lambda device, handle: card.pools[handle].graphs.remove(card.pools[handle])),
        (torch.autograd, "_engine_run_backward", run_backward),
    ]
