"""The private names of transformers that fastfeed uses. tests/upstream/test_transformers.py fails when one moves."""

from typing import Any

import torch

IMPLEMENTATION = "_attn_implementation"  # a config's key into the attention and mask interfaces
EXPERTS_IMPLEMENTATION = "_experts_implementation"  # and its key into the interface for experts
HUB_FUNCTIONS = "_kernel_funcs"  # where a layer keeps the functions that `use_kernels` may replace
HUB_REPOSITORY = "_kernel_repo"  # the `kernels` package sets this on a layer whose forward it has replaced


def implementation_of(config: Any) -> str | None:
    return getattr(config, IMPLEMENTATION, None)


def has_default_gate(experts: Any) -> bool:
    """Returns whether these experts multiply the activation of a row's first half by its second, and do no more."""
    from transformers.integrations.moe import _default_apply_gate

    return getattr(experts._apply_gate, "__func__", None) is _default_apply_gate


def has_assigned_loss(model: Any) -> bool:
    """Returns whether someone has set `model.loss_function`."""
    return "_loss_function" in vars(model)


def hub_functions(module: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns the layer's functions that `use_kernels` may replace. Each is kept as a module."""
    return list(vars(module).get(HUB_FUNCTIONS, {}).values())


def has_hub_function(module: torch.nn.Module) -> bool:
    """Returns whether `use_kernels` has replaced one of the layer's functions."""
    return HUB_FUNCTIONS in module.__dict__ and any("forward" in each.__dict__ for each in hub_functions(module))


def forward_slot(module: torch.nn.Module) -> str:
    """Names the attribute that holds the real forward. A device map wraps `forward`, and moves the original."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def use_one_gpu(arguments: Any) -> None:
    """Keeps Trainer from wrapping the model in DataParallel."""
    arguments._n_gpu = 1


def train_batch_size(trainer: Any) -> int:
    """Returns the batch size that `auto_find_batch_size` lowers."""
    return trainer._train_batch_size


def set_train_batch_size(trainer: Any, size: int) -> None:
    trainer._train_batch_size = size
