"""Decides, for each call of a backbone, whether to replay a graph, to capture one, or to run eagerly.

A call is captured once its key has repeated. Three rules keep that from making a run worse than an eager one:

- Exactness: a graph is checked against an eager run, and all are dropped when the model changes.
- Memory: a graph that no one asked for is captured only if a whole eager step still fits beside it. All are dropped
  before an eager call that might not fit.
- Time: a capture costs about five eager steps, so a run that keeps changing gets only so many attempts.
"""

import collections
import math
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from fastfeed.backends import toolchain
from fastfeed.backends.devices import free_bytes, is_capturing
from fastfeed.models import backbone, fusion
from fastfeed.models.attention import varlen
from fastfeed.models.fusion import Call
from fastfeed.models.graphs import check, obstacles
from fastfeed.models.graphs.capture import Graph, Program, Replay
from fastfeed.models.graphs.obstacles import NotReplayable, Snapshot
from fastfeed.models.head import targets
from fastfeed.models.traits import Traits

MOST_GRAPHS = 4  # each keeps its own gradients
RECENT_CALLS = 16
CAPTURE_AT = 3  # recent calls with one key. By then the optimizer has its state, and DDP its buckets
FREE_ATTEMPTS = 8  # snapshots and captures together, including those that fail
STEPS_AN_ATTEMPT = 100  # after those, one more is allowed in this many steps
FEWEST_DOCUMENTS = 32  # a graph of packed rows has room for at least this many documents,
SPARE_DOCUMENTS = 1.5  # and for this multiple of its first batch's. An empty one costs an idle block for each head

USABLE = 0.9  # the share of free memory to count on. The rest is for the allocator's gaps
POOL_GROWTH = 1.25  # a pool's size over its activations and gradients, for backward's temporaries and gaps
STATE_BYTES = 10  # an optimizer's state, for each weight
LOGIT_BYTES = 10  # a logit in 16 bits, and then twice in fp32 if the caller takes a loss of it
KEPT_COPIES = 2  # a validation may join and convert the results that it has kept, such as logits
CAPTURE_PRIORITY = -1  # torch hands out 32 streams of each priority in turn, and a feed's has the default priority

FOR_THE_LOSS = ("shift_labels", targets.COUNT)  # the head passes these to the backbone, which does not read them
NO_ROOM = "an eager step would no longer fit beside them; graphs=True captures them anyway"

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def warn(model: Any, cause: str) -> None:
    message = f"fastfeed's CUDA graphs are not used, since {cause}. Such steps give the same result"
    fusion.warn_once(model, cause, message)


@dataclass
class Tally:
    """Counts a backbone's training steps."""

    steps: int = 0
    replays: int = 0
    attempts: int = 0
    cause: str | None = None  # why a step last ran eagerly, not counting the steps before a capture

    def count_attempt(self) -> None:
        """Raises `NotReplayable` if one more snapshot or capture would cost more than the run can gain."""
        if self.attempts >= FREE_ATTEMPTS + self.steps // STEPS_AN_ATTEMPT:
            raise NotReplayable("the model, its batches or the free memory keep changing")
        self.attempts += 1


