"""`fuse` and `unfuse` for transformers' causal language models. Each change that `fuse` makes is reversible."""

from typing import Any, TypeVar

import torch

from fastfeed.models import attention, layers
from fastfeed.models.families import family_of
from fastfeed.models.subclass import fused_class, is_fused

Model = TypeVar("Model", bound=torch.nn.Module)


def fuse(model: Model) -> Model:
    """Give a transformers model the fused loss, a one-op GELU and a forward that never waits for the device.

    The model is changed in place and returned; no other model changes. Its arguments, `state_dict`, `generate` and
    `save_pretrained` stay as they were. Given labels, it returns no logits, except in eval mode under `no_grad`;
    `skip_logits=True` or `False` in the call overrides that.
    """
    if (inner := inside_peft(model)) is not model:
        fuse(inner)
        return model
    if is_fused(model):
        return model
    kind: type = type(model)
    family = family_of(kind)
    if "forward" in vars(model):
        raise ValueError(
            f"this {type(model).__name__}'s forward has been replaced, as accelerate's prepare() and device maps do; "
            "call fuse() before them"
        )
    model.__class__ = fused_class(kind)
    attention.add_hooks(model, family.attention)
    layers.swap(model)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place. A model that is not fused is returned as it is."""
    if (inner := inside_peft(model)) is not model:
        unfuse(inner)
    if not is_fused(model):
        return model
    if "_stock_class" not in vars(type(model)):
        raise ValueError(f"this model became a {type(model).__name__} after fuse(); call unfuse() before sharding it")
    model.__class__ = model._stock_class  # type: ignore[assignment]
    attention.remove_hooks(model)
    layers.restore(model)
    return model


def inside_peft(model: Any) -> torch.nn.Module:
    """The transformers model that a PEFT model wraps, or else `model`."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
