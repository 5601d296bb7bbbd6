"""The memory that a backbone's graphs share."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from fastfeed.backends.devices import free_bytes
from fastfeed.models.fusion import Call
from fastfeed.models.graphs import routers
from fastfeed.models.graphs.capture import Graph, Replay
from fastfeed.models.graphs.sizes import Size

USABLE = 0.9  # the share of free memory to count on. The rest is for the allocator's gaps
LOGIT_BYTES = 10  # a logit in 16 bits, and then twice in fp32 if the caller takes a loss of it
KEPT_COPIES = 2  # a validation may join and convert the results that it has kept, such as logits
CAPTURE_PRIORITY = -1  # torch hands out 32 streams of each priority in turn, and a feed's has the default priority

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Pool:
    """Graphs that share their memory. That is about the largest step's activations, and nothing else can use it.

    The allocator can split a block but not join two. So the largest graph must be captured first.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device, CAPTURE_PRIORITY)  # just one, since each gets a workspace from cuBLAS
        self.graphs: dict[Hashable, list[Graph]] = {}  # for each key, from the smallest to the largest
        self._lends = True  # False once a loop has kept gradients that it was lent
        self._latest_node: Any = lambda: None  # a weak reference to the latest replay's autograd node
        self._latest_stream = torch.cuda.current_stream(device)
        self._first_room: float | None = None  # the room at the first eager call since the latest replay
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        """Drops all the graphs together, since torch frees their stream's cuBLAS workspace with the first."""
        self.graphs.clear()
        self.handle = torch.cuda.graph_pool_handle()
        self.bytes = 0  # torch reports most of these as cached, though it cannot hand them out
        self.largest_need = 0.0  # the bytes that its largest graph was expected to take
        self._step_bytes = 0.0  # what an eager step takes, with its head and its optimizer
        self._largest = 0, 0  # the most tokens in a graph, and the longest row
        self._latest: Graph | None = None

    def release(self) -> None:
        if self._latest and not self._take_back():
            # Those gradients keep their graph alive, and its end would free the workspace of this stream's new graphs.
            self.stream = torch.cuda.Stream(self.device, CAPTURE_PRIORITY)
        if self._latest:
            self._latest.loan.is_open = False  # its backward may still come
        self._reset()
        torch.cuda.empty_cache()

    def vacate(self) -> None:
        """Frees the pool of the latest gradients, or else drops the graphs, so that no replay overwrites those."""
        if (stream := torch.cuda.current_stream(self.device)) != self._latest_stream:
            stream.wait_stream(self._latest_stream)
            self._latest_stream = stream
        if not self._take_back():
            self.release()

    def _take_back(self) -> bool:
        if self._latest is None:
            return True
        is_free = self._latest.loan.take_back()
        self._lends = self._latest.loan.is_open
        return is_free

    def add(self, key: Hashable, graph: Graph, need: float, step_bytes: float) -> None:
        self.graphs[key] = sorted([*self.graphs.get(key, ()), graph], key=lambda each: each.size.tokens)
        self.bytes += graph.reserved_bytes
        self.largest_need = max(self.largest_need, need)
        self._step_bytes = max(self._step_bytes, step_bytes, self.bytes)
        self._largest = max(self._largest[0], graph.size.tokens), max(self._largest[1], graph.size.length)

    @property
    def count(self) -> int:
        return sum(map(len, self.graphs.values()))

    @property
    def is_busy(self) -> bool:
        """True while the pool holds the activations of a forward whose backward may still come."""
        node = self._latest_node()
        return node is not None and node.graph is not None

    def replay(self, graph: Graph, kwargs: dict[str, Any], size: Size, call: Call) -> Any:
        """Runs the graph's forward, and reserves its activations until backward."""
        program = graph.program
        hidden, *routed = Replay.apply(graph, size, *program.inputs(kwargs, graph.size), *program.weights)
        graph.loan.is_open = self._lends
        self._latest = graph
        self._latest_node = weakref.ref(hidden.grad_fn)
        self._first_room = None
        call.kernels += program.kernels
        return program.rebuild(*routers.linked(hidden, program.as_returned(routed)))

    def room(self) -> float:
        """Returns the bytes that an eager call can count on."""
        reserved = sum(pool.bytes for pool in list(_pools) if pool.device == self.device)
        return USABLE * ((free_bytes(self.device) or 0) - reserved)

    def leaves_room(self, size: Size, vocab: int) -> bool:
        """False if an eager call of this size, with logits of `vocab` columns, might not fit beside the graphs."""
        if not self.graphs or self.is_busy:
            return True
        tokens, length = self._largest
        times = max(size.tokens / tokens, 1) * max(size.length / length, 1)  # attention may grow with the square
        need = self._step_bytes + (times - 1) * self.bytes + LOGIT_BYTES * size.rows * size.length * vocab
        room = self.room()
        self._first_room = self._first_room or room
        kept = max(self._first_room - room, 0) / USABLE
        return need + KEPT_COPIES * kept <= room
