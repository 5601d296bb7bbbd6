"""A backbone's call as a plain function of tensors, which can be captured at any size."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import Cache

from fastfeed.models import backbone, fusion
from fastfeed.models.fusion import Call
from fastfeed.models.graphs import sizes
from fastfeed.models.graphs.obstacles import DRAWS_ON_THE_HOST, NotReplayable
from fastfeed.models.traits import Traits

RETURNS_MORE = "the backbone returns more than its last hidden state, a pooler's output and its routers' logits"
ROUTER_LOGITS = "router_logits"


class Program:
    """One kind of call of a backbone, as a function from tensors to its output.

    Its *operands* are the call's tensors, and then the trained weights. All else stays as it was when it was made.
    It runs on a twin of the model. So other threads find the model unchanged, and a capture does not meet the real
    weights' autograd nodes, which DDP or an earlier loss keeps tied to another stream.
    """

    kernels: list[Any]

    def __init__(self, model: Any, traits: Traits, kwargs: dict[str, Any], call: Call, axes: sizes.Axes) -> None:
        self.names = [name for name, value in kwargs.items() if isinstance(value, torch.Tensor)]
        self.axes = [axes.get(name, ()) for name in self.names]
        self.output_axes = axes.get(fusion.main_input(kwargs) or "", ())
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.documents: int | None = None  # the most that a batch may hold, if attention is variable-length
        self.host_draws: int | None = None  # the numbers that a LayerDrop of 0 draws in a call, once that is known
        self.is_random = False
        self.is_watched = False  # whether anyone has asked for the gradient of its routers' logits
        self.device = kwargs[self.names[0]].device
        self.autocasts = torch.is_autocast_enabled(self.device.type)
        self.model = twin(model, {id(model._fusion): dataclasses.replace(model._fusion, graphs=None)})
        self._traits = traits
        self._constants = {name: value for name, value in kwargs.items() if name not in self.names}
        self._call = call.owner, call.takes_stand_in, call.boundary, call.made_up_positions
        self._autocast_dtype = torch.get_autocast_dtype(self.device.type)

    def changed(self, **attributes: Any) -> "Program":
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def inputs(self, kwargs: dict[str, Any], size: sizes.Size) -> list[torch.Tensor]:
        """Returns copies of the call's tensors, padded to `size`. A feed may refill its own before backward."""
        return [sizes.padded(kwargs[name], axes, size) for name, axes in zip(self.names, self.axes, strict=True)]

    def __call__(self, operands: Sequence[torch.Tensor], buffers: Sequence[torch.Tensor] = ()) -> Any:
        """Runs the forward, and notes its `kernels` and `host_draws`. Any `buffers` replace the model's own."""
        inputs = dict(zip(self.names, operands, strict=False))
        replaced = dict(zip(map(id, self.weights), operands[len(inputs) :], strict=True))
        replaced |= zip(map(id, self.model.buffers()), buffers, strict=False)
        draws = HostDraws()
        with self.calling() as call, contextlib.nullcontext() if self.host_draws == 0 else draws:
            call.is_real = inputs.pop(sizes.IS_REAL, None)
            output = backbone.run(twin(self.model, replaced), self._traits, self._constants | inputs, call)
        self.kernels = call.kernels
        self.host_draws = draws.count
        return output

    @contextlib.contextmanager
    def calling(self) -> Iterator[Call]:
        call = Call(*self._call)
        call.most_documents = self.documents
        # A graph must cast the weights in every replay, and so cannot take them from autocast's cache.
        autocast = torch.autocast(self.device.type, self._autocast_dtype, self.autocasts, cache_enabled=False)
        with fusion.inside(call), autocast:
            yield call

    def note_form(self, output: Any) -> None:
        """Learns how to `rebuild` such an output. It may hold only its `results_of`, and a pooler's output.

        Any other tensor would come from inside the graph, where no hook or `autograd.grad` could reach its gradient.
        """
        values = values_of(output)
        if any(isinstance(each, Cache) for each in values):
            raise NotReplayable("the model returns a key-value cache; pass use_cache=False")
        has_pooler = isinstance(getattr(self.model, "pooler", None), torch.nn.Module)
        self._is_pooled = has_pooler and len(values) > 1 and isinstance(values[1], torch.Tensor)
        self._nones = values[1 + self._is_pooled :]
        if not isinstance(values[0], torch.Tensor) or any(each is not None for each in self._nones):
            raise NotReplayable(RETURNS_MORE)
        self._kind = type(output)
        self._keys = list(output) if isinstance(output, dict) else None
        self._are_flat = [each.ndim == 2 for each in _router_logits(output)]

    def rebuild(self, hidden: torch.Tensor, *routed: torch.Tensor) -> Any:
        """Returns the backbone's own type of output. A pooler runs eagerly, so that `hidden` gets its gradient."""
        values = [hidden, *([self.model.pooler(hidden)] if self._is_pooled else []), *self._nones]
        if not self._keys:
            return tuple(values)
        if ROUTER_LOGITS in self._keys:
            values.insert(self._keys.index(ROUTER_LOGITS), routed)
        return self._kind(**dict(zip(self._keys, values, strict=True)))

    def as_returned(self, routed: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Gives the routers' logits the shapes that they have in the backbone's output."""
        return [each.flatten(0, 1) if is_flat else each for each, is_flat in zip(routed, self._are_flat, strict=True)]


def results_of(output: Any) -> list[torch.Tensor]:
    """Returns what a graph hands out: the last hidden state, and then each router's logits, as [B, T, experts]."""
    hidden = output[0]
    return [hidden, *(each.reshape(*hidden.shape[:2], each.shape[-1]) for each in _router_logits(output))]


def _router_logits(output: Any) -> Sequence[torch.Tensor]:
    """Raises `NotReplayable` unless each router has one row of logits for each token."""
    logits = output.get(ROUTER_LOGITS, ()) if isinstance(output, dict) else ()
    for each in logits if type(logits) is tuple else [None]:
        tokens = output[0].shape[:2]
        if not isinstance(each, torch.Tensor) or each.shape[:-1] not in (tokens, (tokens.numel(),)):
            raise NotReplayable(RETURNS_MORE)
    return logits


def values_of(output: Any) -> list[Any]:
    """Leaves out the routers' logits."""
    if isinstance(output, dict):
        return [value for name, value in output.items() if name != ROUTER_LOGITS]
    return list(output)


def trained(results: Sequence[torch.Tensor], upstream: Sequence[torch.Tensor | None]) -> tuple[list[Any], list[Any]]:
    """Returns the arguments of a backward. A router's logits have no gradient under a reentrant checkpoint."""
    takes_part = [each.requires_grad and given is not None for each, given in zip(results, upstream, strict=True)]
    return list(itertools.compress(results, takes_part)), list(itertools.compress(upstream, takes_part))


def leaves(operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns new leaves on the operands' memory, with no hook or gradient."""
    return list(map(_leaf, operands))


def _leaf(tensor: torch.Tensor) -> torch.Tensor:
    if not isinstance(tensor, torch.nn.Parameter):
        return tensor.detach().requires_grad_(tensor.requires_grad)
    weight = torch.nn.Parameter(tensor.detach())
    weight.grad_dtype = tensor.grad_dtype
    return weight


def twin(value: Any, replaced: dict[int, Any]) -> Any:
    """Copies a tree of modules, but not its tensors.

    `replaced` maps an object's id to what takes its place in the copy. It gains each module that is copied.
    """
    if id(value) in replaced:
        return replaced[id(value)]
    if isinstance(value, torch.nn.Module):
        other = replaced[id(value)] = object.__new__(type(value))
        vars(other).update(twin(vars(value), replaced))
        return other
    if isinstance(value, MethodType) and isinstance(value.__self__, torch.nn.Module):
        return MethodType(value.__func__, twin(value.__self__, replaced))
    if isinstance(value, dict):
        return {key: twin(item, replaced) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(twin(item, replaced) for item in value)
    return value


class HostDraws(TorchFunctionMode):
    """Raises if the block's result depends on random numbers from the CPU, which a replay would not draw again.

    LayerDrop draws a number for each layer even when its probability is 0. Those are counted, and not drawn.
    It watches this thread's calls and not the generator, which a loader's thread may be drawing from.
    """

    count = 0

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name == "rand" and args == ([],):
            self.count += 1
            return _NeverBelowZero()
        state = torch.get_rng_state() if may_draw(name) else None
        result = function(*args, **kwargs or {})
        if state is not None and isinstance(result, torch.Tensor) and result.is_cpu:
            torch.set_rng_state(state)
            raise NotReplayable(DRAWS_ON_THE_HOST)
        return result


class _NeverBelowZero:
    def __lt__(self, probability: float) -> bool:
        if probability > 0:
            raise NotReplayable(DRAWS_ON_THE_HOST)
        return False


@functools.cache
def may_draw(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    overloads = op.overloads() if op is not None and hasattr(op, "overloads") else ()
    return any(torch.Tag.nondeterministic_seeded in getattr(op, overload).tags for overload in overloads)
