"""What keeps a step from being replayed. A replay runs no Python, so only the libraries' own code is captured."""

import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch

from fastfeed.models import fusion
from fastfeed.models.graphs.snapshot import Snapshot, has_own_memory
from fastfeed.models.modules import words_in
from fastfeed.models.ops.running import is_eager
from fastfeed.upstream.torch import active_modes, global_hooks, has_saved_tensors_hooks, hooks_of, is_in_backward

KNOWN_PACKAGES = {"transformers", "kernels", "peft", "bitsandbytes", "torch", "fastfeed", *sys.stdlib_module_names}
KNOWN_HOOKS = {"transformers", "fastfeed"}
TORCHS_ALLOCATORS = ("native", "cudaMallocAsync")  # another reports no memory
SHARDED = "the model is sharded, as by FSDP"
DRAWS_ON_THE_HOST = "a layer draws random numbers on the host, as LayerDrop does"


class NotReplayable(Exception):
    """The cause of an eager step. It lasts, and gets a warning, once it has stopped `patience` of the latest steps."""

    def __init__(self, cause: str, patience: int = 1) -> None:
        super().__init__(cause)
        self.patience = patience


def suits(device: torch.device) -> bool:
    return device.type == "cuda"


def in_call(device: torch.device) -> str | None:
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


def in_model(backbone: Any, snapshot: Snapshot, device: torch.device) -> str | None:
    owner = fusion.model_of(backbone._fusion.owner) or backbone
    if any(_is_sharded(type(module)) for module in owner.modules()):
        return SHARDED
    if device.type == "cuda" and torch.cuda.get_allocator_backend() not in TORCHS_ALLOCATORS:
        return "torch's memory allocator has been replaced"
    if _has_unknown(global_hooks(), KNOWN_HOOKS):
        return "a hook is registered for every module, and a replay would skip it"
    for name, module in backbone.named_modules():
        if name and _has_unknown(hooks_of(module), KNOWN_HOOKS):
            return f"`{name}` has a hook, which a replay would skip"
        if name and ("forward" in vars(module) or _has_unknown(vars(module).values(), KNOWN_PACKAGES)):
            return f"`{name}` has been patched or compiled"
        if type(module).__module__.partition(".")[0] not in KNOWN_PACKAGES:
            return (
                f"a {type(module).__name__} is not from transformers, peft or torch, and a replay would skip its Python"
            )
        if "random" in words_in(module.__class__):  # Python's module or numpy's. `check` notices torch's own draws
            return DRAWS_ON_THE_HOST
    if _has_unknown(snapshot.code, KNOWN_PACKAGES):
        return "a function that the layers call has been patched, and a replay would skip its Python"
    for tensor in snapshot.tensors:
        if not has_own_memory(tensor) or (tensor.requires_grad and type(tensor) is not torch.nn.Parameter):
            return "the model's weights are not all plain parameters, as under DataParallel or functional_call"
        if tensor.device != device:
            return f"the model has a tensor on {tensor.device}, and the batch is on {device}"
    return None


def _is_sharded(kind: type) -> bool:
    return any(base.__module__.startswith("torch.distributed.fsdp") for base in kind.__mro__)


def _has_unknown(values: Iterable[Any], packages: set[str]) -> bool:
    return any(_package_of(each) not in packages for each in values if _is_function(each))


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | torch.nn.Module) and not inspect.isbuiltin(value)


def _package_of(function: Any) -> str:
    """`__module__` cannot say, since a wrapper copies that from what it wraps."""
    if isinstance(function, functools.partial):
        return _package_of(function.func)
    if inspect.isbuiltin(function):
        return "builtins"
    package = getattr(function, "__globals__", {}).get("__name__", type(function).__module__).partition(".")[0]
    is_known_wrapper = package in KNOWN_PACKAGES and hasattr(function, "__wrapped__")
    return _package_of(function.__wrapped__) if is_known_wrapper else package
