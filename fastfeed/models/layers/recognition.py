"""Tell which function a small layer computes, by running it. Its name cannot say: Gemma's norm is not Llama's.

Only a library's own code is probed. It counts as one of our ops if its values and gradients are that op's, on inputs
from far below any epsilon to far beyond any clipping.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from fastfeed.backends.devices import CPU
from fastfeed.backends.fast_paths import differentiating, sample
from fastfeed.backends.operands import Activation, Norm
from fastfeed.models.ops import gate, norm, rotary
from fastfeed.models.ops.running import autocast_dtype
from fastfeed.models.traits import KEPT_FUNCTIONS, LIBRARIES, is_written_in, unmodified_forward
from fastfeed.upstream.torch import BUFFERS, CHILDREN, PARAMETERS, outside_selective_checkpoint, parameter

Found = TypeVar("Found")

TOLERANCE = 1e-5  # fp32's rounding stays below it. The two GELUs differ by 50 times this
SCALES = (1e-6, 1e-3, 1.0, 1e4)
ANY_HEAD_WIDTH = 8  # to probe a rotation with, before a call has shown the real width
ANY_ROWS = ((2, 3, 24), (2, 2, 3, 40))  # to probe a norm with, if it has no weight to tell its width
EPS_NAMES = ("variance_epsilon", "eps")
WEIGHTS = ("weight", "bias")  # FSDP and DataParallel set these as plain attributes, anew in each step
PLAIN_VALUES = frozenset({bool, int, float, str, torch.dtype, type(None)})


class NormKind(NamedTuple):
    """What a norm layer computes, apart from its weights. `Norm` explains the first three fields."""

    eps: float
    centres: bool
    offset: float
    # Whether the result is fp32 when only the weight is, and when only the input is. None for torch's LayerNorm.
    widens: tuple[bool, bool] | None
    has_weight: bool = True

    def operands(self, module: Any, x: torch.Tensor) -> Norm | None:
        """Returns None if it is not known which dtype the module would return for `x`."""
        weight = parameter(module, "weight") if self.has_weight else x.new_ones(x.shape[-1:])
        dtype = x.dtype
        if self.widens is None and autocast_dtype(x):
            dtype = torch.float32
        elif x.dtype != weight.dtype:
            if self.widens is None or torch.float32 not in (x.dtype, weight.dtype):
                return None
            short = weight.dtype if x.dtype == torch.float32 else x.dtype
            dtype = torch.float32 if self.widens[x.dtype == torch.float32] else short
        bias = parameter(module, "bias") if self.widens is None else None
        return Norm(weight, bias, self.eps, self.centres, self.offset, dtype)


def _is_same(theirs: Callable[..., Any], ours: Callable[..., Any], *inputs: torch.Tensor) -> bool:
    """Whether the two functions agree in their results and gradients. Each returns a tensor, or several."""

    def results(function: Callable[..., Any]) -> list[torch.Tensor]:
        leaves = [each.clone().requires_grad_() for each in inputs]
        outputs = function(*leaves)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
        upstream = [sample(CPU, 9, *each.shape) for each in outputs]
        return [*outputs, *torch.autograd.grad(outputs, leaves, upstream)]

    with differentiating(CPU), contextlib.suppress(Exception):  # it may take other arguments, or work in place
        return all(
            actual.shape == expected.shape and (actual - expected).norm() <= TOLERANCE * expected.norm()
            for actual, expected in zip(results(theirs), results(ours), strict=True)
        )
    return False


@functools.cache
def _globals_called(function: Any) -> tuple[tuple[dict[str, Any], str], ...]:
    """Returns (scope, name) for each global function that `function` calls, or that one which it wraps calls."""
    scope = function.__globals__
    own = [(scope, name) for name in function.__code__.co_names if inspect.isfunction(scope.get(name))]
    wrapped = [each for each in inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(each)]
    return (*own, *(name for each in wrapped if each is not function for name in _globals_called(each)))


def _helpers(function: Any) -> tuple[Any, ...]:
    """Returns the global functions that `function` would call now. Someone may have patched them."""
    return tuple(itertools.starmap(dict.get, _globals_called(function)))


@functools.lru_cache(KEPT_FUNCTIONS)
def _watched(cls: type, forward: Any, attributes: tuple[str, ...]) -> tuple[list[str], list[str]]:
    """Returns the names to look up on a module, and those on its class, that its forward's result depends on."""
    settings = [name for name in attributes if name[0] != "_" and name not in WEIGHTS]
    methods = [name for name in forward.__code__.co_names if inspect.isfunction(getattr(cls, name, None))]
    return settings + methods, methods


