"""Decides, for each call of a backbone, whether to replay a graph, to capture one, or to run eagerly.

A call is captured once its key has repeated. Three rules keep that from making a run worse than an eager one:

- Exactness: a key's first graph is checked against an eager run, and all are dropped when the model changes.
- Memory: a graph that no one asked for is captured only if a whole eager step still fits beside it. All are dropped
  before an eager call that might not fit.
- Time: a checked capture costs about five eager steps, and one of another size about two. So a run that keeps changing
  gets only so many of each.
"""

import collections
import contextlib
import math
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastfeed.backends import toolchain
from fastfeed.backends.devices import is_capturing
from fastfeed.backends.fast_paths import without_kept_casts
from fastfeed.models import backbone, fusion
from fastfeed.models.attention import varlen
from fastfeed.models.fusion import Call
from fastfeed.models.graphs import check, obstacles, sizes
from fastfeed.models.graphs.capture import Graph
from fastfeed.models.graphs.obstacles import NotReplayable
from fastfeed.models.graphs.pool import USABLE, Pool
from fastfeed.models.graphs.program import Program
from fastfeed.models.graphs.sizes import Size
from fastfeed.models.graphs.snapshot import Snapshot
from fastfeed.models.head import targets
from fastfeed.models.traits import Traits
from fastfeed.upstream.transformers import implementation_of

RECENT_CALLS = 16
CAPTURE_AT = 3  # recent calls with one key. By then the optimizer has its state, and DDP its buckets
MOST_SHAPES = 4  # among the recent calls. With more, one that cannot be padded is not expected to repeat
FREE_ATTEMPTS = 8  # snapshots and checked captures together, including those that fail
STEPS_AN_ATTEMPT = 100  # after those, one more is allowed in this many steps
FREE_SIZES = 128  # the same two limits, for captures of another size
STEPS_A_SIZE = 10
MOST_GRAPHS = 128  # each takes some megabytes in the driver
FEWEST_DOCUMENTS = 32  # a graph of packed rows has room for at least this many documents,
SPARE_DOCUMENTS = 1.5  # and for this multiple of its first batch's. An empty one costs an idle block for each head

POOL_GROWTH = 1.25  # a pool's size over its activations and gradients, for backward's temporaries and gaps
STATE_BYTES = 10  # an optimizer's state, for each weight

FOR_THE_LOSS = (*fusion.TARGETS, targets.COUNT)  # the head passes these to the backbone, which does not read them
KEEPS_CHANGING = "the model, its batches or the free memory keep changing"
NO_ROOM = "an eager step would no longer fit beside them; graphs=True captures them anyway"
BUSY = "the GPU is busy without them"


def warn(model: Any, cause: str) -> None:
    message = f"fastfeed's CUDA graphs are not used, since {cause}. Such steps give the same result"
    fusion.warn_once(model, cause, message)


@dataclass
class Tally:
    """Counts a backbone's training steps."""

    steps: int = 0
    replays: int = 0
    attempts: int = 0
    sizes: int = 0  # captures that needed no check
    cause: str | None = None  # why a step last ran eagerly, not counting the steps before a capture

    def count_attempt(self) -> None:
        """Raises `NotReplayable` if one more snapshot or checked capture would cost more than the run can gain."""
        if self.attempts >= FREE_ATTEMPTS + self.steps // STEPS_AN_ATTEMPT:
            raise NotReplayable(KEEPS_CHANGING)
        self.attempts += 1

    def count_size(self) -> None:
        if not self.affords_a_size:
            raise NotReplayable(KEEPS_CHANGING)
        self.sizes += 1

    @property
    def affords_a_size(self) -> bool:
        return self.sizes < FREE_SIZES + self.steps // STEPS_A_SIZE


@dataclass
class Family:
    """What is known about the calls with one key. It outlasts their graphs."""

    program: Program
    ladder: sizes.Ladder
    takes_filler: bool | None = None  # None until a batch needs some
    bytes_a_token: float | None = None  # of activations. None until a graph has passed its check
    refusal: str = ""
    refused_from: float = math.inf  # the fewest tokens for which `refusal` holds


