"""`fuse` and `unfuse`. Each change that `fuse` makes is reversible."""

from typing import Any, TypeVar

import torch

Model = TypeVar("Model", bound=torch.nn.Module)


def fuse(model: Model, *, graphs: bool | None = None) -> Model:
    """Give a transformers model faster layers, a forward that does not synchronize, and the fused loss.

    A classifier or a bare backbone gets the first two. The model is changed in place and returned; no other model
    changes. Its arguments, `state_dict`, `generate` and `save_pretrained` stay as they were. Given labels, a language
    model returns no logits, except in eval mode under `no_grad`; `skip_logits=True` or `False` in the call overrides
    that. `print(model)` shows what was fused and what was not.

    On a CUDA GPU, a training step replays the layers' forward and backward as CUDA graphs, wherever that is faster and
    memory allows. `graphs=False` stops that. `graphs=True` captures them wherever it can, and warns where it cannot.
    For a model that is fused already, the latest call decides.
    """
    from fastfeed.models import subclass  # it imports transformers, which takes seconds

    if graphs not in (None, True, False):
        raise TypeError(f"graphs={graphs!r} is no choice; pass True, False or None")
    inner = inside_peft(model)
    if not is_fused(inner):
        subclass.convert(inner)
    subclass.set_graphs(inner, graphs)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place. A model that was not given to `fuse` is returned as it is."""
    inner = inside_peft(model)
    if is_fused(inner):
        from fastfeed.models import subclass

        subclass.revert(inner)
    return model


def is_fused(model: torch.nn.Module) -> bool:
    return "_fusion" in vars(model)


def inside_peft(model: Any) -> torch.nn.Module:
    """The transformers model that a PEFT model wraps, or else `model`."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model
