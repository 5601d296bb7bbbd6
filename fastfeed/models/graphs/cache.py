"""Decide, for each call of a backbone, whether to replay a graph, to capture one, or to run eagerly."""

import collections
import threading
from collections.abc import Hashable
from typing import Any

import torch

from fastfeed.backends import toolchain
from fastfeed.backends.devices import is_capturing
from fastfeed.models import backbone, fusion
from fastfeed.models.attention import varlen
from fastfeed.models.fusion import Call
from fastfeed.models.graphs import check, keys, obstacles, replay, tally
from fastfeed.models.graphs.capture import Graph
from fastfeed.models.graphs.obstacles import NotReplayable
from fastfeed.models.graphs.pool import Pool
from fastfeed.models.graphs.program import Program
from fastfeed.models.graphs.snapshot import Snapshot
from fastfeed.models.graphs.tally import LATEST, Tally
from fastfeed.models.packing import calls
from fastfeed.models.traits import Traits

MOST_GRAPHS = 4  # each keeps its own gradients
CAPTURE_AT = 3  # calls of one kind among the latest. By then the optimizer has its state, and DDP its buckets
FEWEST_DOCUMENTS = 32
SPARE_DOCUMENTS = 1.5  # times those of the captured batch. An empty one costs attention an idle block for each head
MOST_CHANGES = 4  # of the model among the latest steps. Each costs a new snapshot
FIRST_PAUSE = 8  # steps without graphs, once the model has kept changing. Each further pause is twice as long
LONGEST_PAUSE = 512
# A capture and its check cost about five eager steps. So after the first few, each has to be earned.
FIRST_CAPTURES = 2
REPLAYS_A_CAPTURE = 8
STEPS_A_CAPTURE = 200
POOL_GROWTH = 1.25  # times the activations and gradients, for backward's temporaries and the allocator's gaps
STATE_BYTES = 10  # of an optimizer, for each weight

NEW_SHAPE = "the batch's shape is new, and a graph is for one that repeats", (CAPTURE_AT - 1) * MOST_GRAPHS + 1
MANY_SHAPES = f"the batches come in more than {MOST_GRAPHS} shapes", LATEST // 2
BUSY = "a forward came before the backward of the one before it", 3
CHANGED = "the model's settings, hooks or tensors kept being replaced, so graphs are tried only now and then"
EVALUATING = "the model is in eval mode, and they were captured in training mode", LATEST
UNEARNED = "the earlier ones were replayed too seldom to pay for another capture", LATEST // 2
NO_ROOM = "an eager step would no longer fit beside them; graphs=True captures them anyway"


