"""Finds what a replay would get wrong.

A replay runs no Python, so only the libraries' own code is captured. A graph also freezes the call that it was captured
from and the model as it was then. A *key* describes the first, and a `Snapshot` the second.
"""

import functools
import inspect
import sys
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from fastfeed.backends import is_switched_to_torch
from fastfeed.models import fusion
from fastfeed.models.fusion import Call
from fastfeed.models.graphs.sizes import Axes
from fastfeed.models.graphs.snapshot import Snapshot, owns_storage
from fastfeed.models.ops.running import is_eager
from fastfeed.models.traits import words_in
from fastfeed.upstream.torch import active_modes, has_saved_tensors_hooks, hooks_of, is_in_backward

VALUES = (bool, int, float, str, torch.dtype, torch.device, type(None))
KNOWN_PACKAGES = {"transformers", "kernels", "peft", "bitsandbytes", "torch", "fastfeed", *sys.stdlib_module_names}
KNOWN_HOOKS = {"transformers", "fastfeed"}
SHARDED = "the model is sharded, as by FSDP"
DRAWS_ON_THE_HOST = "a layer draws random numbers on the host, as LayerDrop does"


class NotReplayable(Exception):
    """Its message says why a step has to run eagerly."""


def suits(device: torch.device) -> bool:
    return device.type == "cuda"


def in_call(device: torch.device) -> str | None:
    """Returns what in the state of torch rules out a replay now, if anything."""
    if not suits(device):
        return f"the batch is on {device}, and they need a CUDA GPU"
    if not is_eager():
        return "the model runs under torch.func or a tracer"
    if torch.is_anomaly_enabled():
        return "anomaly detection is on"
    if modes := active_modes():
        return f"a {type(modes[0]).__name__} is looking at each op, and a replay would skip it"
    if has_saved_tensors_hooks() or is_in_backward():
        return "activations are offloaded, or the whole model is inside a checkpoint"
    return None


def key_of(kwargs: dict[str, Any], axes: Axes, call: Call, device: torch.device) -> Hashable:
    """Returns all that a program freezes of a call. That leaves out the sizes along `axes`."""
    if fusion.has_any(kwargs, fusion.CACHES):
        raise NotReplayable("the call brings a key-value cache, as under prefix tuning")
    given = tuple((name, _of_argument(name, value, axes.get(name, ()), device)) for name, value in kwargs.items())
    return given, device, call.boundary, call.takes_stand_in, call.made_up_positions, _switches(device)


def _of_argument(name: str, value: Any, axes: tuple[int, ...], device: torch.device) -> Hashable:
    if type(value) is torch.Tensor and value.device == device:
        return axes, value.shape[len(axes) :], value.dtype, value.requires_grad
    if isinstance(value, VALUES):
        return value
    raise NotReplayable(f"`{name}` is neither a plain value nor a plain tensor on {device}")


def _switches(device: torch.device) -> Hashable:
    """Returns the global settings that choose a kernel or a precision."""
    cuda = torch.backends.cuda
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        cuda.matmul.fp32_precision,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        is_switched_to_torch(),
    )


def in_model(backbone: Any, snapshot: Snapshot, device: torch.device) -> str | None:
    """Returns what in the model rules out any graph, if anything."""
    owner = fusion.model_of(backbone._fusion.owner) or backbone
    if any(_is_sharded(type(module)) for module in owner.modules()):
        return SHARDED
    if device.type == "cuda" and torch.cuda.get_allocator_backend() != "native":  # only it keeps a pool's memory
        return "torch's memory allocator has been replaced"
    for name, module in backbone.named_modules():
        if name and _has_unknown(hooks_of(module), KNOWN_HOOKS):
            return f"`{name}` has a hook, which a replay would skip"
        is_patched = name and ("forward" in vars(module) or _has_unknown(vars(module).values(), KNOWN_PACKAGES))
        if is_patched or type(module).__module__.partition(".")[0] not in KNOWN_PACKAGES:
            return f"`{name or type(module).__name__}` is patched, compiled or your own, and a replay runs no Python"
        if "random" in words_in(module.__class__):  # Python's module or numpy's. `HostDraws` notices torch's
            return DRAWS_ON_THE_HOST
    if _has_unknown(snapshot.code, KNOWN_PACKAGES):
        return "a function that the layers call has been patched, and a replay would skip its Python"
    for tensor in snapshot.tensors:
        is_plain = owns_storage(tensor) and (type(tensor) is torch.nn.Parameter or not tensor.requires_grad)
        if not is_plain or tensor.device != device:
            return f"the model's tensors are not all plain ones on {device}, as under a device map or DataParallel"
    return None


def _is_sharded(kind: type) -> bool:
    return any(base.__module__.startswith("torch.distributed.fsdp") for base in kind.__mro__)


def _has_unknown(values: Iterable[Any], packages: set[str]) -> bool:
    return any(_package_of(each) not in packages for each in values if _is_function(each))


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | torch.nn.Module) and not inspect.isbuiltin(value)


def _package_of(function: Any) -> str:
    """Goes by the function's globals, since a wrapper copies `__module__` from the function that it wraps."""
    if isinstance(function, functools.partial):
        return _package_of(function.func)
    if inspect.isbuiltin(function):
        return "builtins"
    package = getattr(function, "__globals__", {}).get("__name__", type(function).__module__).partition(".")[0]
    is_known_wrapper = package in KNOWN_PACKAGES and hasattr(function, "__wrapped__")
    return _package_of(function.__wrapped__) if is_known_wrapper else package
