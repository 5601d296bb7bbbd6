"""`fuse` and `unfuse` for transformers' language models. Each change that `fuse` makes is reversible."""

from typing import Any, TypeVar

import torch

# So that `fastfeed doctor` finds their fast paths.
from fastfeed.models.attention import varlen  # noqa: F401
from fastfeed.models.ops import gate, norm, rotary  # noqa: F401

Model = TypeVar("Model", bound=torch.nn.Module)


def fuse(model: Model) -> Model:
    """Give a transformers language model the fused loss, and a forward that does not wait for the device.

    The model is changed in place and returned; no other model changes. Its arguments, `state_dict`, `generate` and
    `save_pretrained` stay as they were. Given labels, it returns no logits, except in eval mode under `no_grad`;
    `skip_logits=True` or `False` in the call overrides that. `print(model)` shows what was fused and what was not.
    """
    from fastfeed.models import subclass  # it imports transformers, which takes seconds

    inner = inside_peft(model)
    if not is_fused(inner):
        subclass.convert(inner)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place. A model that is not fused is returned as it is."""
    inner = inside_peft(model)
    if is_fused(inner):
        from fastfeed.models import subclass

        subclass.revert(inner)
    return model


def is_fused(model: torch.nn.Module) -> bool:
    return hasattr(type(model), "_stock_class")


def inside_peft(model: Any) -> torch.nn.Module:
    """The transformers model that a PEFT model wraps, or else `model`."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
