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
from fastfeed.upstream.torch import BUFFERS, CHILDREN, PARAMETERS

Found = TypeVar("Found")

TOLERANCE = 1e-5  # fp32's rounding stays below it. The two GELUs differ by 50 times this
SCALES = (1e-6, 1e-3, 1.0, 1e4)
ANY_HEAD_WIDTH = 8  # to probe a rotation with, before a call has shown the real width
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

    def operands(self, module: Any, x: torch.Tensor) -> Norm | None:
        """Returns None if it is not known which dtype the module would return for `x`."""
        weight = module.weight
        dtype = x.dtype
        if self.widens is None and autocast_dtype(x):
            dtype = torch.float32
        elif x.dtype != weight.dtype:
            if self.widens is None or torch.float32 not in (x.dtype, weight.dtype):
                return None
            short = weight.dtype if x.dtype == torch.float32 else x.dtype
            dtype = torch.float32 if self.widens[x.dtype == torch.float32] else short
        bias = module.bias if self.widens is None else None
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
            known[key] = probe(module), settings  # the settings are kept alive, so that no id is used again
        return known[key][0]

    return recall


@_cached
def norm_kind(module: Any) -> NormKind | None:
    weight = getattr(module, "weight", None)
    if not isinstance(weight, torch.Tensor) or weight.ndim != 1:
        return None
    forward = unmodified_forward(module)
    if forward is torch.nn.LayerNorm.forward:
        return NormKind(module.eps, True, 0.0, None)
    eps = next((vars(module)[name] for name in EPS_NAMES if name in vars(module)), None)
    has_one_input = len(inspect.signature(forward).parameters) == 2
    if not isinstance(eps, float) or not has_one_input or set(vars(module)[PARAMETERS]) - {"weight"}:
        return None

    def theirs(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        twin = object.__new__(type(module))
        vars(twin).update(vars(module) | {PARAMETERS: {}, "weight": weight})
        return forward(twin, x)

    def ours(centres: bool, offset: float, x: torch.Tensor, weight: torch.Tensor) -> Any:
        return norm.forward_with_torch(x, None, None, Norm(weight, None, eps, centres, offset, x.dtype))[1]

    x = sample(CPU, 0, 2, 3, len(weight)) + 0.5
    weight = sample(CPU, 1, len(weight))
    for form in itertools.product((False, True), (0.0, 1.0)):
        if all(_is_same(theirs, functools.partial(ours, *form), x * scale, weight) for scale in SCALES):
            with differentiating(CPU), contextlib.suppress(RuntimeError):  # torch's own ops take no mixed dtypes
                dtypes = theirs(x.bfloat16(), weight).dtype, theirs(x, weight.bfloat16()).dtype
                return NormKind(eps, *form, (dtypes[0] == torch.float32, dtypes[1] == torch.float32))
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


def is_rotation(function: Any, width: int = ANY_HEAD_WIDTH) -> bool:
    """Whether `function(query, key, cos, sin)` is our rotary op, for heads of this width."""
    code = type(function).forward if isinstance(function, torch.nn.Module) else function
    return is_written_in(LIBRARIES, code) and _probe_rotation(function, width, _helpers(code))


@functools.cache
def _probe_rotation(function: Any, width: int, helpers: tuple[Any, ...]) -> bool:
    """`helpers` is only part of the cache's key."""
    with differentiating(CPU):  # tensors that are made under inference_mode cannot be saved for backward
        cos, sin = sample(CPU, 0, 2, 2, 5, width)

    def ours(query: torch.Tensor, key: torch.Tensor) -> Any:
        return rotary.turned(query, cos, sin), rotary.turned(key, cos, sin)

    heads = sample(CPU, 1, 2, 3, 5, width), sample(CPU, 2, 2, 1, 5, width)
    return _is_same(lambda query, key: function(query, key, cos, sin), ours, *heads)