class Graphs:
    """Of one backbone. Unless they were asked for, they give no warning, and are captured only where they help."""

    def __init__(self) -> None:
        self.is_asked_for = False
        self.tally = Tally()
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._snapshot: Snapshot | None = None
        self._obstacle: str | None = None  # in the model, as of the snapshot
        self._refused: dict[Hashable, str] = {}
        self._latest: collections.deque[Hashable] = collections.deque(maxlen=LATEST)
        self._changes: collections.deque[int] = collections.deque(maxlen=MOST_CHANGES)  # the steps that found one
        self._paused_until = 0
        self._next_pause = FIRST_PAUSE
        self._captures = 0  # that were tried
        self._bytes_a_token = 0.0  # of activations, in the latest eager call that came just before a capture
        self._is_capture_next = False

    def describe(self) -> str:
        return self.tally.describe(len(self._pool.graphs) if self._pool else 0)

    def release(self) -> None:
        if self._pool and self._pool.graphs:
            self._pool.release()

    def forget_if_changed(self, model: Any) -> bool:
        """Returns whether it has."""
        if self._snapshot is None or self._snapshot.matches(model):
            return False
        self._snapshot = None
        self._refused.clear()
        self._latest.clear()
        self.release()
        return True

    def run(self, model: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> Any:
        """As `backbone.run`."""
        name = calls.name_of_rows(kwargs)
        if call.is_probe or (name and is_capturing(kwargs[name].device)):
            return backbone.run(model, traits, kwargs, call)
        with self._lock:
            self._is_capture_next = False
            output = self._replayed(model, traits, kwargs, call, name)
        if output is not None:
            return output
        if not (name and self._is_capture_next):
            return backbone.run(model, traits, kwargs, call)
        rows = kwargs[name]
        before = torch.cuda.memory_allocated(rows.device)
        output = backbone.run(model, traits, kwargs, call)
        self._bytes_a_token = (torch.cuda.memory_allocated(rows.device) - before) / max(rows.shape[:2].numel(), 1)
        return output

    def _replayed(self, model: Any, traits: Traits, kwargs: dict[str, Any], call: Call, name: str | None) -> Any:
        """None if the call has to run eagerly."""
        if torch.is_grad_enabled():
            given = keys.arguments(kwargs)
            try:
                graph = self._graph(model, traits, given, call, name)
            except NotReplayable as obstacle:
                if self.tally.ran_eagerly(str(obstacle), obstacle.patience) and self.is_asked_for:
                    tally.warn(model, str(obstacle))
            else:
                assert self._pool is not None
                self.tally.replayed()
                for kernel, count in graph.kernels.items():
                    call.kernels[kernel] = call.kernels.get(kernel, 0) + count
                return replay.run(graph, self._pool, given)
        if self._pool and name:
            skips_logits = model.training and torch.is_grad_enabled() if call.skip_logits is None else call.skip_logits
            self._pool.make_room(kwargs[name].shape[:2], 0 if skips_logits else getattr(model.config, "vocab_size", 0))
        return None

    def _graph(self, model: Any, traits: Traits, kwargs: dict[str, Any], call: Call, name: str | None) -> Graph:
        if name is None:
            raise NotReplayable("the backbone was given neither input_ids nor inputs_embeds")
        device = kwargs[name].device
        if cause := obstacles.in_call(device):
            raise NotReplayable(cause)
        pool = self._free_pool(model, device)
        positions = backbone.counted_positions(model, kwargs, call)
        documents = 0 if positions is None else len(varlen.run_lengths(positions))
        key = keys.of(kwargs, call, device), positions is None
        self._latest.append(key)

        graph = pool.graphs.get(key)
        if graph and documents <= (graph.program.documents or documents):
            return graph
        if key in self._refused:
            raise NotReplayable(self._refused[key])
        if graph is None and self._latest.count(key) < CAPTURE_AT:
            self._is_capture_next = self._latest.count(key) == CAPTURE_AT - 1
            raise NotReplayable(*NEW_SHAPE)
        earned = FIRST_CAPTURES + self.tally.replays // REPLAYS_A_CAPTURE + self.tally.steps // STEPS_A_CAPTURE
        if self._captures >= earned:
            raise NotReplayable(*UNEARNED)
        if graph or (len(pool.graphs) == MOST_GRAPHS and pool.graphs.keys() - set(self._latest)):
            del graph  # it is too small, or one of them is no longer in use
            pool.release()
        if len(pool.graphs) == MOST_GRAPHS:
            raise NotReplayable(*MANY_SHAPES)

        # Where batches lean now to a mask and now to variable-length attention, both cost the same. One graph will do.
        most = _rounded_up(documents) if positions is not None and varlen.saves_tiles(positions) else None
        return self._capture(key, Program(model, traits, kwargs, call, most), kwargs, kwargs[name].shape[:2])

    def _free_pool(self, model: Any, device: torch.device) -> Pool:
        """Raises unless the model can be replayed now."""
        if self.tally.steps < self._paused_until:
            raise NotReplayable(CHANGED)
        if self._obstacle == obstacles.SHARDED:  # which is for good, and replaces the weights in every step
            raise NotReplayable(self._obstacle)
        if self._pool and self._pool.turns_away():
            raise NotReplayable(*BUSY)
        held = self._pool.graphs.values() if self._pool else ()
        if not model.training and any(graph.program.model.training for graph in held):
            raise NotReplayable(*EVALUATING)  # a validation without `no_grad`, after which training goes on
        has_changed = self.forget_if_changed(model)
        if self._snapshot is None:
            self._snapshot = Snapshot(model)
            self._obstacle = obstacles.in_model(model, self._snapshot, device)
        if has_changed:
            self._changes.append(self.tally.steps)
            if len(self._changes) == MOST_CHANGES and self.tally.steps - self._changes[0] < LATEST:
                self._paused_until = self.tally.steps + self._next_pause
                self._next_pause = min(2 * self._next_pause, LONGEST_PAUSE)
                raise NotReplayable(CHANGED)
        if self._obstacle:
            raise NotReplayable(self._obstacle)

        if self._pool is None or self._pool.device != device:
            self._pool = Pool(device)
        return self._pool

    def _capture(self, key: Hashable, program: Program, kwargs: dict[str, Any], shape: torch.Size) -> Graph:
        pool = self._pool
        assert pool is not None
        pool_bytes, step_bytes = self._needs(program, shape.numel())
        if not self.is_asked_for and pool_bytes + step_bytes > pool.room():
            self._refused[key] = NO_ROOM
            raise NotReplayable(NO_ROOM)
        pool.make_room(shape, 0)
        self._captures += 1
        try:
            with fusion.inside(None):  # a checkpoint's second forward is no part of the user's call
                graph = check.checked_graph(program, kwargs, pool, only_if_faster=not self.is_asked_for)
        except NotReplayable as obstacle:
            cause = str(obstacle)
        except Exception as error:  # if the call itself is at fault, the eager run raises it again
            cause = f"their capture failed ({toolchain.describe(error)})"
        else:
            pool.add(key, graph, shape, step_bytes)
            return graph
        pool.release()  # only now, since the error held the capture's tensors
        self._refused[key] = cause
        raise NotReplayable(cause)

    def _needs(self, program: Program, tokens: int) -> tuple[int, int]:
        """The bytes that a graph would keep, and those that an eager step takes beyond what is held now."""
        gradients = sum(weight.nbytes for weight in program.weights)
        pool_bytes = int(POOL_GROWTH * (self._bytes_a_token * tokens + gradients))
        peak = torch.cuda.max_memory_allocated(program.device) - torch.cuda.memory_allocated(program.device)
        is_accumulating = any(weight.grad is not None for weight in program.weights)  # perhaps for the first step
        state = STATE_BYTES * sum(weight.numel() for weight in program.weights) if is_accumulating else 0
        return pool_bytes, max(peak, pool_bytes) + state


def _rounded_up(documents: int) -> int:
    return max(FEWEST_DOCUMENTS, 1 << int(documents * SPARE_DOCUMENTS).bit_length())
