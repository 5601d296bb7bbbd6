"""A machine with two simulated cards: stand-ins for torch.cuda, over simulated tensors, streams and kernels."""

import contextlib
import ctypes
import functools
import inspect
import itertools
import time
import warnings
from concurrent import futures
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # on import it looks for cards, and must not find these
import torch.utils.checkpoint

from fastfeed.backends import fast_paths, toolchain
from fastfeed.backends.updates import ROW
from fastfeed.models.graphs import obstacles
from fastfeed.upstream.torch import active_modes
from tests.gpusim import autocast, graphs, ptx
from tests.gpusim.driver import compiling_for
from tests.gpusim.generators import Generator
from tests.gpusim.pools import POISON
from tests.gpusim.streams import Checker, Timeline
from tests.gpusim.tensors import UNKNOWN, Tensors

CARDS = 2
POOLED_STREAMS = 32  # of each priority. torch hands out the same ones again and again

with torch.device("meta"):  # its first use lists torch's factories for good, and must not find the stand-ins
    torch.empty(0)


def table_of(launch):
    table = launch.arguments[0][1]
    return np.frombuffer(ctypes.string_at(table.data_ptr(), table.nbytes), ROW)


class Stream(Timeline):
    def __init__(self, card, index):
        super().__init__("stream")
        self._card, self.device, self.stream_id = card, torch.device("cuda", index), self.id

    def record_event(self, event=None):
        event = event or Event(self._card)
        event.record(self)
        return event

    def wait_event(self, event):
        if (capture := self._card.capture) and (capture.stream is self) != (event.capture is capture):
            capture.refuse("a dependency between captured work and other work")  # CUDA would let a new stream join
        self.join(event.clock)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def synchronize(self):
        self._card.wait("Stream.synchronize", streams=[self])


class Event:
    def __init__(self, card, enable_timing=False):
        self._card, self.clock, self.capture, self._has_time = card, {}, None, enable_timing

    def record(self, stream=None):
        stream, capture = stream or self._card.current_stream(), self._card.capture
        self.clock, self.capture = dict(stream.clock), capture if capture and capture.stream is stream else None
        self._done_at = max(self._card.busy_until, time.perf_counter())

    def query(self):
        if self._card.capture:
            self._card.capture.check_wait("Event.query")
        return time.perf_counter() >= self._done_at

    def elapsed_time(self, end_event):
        if not all(each._has_time and not each.capture and each.query() for each in (self, end_event)):
            raise RuntimeError("Both events must be created with 'enable_timing=True', and be completed")
        return 1000 * (end_event._done_at - self._done_at)

    def wait(self, stream=None):
        (stream or self._card.current_stream()).wait_event(self)

    def synchronize(self):
        self._card.wait("Event.synchronize", streams=[self])