class Batch(NamedTuple):
    kwargs: dict[str, Any]
    size: Size
    positions: torch.Tensor | None  # if variable-length attention could take their documents

    def documents(self, rows: int) -> int:
        """Counts the documents in the batch, once it has been padded to this many rows."""
        assert self.positions is not None
        filler = rows - self.size.rows
        return len(varlen.run_lengths(self.positions)) + (
            filler and filler * len(varlen.run_lengths(self.positions[:1]))
        )

    def fits(self, graph: Graph) -> bool:
        return not graph.program.documents or self.documents(graph.size.rows) <= graph.program.documents


class Graphs:
    """The graphs of one backbone. Unless they were asked for, they never warn, and are captured only if they help."""

    def __init__(self) -> None:
        self.is_asked_for = False
        self.tally = Tally()
        self._lock = threading.Lock()
        self._pool: Pool | None = None
        self._snapshot: Snapshot | None = None  # the model as it has been since it last changed
        self._obstacle: str | None = None  # why that model cannot be captured at all
        self._families: dict[Hashable, Family] = {}
        self._recent: collections.deque[tuple[Hashable, Size]] = collections.deque(maxlen=RECENT_CALLS)

    def describe(self) -> str:
        steps, replays, cause = self.tally.steps, self.tally.replays, self.tally.cause
        held = self._pool.count if self._pool else 0
        share = f"{replays:,} of {steps:,} training steps replayed ({replays / (steps or 1):.0%})"
        return f"{held} held, {share}" + (f"; others ran eagerly since {cause}" if cause else "")

    def release(self) -> None:
        """Drops the graphs. The next capture is checked again, which also tells whether it fits."""
        for family in self._families.values():
            family.bytes_a_token = None
        if self._pool and self._pool.graphs:
            self._pool.release()

    def forget_if_changed(self, model: Any) -> None:
        if self._snapshot is not None and not self._snapshot.matches(model):
            self._snapshot = self._obstacle = None
            self._families.clear()
            self._recent.clear()
            self.release()

    def run(self, model: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> Any:
        """Returns what `backbone.run` would, from a replay where that is possible."""
        name = fusion.main_input(kwargs)
        if call.is_probe or (name and is_capturing(kwargs[name].device)):
            return backbone.run(model, traits, kwargs, call)
        with self._lock:
            if torch.is_grad_enabled():
                self.tally.steps += 1
                try:
                    if (output := self._replayed(model, traits, kwargs, call, name)) is not None:
                        self.tally.replays += 1
                        return output
                except NotReplayable as obstacle:
                    self.tally.cause = str(obstacle)
                    if self.is_asked_for:
                        warn(model, self.tally.cause)
            vocab = 0 if name == fusion.AUDIO else getattr(model.config, "vocab_size", 0)
            if self._pool and name and not self._pool.leaves_room(sizes.size_of(kwargs, name), vocab):
                self.release()
        if self._pool and self._pool.graphs and not (torch.is_grad_enabled() or fusion.is_generation(kwargs)):
            with without_kept_casts():  # they would come on top of the pool, and one call reads each only once
                return backbone.run(model, traits, kwargs, call)
        return backbone.run(model, traits, kwargs, call)

    def _replayed(self, model: Any, traits: Traits, kwargs: dict[str, Any], call: Call, name: str | None) -> Any:
        """Returns the output of a replay, or None until the call has repeated, or raises `NotReplayable`."""
        if name is None:
            raise NotReplayable("the backbone was given neither input_ids nor inputs_embeds")
        device = kwargs[name].device
        if cause := obstacles.in_call(device):
            raise NotReplayable(cause)
        pool = self._pool
        if pool and pool.is_busy:
            raise NotReplayable("a forward came before the backward of the one before it")
        if not model.training and pool and any(each[0].program.model.training for each in pool.graphs.values()):
            # A validation without `no_grad` must not count as a change of the model.
            raise NotReplayable("the model is in eval mode, and they were captured in training mode")
        self._watch_model(model, device)
        if pool is None or pool.device != device:
            pool = self._pool = Pool(device)

        batch = _batch_of(model, traits, kwargs, call, name)
        axes = sizes.axes_of(batch.kwargs, batch.size)
        key = obstacles.key_of(batch.kwargs, axes, call, device), batch.positions is None
        self._recent.append((key, batch.size))
        if key not in self._families:
            times = [each for each, _ in self._recent].count(key)
            if not self._has_repeated(times, "have arguments that cannot be padded"):
                return None
            if len(self._families) == MOST_GRAPHS:
                raise NotReplayable(KEEPS_CHANGING)
            self._families[key] = Family(Program(model, traits, batch.kwargs, call, axes), sizes.Ladder(model.config))
        family = self._families[key]
        pool.vacate()
        if (graph := self._graph(pool, key, family, batch)) is None:
            return None
        if graph.program.is_watched:
            raise NotReplayable("a hook or `autograd.grad` may need the gradient of the router logits")
        family.ladder.spend(batch.size, graph.size)
        return pool.replay(graph, batch.kwargs, batch.size, call)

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

    def _has_repeated(self, times: int, cause: str) -> bool:
        """Raises `NotReplayable`, with this cause, if the recent calls are too many for this one to repeat."""
        if times == 1 and len(set(self._recent)) > MOST_SHAPES:
            raise NotReplayable(f"the batches come in more than {MOST_SHAPES} shapes, and {cause}")
        return times >= CAPTURE_AT

    def _graph(self, pool: Pool, key: Hashable, family: Family, batch: Batch) -> Graph | None:
        """Finds the smallest graph that holds the batch. It captures another if that one would need too much filler."""
        size, ladder = batch.size, family.ladder
        larger = (each for each in pool.graphs.get(key, ()) if ladder.reaches(size, each.size) and batch.fits(each))
        graph = next(larger, None)
        if graph and (graph.size == size or (family.takes_filler and ladder.affords(size, graph.size))):
            return graph
        if size.tokens >= family.refused_from:
            raise NotReplayable(family.refusal)

        recent = [its_size for its_key, its_size in self._recent if its_key == key]
        if family.takes_filler is None and (graph or set(recent) != {size}):
            family.takes_filler = _takes_filler(family.program, batch)
        if not family.takes_filler:
            is_due = self._has_repeated(recent.count(size), "padding them could change this model's results")
            return self._capture(pool, key, family, batch, size) if is_due else None
        rung = ladder.rung(size, recent)
        can_add = self.tally.affords_a_size and pool.count < MOST_GRAPHS
        if graph and (ladder.affords(size, graph.size) or graph.size.tokens <= rung.tokens or not can_add):
            return graph
        return self._capture(pool, key, family, batch, rung)

    def _capture(self, pool: Pool, key: Hashable, family: Family, batch: Batch, size: Size) -> Graph:
        """Captures a graph, or else notes in `family` why none of this size will be."""
        is_checked = family.bytes_a_token is not None
        (self.tally.count_size if is_checked else self.tally.count_attempt)()
        try:
            return (self._unchecked if is_checked else self._checked)(pool, key, family, batch, size)
        except NotReplayable as obstacle:
            cause = str(obstacle)
        except Exception as error:  # if the call itself is at fault, the eager run raises it again
            cause = f"their capture failed ({toolchain.describe(error)})"
        if cause != NO_ROOM:  # a size that is too large leaves the smaller graphs alone
            pool.release()  # only now, since the error held the capture's tensors
            family.bytes_a_token = None
            if is_checked:  # a new shape may need an eager run first, as under cuDNN's benchmark
                return self._capture(pool, key, family, batch, size)
        family.refusal = cause
        family.refused_from = {NO_ROOM: batch.size.tokens, BUSY: batch.size.tokens / 2}.get(cause, 0)
        raise NotReplayable(cause)

    def _checked(self, pool: Pool, key: Hashable, family: Family, batch: Batch, size: Size) -> Graph:
        self._step_bytes(pool, family.program, 0)
        pool.release()  # so that the eager run does not come on top of it
        # Where batches lean now to a mask and now to variable-length attention, both cost the same. One graph will do.
        is_varlen = batch.positions is not None and varlen.saves_tiles(batch.positions)
        program = family.program = family.program.changed(documents=_room_for(batch, size) if is_varlen else None)
        with check.undisturbed(pool.device):
            eager = check.run_eagerly(program, batch.kwargs, size)
            step_bytes = self._step_bytes(pool, program, eager.activation_bytes)
            if eager.keeps_gpu_busy and not self.is_asked_for:  # a graph would only delay DDP's all-reduce
                raise NotReplayable(BUSY)
            torch.cuda.empty_cache()  # or the pool would come on top of the eager run's memory
            graph = Graph(program, batch.kwargs, size, pool.handle, pool.stream)
            check.compare_first_replay(graph, batch.kwargs, eager)
        family.bytes_a_token = max(eager.activation_bytes, 1) / size.tokens
        pool.add(key, graph, family.bytes_a_token * size.tokens, step_bytes)
        return graph

    def _unchecked(self, pool: Pool, key: Hashable, family: Family, batch: Batch, size: Size) -> Graph:
        program = family.program.changed(documents=family.program.documents and _room_for(batch, size))
        need = (family.bytes_a_token or 0) * size.tokens
        step_bytes = 0.0
        if need > pool.largest_need or pool.count >= MOST_GRAPHS:
            step_bytes = self._step_bytes(pool, program, need)
            pool.release()
        with check.undisturbed(pool.device):
            graph = Graph(program, batch.kwargs, size, pool.handle, pool.stream)
        pool.add(key, graph, need, step_bytes)
        return graph

    def _step_bytes(self, pool: Pool, program: Program, activations: float) -> float:
        """Returns what an eager step takes. Raises `NotReplayable` if that would not fit beside a new pool."""
        peak = torch.cuda.max_memory_allocated(pool.device) - torch.cuda.memory_allocated(pool.device)
        pool_bytes = POOL_GROWTH * (activations + sum(weight.nbytes for weight in program.weights))
        # While gradients accumulate, the optimizer may not have made its state yet.
        is_accumulating = any(weight.grad is not None for weight in program.weights)
        state = STATE_BYTES * sum(weight.numel() for weight in program.weights) if is_accumulating else 0
        step_bytes = max(peak, pool_bytes) + state
        if not self.is_asked_for and pool_bytes + step_bytes > pool.room() + USABLE * pool.bytes:
            raise NotReplayable(NO_ROOM)
        return step_bytes


def _batch_of(model: Any, traits: Traits, kwargs: dict[str, Any], call: Call, name: str) -> Batch:
    given = {each: value for each, value in kwargs.items() if each in traits.keywords or each not in FOR_THE_LOSS}
    if call.made_up_positions and getattr(given.get("position_ids"), "ndim", None) == 2:  # so that they can be padded
        given["position_ids"] = given["position_ids"].expand(len(given[name]), -1)
    mask = given.get("attention_mask")
    if getattr(mask, "ndim", None) == 2 and implementation_of(model.config) == "eager" and traits.is_causal(model):
        given[sizes.IS_REAL] = torch.ones_like(given["attention_mask"], dtype=torch.bool)
    return Batch(given, sizes.size_of(given, name), backbone.counted_positions(model, given, call))


def _takes_filler(program: Program, batch: Batch) -> bool:
    """Filler changes dropout's masks, and its amount depends on earlier batches. So a deterministic run gets none."""
    if not program.output_axes or torch.are_deterministic_algorithms_enabled():
        return False
    with contextlib.suppress(Exception), check.undisturbed(program.device):  # as when a model takes only some lengths
        return check.ignores_filler(program, batch.kwargs, batch.size)
    return False


def _room_for(batch: Batch, size: Size) -> int:
    return max(FEWEST_DOCUMENTS, 1 << int(batch.documents(size.rows) * SPARE_DOCUMENTS).bit_length())
