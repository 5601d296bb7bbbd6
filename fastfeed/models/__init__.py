"""`fuse` and `unfuse`, for transformers' models. The backbone gains layers and attention, and the head the loss."""

from typing import TypeVar

import torch

# Importing these modules registers their fast paths, which `fastfeed doctor` checks.
from fastfeed.models.attention import varlen  # noqa: F401
from fastfeed.models.fusion import inside_peft, is_fused
from fastfeed.models.head import targets  # noqa: F401
from fastfeed.models.linear import function  # noqa: F401
from fastfeed.models.ops import convolution, experts, gate, norm, rotary  # noqa: F401

__all__ = ["fuse", "inside_peft", "is_fused", "unfuse"]

Model = TypeVar("Model", bound=torch.nn.Module)


def fuse(model: Model, *, graphs: bool | None = None, fp8: bool = False) -> Model:
    """Give a transformers model faster layers, a forward that does not synchronize, and the fused loss.

    A classifier or a bare backbone gets the first two. The model is changed in place and returned; no other model
    changes. Its arguments, `state_dict`, `generate` and `save_pretrained` stay as they were. Given labels, a language
    model returns no logits, except in eval mode under `no_grad`; `skip_logits=True` or `False` in the call overrides
    that. `print(model)` shows what was fused and what was not.

    On a CUDA GPU, a training step replays the layers' forward and backward as CUDA graphs, wherever that is faster and
    memory allows. `graphs=False` stops that. `graphs=True` captures them wherever it can, and warns where it cannot.

    `fp8=True` runs the frozen matmuls of a LoRA model in fp8, which is faster and less exact. It needs a GPU of compute
    capability 8.9 or more. For a model that is fused already, the latest call decides.
    """
    from fastfeed.models import subclass  # it imports transformers, which takes seconds

    if graphs not in (None, True, False):
        raise TypeError(f"fuse() got graphs={graphs!r}; pass True, False or None")
    if fp8 not in (True, False):
        raise TypeError(f"fuse() got fp8={fp8!r}; pass True or False")
    inner = inside_peft(model)
    if fp8:
        subclass.check_fp8(inner)
    if not is_fused(inner):
        subclass.convert(inner)
    subclass.configure(inner, graphs, fp8)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place. A model that was not given to `fuse` is returned as it is."""
    inner = inside_peft(model)
    if is_fused(inner):
        from fastfeed.models import subclass

        subclass.revert(inner)
    return model