class Card:
    """While it is entered, torch finds two cards. Leaving it fails if anything raced."""

    busy_until = 0  # by perf_counter; work takes no time here, unless a test says so

    capturing = False  # a test may claim it with no capture under way

    def __init__(self, capability=(9, 0), memory=80 << 30, reverse=False):
        self.capability, self.memory, self._reverse = capability, memory, reverse
        self.checker, self.tensors = Checker(), Tensors(self)
        self.waits, self.transfers, self.allocated, self.peak = [], [], 0, 0
        self._device, self._debug_mode = 0, 0
        self._streams = [Stream(self, index) for index in range(CARDS)]
        self._current = list(self._streams)
        self.generators = [Generator() for _ in range(CARDS)]
        self.capture, self.pools, self._handles = None, {}, itertools.count(1)
        self.graphs, self.replays = [], 0  # a weak reference to each graph that was captured

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.launches = stack.enter_context(compiling_for(90, self._launch))
            for owner, name, stand_in in self.tensors.stand_ins() + graphs.stand_ins(self) + self.stand_ins():
                stack.enter_context(mock.patch.object(owner, name, stand_in, create=owner is torch._C))
            stack.enter_context(autocast.as_on_cuda(self.tensors.on_card))
            stack.enter_context(self.tensors)
            toolchain.suits.cache_clear()  # "cuda:0" is another card now
            stack.callback(toolchain.suits.cache_clear)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind, *_):
        self._stack.close()
        assert kind or not self.checker.races, "\n".join(self.checker.races[:5])

    def past_first_use(self):
        """Runs the checks that precede each kernel's first use, and forgets their waits, copies and launches."""
        for path, index in itertools.product(fast_paths.ALL, range(CARDS)):
            if path.suits(device := torch.device("cuda", index)):
                assert path.check(device) is None
        for record in (self.waits, self.transfers, self.launches):
            record.clear()
        return self

    # What the tensors report

    def compute(self, work, func, args, kwargs, place):
        return work()

    def allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def ran(self, func, args, kwargs, place, reads, writes):
        timeline = self.current_stream(place) if isinstance(place, int) else self.checker.host
        self.checker.access(timeline, str(func), self.tensors.memory_of(reads), self.tensors.memory_of(writes))

    def wait(self, why, device=None, streams=None):
        if self._debug_mode == 2:
            raise RuntimeError(f"called a synchronizing CUDA operation ({why})")
        if self._debug_mode == 1:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        if self.capture:
            self.capture.check_wait(why)
        self.waits.append(why)
        for stream in streams or [self.current_stream(device)]:
            self.checker.host.join(stream.clock)

    def _launch(self, launch):
        for _, value in launch.arguments:
            if isinstance(value, torch.Tensor) and self.tensors.place_of(value) != self._device:
                raise ValueError(f"a launch on cuda:{self._device} cannot access a tensor on {value.device}")
        capture = self.current_capture()
        capture.note_launch(launch) if capture else self.run_kernel(launch)

    def run_kernel(self, launch):
        moved = ptx.execute(launch, self._reverse, reachable=self.reachable(launch))
        reads, writes = [t for t, loaded, _ in moved if loaded], [t for t, _, stored in moved if stored]
        Card.ran(self, launch.kernel.name, (), {}, self._device, reads, writes)

    def reachable(self, launch, rows=slice(None)):
        if not launch.follows_addresses:
            return []
        return self.tensors.holding(table_of(launch)[rows].view("i8").tolist(), self._device)

    # Graphs

    def current_capture(self):
        return self.capture_on(self._device)

    def capture_on(self, place):
        """The capture that takes work for this place, if one does."""
        place = self._device if place == UNKNOWN else place
        is_taken = self.capture and isinstance(place, int) and self.current_stream(place) is self.capture.stream
        return self.capture if is_taken else None

    def graph_pool_handle(self):
        return 0, next(self._handles)

    def pool_of(self, storage):
        return next((pool for pool in self.pools.values() if storage._cdata in pool.blocks), None)

    def poison(self, block):
        block.fill_(POISON)

    def store(self, result, values):
        result.copy_(values)

    @contextlib.contextmanager
    def replaying(self):
        self.replays += 1
        yield

    # torch.cuda

    def index(self, device=None):
        if device is not None and not isinstance(device, int):
            if torch.device(device).type != "cuda":
                raise ValueError(f"Expected a cuda device, but got: {device}")
            device = torch.device(device).index
        if device is not None and not 0 <= device < CARDS:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self._device if device is None else device

    def current_stream(self, device=None):
        return self._current[self.index(device)]

    def default_stream(self, device=None):
        return self._streams[self.index(device)]

    def set_device(self, device):
        self._device = self.index(device)

    @contextlib.contextmanager
    def on_device(self, device):
        before, self._device = self._device, self.index(device)
        try:
            yield
        finally:
            self._device = before

    @contextlib.contextmanager
    def on_stream(self, stream):
        index = stream.device.index
        before, self._current[index] = self._current[index], stream
        try:
            with self.on_device(index):
                yield
        finally:
            self._current[index] = before

    def _submit(self, real):
        """A worker has its own current card and streams. Its job runs to the end at once, so the order is fixed."""

        def job(function, args):
            before, self._current, self._device = (self._current, self._device), self._streams[:CARDS], 0
            try:
                with self.tensors:
                    return function(*args)
            finally:
                self._current, self._device = before

        def submit(pool, function, *args, **kwargs):
            if pool._thread_name_prefix != "fastfeed":
                return real(pool, function, *args, **kwargs)
            futures.wait([future := real(pool, job, function, args)])
            return future

        return submit

    def _stream_class(self):
        @functools.cache
        def in_turn(index, is_urgent):
            self._streams += (made := [Stream(self, index) for _ in range(POOLED_STREAMS)])
            return itertools.cycle(made)

        def new(cls, device=None, priority=0, **kwargs):
            return next(in_turn(self.index(device), priority < 0))

        return type("Stream", (), {"__new__": new})

    def _event_class(self):
        def new(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
            return Event(self, enable_timing)

        return type("Event", (), {"__new__": new})

    def _synchronize(self, device=None):
        self.wait("synchronize", streams=[s for s in self._streams if s.device.index == self.index(device)])

    def _set_sync_debug_mode(self, debug_mode):
        self._debug_mode = {"default": 0, "warn": 1, "error": 2}.get(debug_mode, debug_mode)

    def _manual_seed_all(self, seed):
        for generator in self.generators:
            generator.manual_seed(int(seed))

    def _get_rng_state(self, device="cuda"):
        return self.generators[self.index(device)].get_state(self.capture_on(self.index(device)))

    def _set_rng_state(self, new_state, device="cuda"):
        self.generators[self.index(device)].set_state(new_state, self.capture_on(self.index(device)))

    def _memory_allocated(self, device=None):
        return self.allocated - sum(pool.reserved - pool.live for pool in self.pools.values())

    def _properties(self, device=None):
        name, (major, minor) = f"Simulated card {self.index(device)}", self.capability
        bus = {"memory_clock_rate": 2_619_000, "memory_bus_width": 5120}  # transformers chooses how experts run by it
        return SimpleNamespace(
            name=name, major=major, minor=minor, total_memory=self.memory, multi_processor_count=132, **bus
        )

    def stand_ins(self):
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: CARDS,
            "current_device": lambda: self._device,
            "set_device": self.set_device,
            "device": self.on_device,
            "get_device_properties": self._properties,
            "get_device_name": lambda device=None: self._properties(device).name,
            "get_device_capability": lambda device=None: (self._properties(device).major, self.capability[1]),
            "is_bf16_supported": lambda including_emulation=True: including_emulation or self.capability >= (8, 0),
            "mem_get_info": lambda device=None: (self.memory - self.allocated, self.memory),
            "memory_allocated": self._memory_allocated,
            "max_memory_allocated": lambda device=None: self.peak,
            "get_per_process_memory_fraction": lambda device=None: 1.0,
            "get_allocator_backend": lambda: "native",
            "memory_reserved": lambda device=None: self.allocated,
            "Stream": self._stream_class(),
            "Event": self._event_class(),
            "stream": self.on_stream,
            "current_stream": self.current_stream,
            "synchronize": self._synchronize,
            "set_sync_debug_mode": self._set_sync_debug_mode,
            "get_sync_debug_mode": lambda: self._debug_mode,
            "is_current_stream_capturing": lambda: self.capturing or self.current_capture() is not None,
            "manual_seed_all": self._manual_seed_all,
            "get_rng_state": self._get_rng_state,
            "set_rng_state": self._set_rng_state,
        }
        for name, stand_in in cuda.items():
            expected = list(inspect.signature(getattr(torch.cuda, name)).parameters)
            assert list(inspect.signature(stand_in).parameters) == expected, f"torch.cuda.{name} takes {expected}"

        def on_cpu(real):  # so that autocast for "cuda" reaches these tensors
            return lambda *args: real(*("cpu" if arg == "cuda" else arg for arg in args))

        def started(real):  # a checkpoint keeps the cards' random state only once CUDA has started
            module = SimpleNamespace(_initialized=True, **cuda)
            return lambda device="cuda": module if device == "cuda" else real(device)

        autocast = ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype")
        return [
            *((torch.cuda, name, stand_in) for name, stand_in in cuda.items()),
            *((torch, name, on_cpu(getattr(torch, name))) for name in autocast),
            (futures.ThreadPoolExecutor, "submit", self._submit(futures.ThreadPoolExecutor.submit)),
            (torch.utils.checkpoint, "_get_device_module", started(torch.utils.checkpoint._get_device_module)),
            (torch.backends.cuda, "is_flash_attention_available", lambda: True),
            (obstacles, "active_modes", lambda: [mode for mode in active_modes() if mode is not self.tensors]),
            (torch.accelerator, "current_stream", self.current_stream),
            (torch.accelerator, "is_available", lambda: False),  # the optimizer would ask it about graph capture
        ]
