"""What calling a torch module runs, besides or in place of its class's forward."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules import module as torch_module

TRANSFORMERS = ("transformers.", "kernels.")  # the second is the package whose decorators its layers wear
LIBRARIES = (*TRANSFORMERS, "torch.nn.")


def hooks_of(module: torch.nn.Module) -> list[Any]:
    kinds = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for kind in kinds for hook in kind.values()]


def remove_pre_hook(module: torch.nn.Module, hook: object) -> None:
    """By identity and not by handle, since a copy or a pickle of a model has its hooks but no handles."""
    for key in [key for key, each in module._forward_pre_hooks.items() if each is hook]:
        del module._forward_pre_hooks[key]
        module._forward_pre_hooks_with_kwargs.pop(key, None)


def has_hub_function(module: torch.nn.Module) -> bool:
    """Whether transformers' `use_kernels` has replaced a function that it calls, which is kept beside the module."""
    return any("forward" in vars(function) for function in vars(module).get("_kernel_funcs", {}).values())


def is_bare(module: Any) -> bool:
    """Whether a call runs the class's forward and nothing else, so that no one can tell if it is left out."""
    return (
        isinstance(module, torch.nn.Module)
        and type(module).__call__ is torch.nn.Module.__call__
        and "forward" not in vars(module)  # as Liger and device maps set it
        and not has_hub_function(module)
        and module._compiled_call_impl is None
        and not hooks_of(module)
        and not torch_module._has_any_global_hook()
    )


def stock_forward(module: torch.nn.Module) -> Callable[..., Any]:
    """That of the module's class, or of the class that it had before it was swapped."""
    forward: Any = type(module).forward
    inner = forward
    while hasattr(inner, "unswapped") and is_written_in(TRANSFORMERS, inner):  # it wraps each new subclass's forward
        inner = inner.__wrapped__
    return inner.unswapped.forward if hasattr(inner, "unswapped") and is_written_in(("fastfeed.",), inner) else forward


def is_written_in(libraries: tuple[str, ...], function: Any) -> bool:
    """`__module__` cannot say, since a wrapper copies that from what it wraps."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith(libraries)