class Graphs:
    """The graphs of one backbone. Unless they were asked for, they never warn, and are captured only if they help."""

    def __init__(self) -> None:
        self.is_asked_for = False
        self.tally = Tally()
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._snapshot: Snapshot | None = None  # the model as it has been since it last changed
        self._obstacle: str | None = None  # why that model cannot be captured at all
        self._refused: dict[Hashable, str] = {}  # why each of these keys could not be captured
        self._recent: collections.deque[Hashable] = collections.deque(maxlen=RECENT_CALLS)

    def describe(self) -> str:
        steps, replays, cause = self.tally.steps, self.tally.replays, self.tally.cause
        held = len(self._pool.graphs) if self._pool else 0
        share = f"{replays:,} of {steps:,} training steps replayed ({replays / (steps or 1):.0%})"
        return f"{held} held, {share}" + (f"; others ran eagerly since {cause}" if cause else "")

    def release(self) -> None:
        if self._pool and self._pool.graphs:
            self._pool.release()

    def forget_if_changed(self, model: Any) -> None:
        if self._snapshot is not None and not self._snapshot.matches(model):
            self._snapshot = self._obstacle = None
            self._refused.clear()
            self._recent.clear()
            self.release()

    def run(self, model: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> Any:
        """Returns what `backbone.run` would, from a replay where that is possible."""
        name = fusion.input_name(kwargs)
        if call.is_probe or (name and is_capturing(kwargs[name].device)):
            return backbone.run(model, traits, kwargs, call)
        with self._lock:
            if torch.is_grad_enabled():
                self.tally.steps += 1
                try:
                    if graph := self._graph(model, traits, kwargs, call, name):
                        assert self._pool is not None
                        self.tally.replays += 1
                        return self._pool.replay(graph, kwargs, call)
                except NotReplayable as obstacle:
                    self.tally.cause = str(obstacle)
                    if self.is_asked_for:
                        warn(model, self.tally.cause)
            if self._pool and name:
                self._pool.make_room(kwargs[name].shape[:2], getattr(model.config, "vocab_size", 0))
        return backbone.run(model, traits, kwargs, call)

    def _graph(self, model: Any, traits: Traits, kwargs: dict[str, Any], call: Call, name: str | None) -> Graph | None:
        """Finds or captures the call's graph. Returns None until its key has repeated, or raises `NotReplayable`."""
        if name is None:
            raise NotReplayable("the backbone was given neither input_ids nor inputs_embeds")
        device = kwargs[name].device
        if cause := obstacles.in_call(device):
            raise NotReplayable(cause)
        graphs = self._pool.graphs if self._pool else {}
        if self._pool and self._pool.is_busy:
            raise NotReplayable("a forward came before the backward of the one before it")
        if not model.training and any(graph.program.model.training for graph in graphs.values()):
            # A validation without `no_grad` must not count as a change of the model.
            raise NotReplayable("the model is in eval mode, and they were captured in training mode")
        self._watch_model(model, device)

        given = {each: value for each, value in kwargs.items() if each not in FOR_THE_LOSS}
        positions = backbone.counted_positions(model, given, call)
        documents = 0 if positions is None else len(varlen.run_lengths(positions))
        key = obstacles.key_of(given, call, device), positions is None
        self._recent.append(key)
        if key in graphs and documents <= (graphs[key].program.documents or documents):
            return graphs[key]
        if key in self._refused:
            raise NotReplayable(self._refused[key])
        if key not in graphs:
            recent = set(self._recent)
            is_new = self._recent.count(key) < CAPTURE_AT
            if len(recent) > MOST_GRAPHS and (is_new or len(recent & graphs.keys()) == MOST_GRAPHS):
                raise NotReplayable(f"the batches come in more than {MOST_GRAPHS} shapes")
            if is_new:
                return None

        self.tally.count_attempt()
        if key in graphs or len(graphs) == MOST_GRAPHS:  # its graph holds too few documents, or one is no longer used
            self.release()
        # Where batches lean now to a mask and now to variable-length attention, both cost the same. One graph will do.
        most = _rounded_up(documents) if positions is not None and varlen.saves_tiles(positions) else None
        try:
            return self._capture(key, Program(model, traits, given, call, most), given, kwargs[name].shape[:2])
        except NotReplayable as obstacle:
            self._refused[key] = str(obstacle)
        except Exception as error:  # if the call itself is at fault, the eager run raises it again
            self._refused[key] = f"their capture failed ({toolchain.describe(error)})"
        if self._pool and self._refused[key] != NO_ROOM:  # a shape that is too large leaves the smaller graphs alone
            self._pool.release()  # only now, since the error held the capture's tensors
        raise NotReplayable(self._refused[key])

    def _watch_model(self, model: Any, device: torch.device) -> None:
        """Raises `NotReplayable` if the model holds anything that a replay would skip, or keeps changing.

        Keys are counted only under a snapshot. So a forward that changes its own module is noticed before a capture.
        """
        self.forget_if_changed(model)
        if self._snapshot is None and self._obstacle is None:
            self.tally.count_attempt()
            snapshot = Snapshot(model)
            self._obstacle = obstacles.in_model(model, snapshot, device)
            if self._obstacle != obstacles.SHARDED:  # which is for good, though FSDP replaces the weights in each step
                self._snapshot = snapshot
        if self._obstacle:
            raise NotReplayable(self._obstacle)

    def _capture(self, key: Hashable, program: Program, kwargs: dict[str, Any], shape: torch.Size) -> Graph:
        device = program.device
        if self._pool is None or self._pool.device != device:
            self._pool = Pool(device)
        pool = self._pool
        pool.make_room(shape, 0)
        room = math.inf if self.is_asked_for else pool.room()
        peak = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
        gradients = sum(weight.nbytes for weight in program.weights)
        # While gradients accumulate, the optimizer may not have made its state yet.
        is_accumulating = any(weight.grad is not None for weight in program.weights)
        state = STATE_BYTES * sum(weight.numel() for weight in program.weights) if is_accumulating else 0
        if peak + gradients + state > room:  # not even the check's eager run would fit
            raise NotReplayable(NO_ROOM)

        with check.undisturbed(device):
            eager = check.run_eagerly(program, kwargs)
            pool_bytes = int(POOL_GROWTH * (eager.activation_bytes + gradients))
            step_bytes = max(peak, pool_bytes) + state
            if pool_bytes + step_bytes > room:
                raise NotReplayable(NO_ROOM)
            if eager.keeps_gpu_busy and not self.is_asked_for:  # a graph would only delay DDP's all-reduce
                raise NotReplayable("the GPU is busy without them")
            graph = Graph(program, program.operands(kwargs), eager.is_random, pool.handle, pool.stream)
            check.compare_first_replay(graph, kwargs, eager)
        pool.add(key, graph, shape, step_bytes)
        return graph


def _rounded_up(documents: int) -> int:
    return max(FEWEST_DOCUMENTS, 1 << int(documents * SPARE_DOCUMENTS).bit_length())


class Pool:
    """Graphs that share their memory. That is about an eager step's activations, and nothing else can use it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device, CAPTURE_PRIORITY)  # just one, since each gets a workspace from cuBLAS
        self.graphs: dict[Hashable, Graph] = {}
        self._latest_node: Any = lambda: None  # a weak reference to the latest replay's autograd node
        self._latest_stream = torch.cuda.current_stream(device)
        self._first_room: float | None = None  # the room at the first eager call since the latest replay
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        """Drops all the graphs together, since torch frees their stream's cuBLAS workspace with the first."""
        self.graphs.clear()
        self.handle = torch.cuda.graph_pool_handle()
        self._bytes = 0  # torch reports most of these as cached, though it cannot hand them out
        self._step_bytes = 0  # what an eager step takes, with its head and its optimizer
        self._largest = 0, 0  # the most tokens in a graph, and the longest row

    def release(self) -> None:
        self._reset()
        torch.cuda.empty_cache()

    def add(self, key: Hashable, graph: Graph, shape: torch.Size, step_bytes: int) -> None:
        self.graphs[key] = graph
        self._bytes += graph.reserved_bytes
        self._step_bytes = max(self._step_bytes, step_bytes, self._bytes)
        self._largest = max(self._largest[0], shape.numel()), max(self._largest[1], shape[-1])

    @property
    def is_busy(self) -> bool:
        """True while the pool holds the activations of a forward whose backward may still come."""
        node = self._latest_node()
        return node is not None and node.graph is not None

    def replay(self, graph: Graph, kwargs: dict[str, Any], call: Call) -> Any:
        """Runs the graph's forward, and reserves its activations until backward."""
        if (stream := torch.cuda.current_stream(self.device)) != self._latest_stream:
            stream.wait_stream(self._latest_stream)
            self._latest_stream = stream
        hidden = Replay.apply(graph, *graph.program.operands(kwargs))
        self._latest_node = weakref.ref(hidden.grad_fn)
        self._first_room = None
        call.kernels += graph.program.kernels
        return graph.program.rebuild(hidden)

    def room(self) -> float:
        """Returns the bytes that an eager call can count on."""
        reserved = sum(pool._bytes for pool in list(_pools) if pool.device == self.device)
        return USABLE * ((free_bytes(self.device) or 0) - reserved)

    def make_room(self, shape: torch.Size, vocab: int) -> None:
        """Drops the graphs if an eager call might not fit. It has rows of `shape`, and logits of `vocab` columns."""
        if not self.graphs or self.is_busy:
            return
        tokens, length = self._largest
        times = max(shape.numel() / tokens, 1) * max(shape[-1] / length, 1)  # attention may grow with the square
        need = self._step_bytes + (times - 1) * self._bytes + LOGIT_BYTES * shape.numel() * vocab
        room = self.room()
        self._first_room = self._first_room or room
        kept = max(self._first_room - room, 0) / USABLE
        if need + KEPT_COPIES * kept > room:
            self.release()
