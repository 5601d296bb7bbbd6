"""The graphs of one backbone, and the memory that they share.

That memory is about what an eager step takes for its activations, and nothing else can use it. So a graph that no one
asked for is captured only if a whole eager step still fits beside it. All are released before a call that would not.
"""

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from fastfeed.backends.devices import free_bytes
from fastfeed.models.graphs.capture import Graph

USABLE = 0.9  # of the free memory. The rest is for the allocator's gaps
WITHOUT_GRADIENTS = 0.25  # of a training call's memory: one layer's activations, and a key-value cache
LOGIT_BYTES = 10  # in 16 bits, and then twice in fp32 if the caller takes a loss of them
PILE_COPIES = 2  # of what a validation has kept so far, such as logits, which it may join and convert
MOST_TURNED_AWAY = 2  # forwards, while one waits for its backward. It may never come, if a loss is only kept
CAPTURE_PRIORITY = -1  # torch hands out 32 streams of each priority in turn, and a feed's has the default one

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Loan:
    """Of the pool, from a forward to its backward. After that, a loss that is kept no longer keeps the graph alive."""

    def __init__(self, graph: Graph) -> None:
        self.graph: Graph | None = graph
        self.turned_away = 0
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def ending(self) -> Iterator[Graph | None]:
        """Yields the graph, if the pool still holds that forward's activations."""
        with self._lock:
            try:
                yield self.graph
            finally:
                self.graph = None


class Pool:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device, CAPTURE_PRIORITY)  # just one, since each gets a workspace from cuBLAS
        self.graphs: dict[Hashable, Graph] = {}
        self._loan: Any = lambda: None
        self._first_room: float | None = None  # at the first eager call since the latest replay
        self._replayed_on = torch.cuda.current_stream(device)
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        """The graphs go together, since torch frees their stream's cuBLAS workspace with the first."""
        self.graphs.clear()
        self.handle = torch.cuda.graph_pool_handle()
        self._bytes = 0
        self._idle_bytes = 0  # of those: what torch reports as cached, though it cannot hand it out
        self._step_bytes = 0  # that an eager step takes, with its head and its optimizer
        self._shape = 0, 0  # the most tokens in a graph, and the longest row

    def add(self, key: Hashable, graph: Graph, shape: torch.Size, step_bytes: int) -> None:
        self.graphs[key] = graph
        self._bytes += graph.reserved_bytes
        self._idle_bytes += graph.reserved_bytes - graph.allocated_bytes
        self._step_bytes = max(self._step_bytes, step_bytes, self._bytes)
        self._shape = max(self._shape[0], shape.numel()), max(self._shape[1], shape[-1])

    def room(self) -> float:
        """The bytes that an eager call can count on."""
        idle = sum(pool._idle_bytes for pool in list(_pools) if pool.device == self.device)
        return USABLE * ((free_bytes(self.device) or 0) - idle)

    @property
    def is_busy(self) -> bool:
        """Whether it holds the activations of a forward whose backward may still come."""
        loan = self._loan()
        return loan is not None and loan.graph is not None

    def turns_away(self) -> bool:
        """Whether a forward that comes now has to run eagerly."""
        if (loan := self._loan()) is not None:
            loan.turned_away += 1
            if loan.turned_away > MOST_TURNED_AWAY:
                with loan.ending():
                    return False
        return self.is_busy

    def lend(self, graph: Graph) -> Loan:
        self._loan = weakref.ref(loan := Loan(graph))
        self._first_room = None
        if (stream := torch.cuda.current_stream(self.device)) != self._replayed_on:
            stream.wait_stream(self._replayed_on)
            self._replayed_on = stream
        return loan

    def make_room(self, shape: torch.Size, vocab: int) -> None:
        """Before an eager call on rows of this shape, which may build logits of `vocab` columns."""
        if not self.graphs or self.is_busy:
            return
        tokens, length = self._shape
        times = max(shape.numel() / tokens, 1) * max(shape[-1] / length, 1)  # attention may grow with the square
        if torch.is_grad_enabled():
            need = self._step_bytes + (times - 1) * self._bytes
        else:
            need = WITHOUT_GRADIENTS * times * self._bytes
        room = self.room()
        self._first_room = self._first_room or room
        piled_up = max(self._first_room - room, 0) / USABLE
        if need + LOGIT_BYTES * shape.numel() * vocab + PILE_COPIES * piled_up > room:
            self.release()

    def release(self) -> None:
        self._reset()
        torch.cuda.empty_cache()