def _cached(probe: Callable[[Any], Found | None]) -> Callable[[Any], Found | None]:
    """Runs a probe once for all modules with the same code and settings, and again if either changes."""
    known: dict[Any, tuple[Found | None, list[Any]]] = {}

    @functools.wraps(probe)
    def recall(module: Any) -> Found | None:
        if not isinstance(module, torch.nn.Module):
            return None
        state = module.__dict__
        if state[CHILDREN] or state[BUFFERS] or not is_written_in(LIBRARIES, forward := unmodified_forward(module)):
            return None
        cls: type = type(module)
        names, methods = _watched(cls, forward, tuple(state))
        settings = list(map(state.get, names))
        weight = state[PARAMETERS].get("weight", state.get("weight"))
        key = (
            forward,
            getattr(weight, "shape", None),
            _helpers(forward),
            *map(getattr, itertools.repeat(cls), methods),
            *[value if type(value) in PLAIN_VALUES else id(value) for value in settings],
        )
        if key not in known:
            with outside_selective_checkpoint():
                known[key] = probe(module), settings  # the settings are kept alive, so that no id is used again
        return known[key][0]

    return recall


@_cached
def norm_kind(module: Any) -> NormKind | None:
    if unmodified_forward(module) is not torch.nn.LayerNorm.forward:
        return _probe_norm(module, gates=0)
    return NormKind(module.eps, True, 0.0, None) if getattr(module.weight, "ndim", None) == 1 else None


@_cached
def gated_norm_kind(module: Any) -> NormKind | None:
    """Returns the norm's kind, if the module computes `norm(x) * silu(gate)` from two inputs."""
    return _probe_norm(module, gates=1)


def _probe_norm(module: Any, gates: int) -> NormKind | None:
    own = getattr(module, "weight", None)
    forward = unmodified_forward(module)
    eps = next((vars(module)[name] for name in EPS_NAMES if name in vars(module)), None)
    if not isinstance(eps, float) or not (own is None or getattr(own, "ndim", None) == 1):
        return None
    if len(inspect.signature(forward).parameters) != 2 + gates or set(vars(module)[PARAMETERS]) - {"weight"}:
        return None

    def theirs(x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        twin = object.__new__(type(module))
        vars(twin).update(vars(module) | {PARAMETERS: {}, "weight": None if own is None else others[-1]})
        return forward(twin, x, *others[:gates])

    def ours(centres: bool, offset: float, x: torch.Tensor, *others: torch.Tensor) -> Any:
        weight = x.new_ones(x.shape[-1]) if own is None else others[-1]
        normed: Any = norm.forward_with_torch(x, None, None, Norm(weight, None, eps, centres, offset, x.dtype))[1]
        return normed * gate.activate(Activation.SILU, others[0]) if gates else normed

    weights = [] if own is None else [sample(CPU, 1, len(own))]
    shapes = ANY_ROWS if own is None else [(2, 3, len(own))]
    cases = [
        [scale * (sample(CPU, at, *shape) + 0.5) for at in (0, 2)[: 1 + gates]] for shape in shapes for scale in SCALES
    ]
    for form in itertools.product((False, True), (0.0, 1.0)):
        if all(_is_same(theirs, functools.partial(ours, *form), *inputs, *weights) for inputs in cases):
            with differentiating(CPU), contextlib.suppress(RuntimeError):  # torch's own ops take no mixed dtypes
                by_weight = theirs(*(each.bfloat16() for each in cases[0]), *weights).dtype == torch.float32
                by_input = theirs(*cases[0], *(each.bfloat16() for each in weights)).dtype == torch.float32
                return NormKind(eps, *form, (by_weight, by_input), bool(weights)) if weights or not by_weight else None
    return None


@_cached
def activation_kind(module: Any) -> Activation | None:
    if vars(module)[PARAMETERS]:
        return None
    theirs = functools.partial(unmodified_forward(module), module)
    x = 2 * sample(CPU, 0, 2, 256)
    for activation in Activation:
        if all(_is_same(theirs, functools.partial(gate.activate, activation), x * scale) for scale in SCALES):
            return activation
    return None


def is_rotation(function: Any, width: int = ANY_HEAD_WIDTH, is_alone: bool = False) -> bool:
    """Whether `function(query, key, cos, sin)` is our rotary op, for heads of this width.

    With `is_alone`, the call is `function(x, cos, sin, unsqueeze_dim=2)`, and x has its tokens before its heads.
    """
    code = type(function).forward if isinstance(function, torch.nn.Module) else function
    return is_written_in(LIBRARIES, code) and _probe_rotation(function, width, is_alone, _helpers(code))


@functools.cache
@outside_selective_checkpoint()
def _probe_rotation(function: Any, width: int, is_alone: bool, helpers: tuple[Any, ...]) -> bool:
    """`helpers` is only part of the cache's key."""
    with differentiating(CPU):  # tensors that are made under inference_mode cannot be saved for backward
        cos, sin = sample(CPU, 0, 2, 2, 5, width)

    def theirs(query: torch.Tensor, *key: torch.Tensor) -> Any:
        if is_alone:
            return function(query.transpose(1, 2), cos, sin, unsqueeze_dim=2).transpose(1, 2)
        return function(query, *key, cos, sin)

    heads = sample(CPU, 1, 2, 3, 5, width), sample(CPU, 2, 2, 1, 5, width)
    return _is_same(theirs, lambda *given: [rotary.turned(each, cos, sin) for each in given], *heads[: 2 - is_alone])
