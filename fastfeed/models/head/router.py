"""Keeps padding out of a router's loss, in a call that has no attention mask.

A mixture of experts leaves out of that loss what its `attention_mask` hides. So its forward is given a mask, which is
taken away again before the backbone. Padding on the right is seen by no token, and a mask would make attention slower,
or let packed documents see each other.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fastfeed.constants import IGNORE_INDEX
from fastfeed.models.fusion import CACHES, has_any, inside_peft, is_fused, untraced
from fastfeed.models.traits import words_in

ROUTER_LOSS = "load_balancing_loss_func"  # the function by which a model's forward computes that loss
LOSSES = ("loss", "aux_loss")


def has_loss(model: Any, kwargs: dict[str, Any]) -> bool:
    """True if this call of a transformers model computes a router's loss."""
    is_wanted = kwargs.get("output_router_logits")
    if is_wanted is None:
        config = model.config.get_text_config() if model.config.sub_configs else model.config
        is_wanted = getattr(config, "output_router_logits", False)
    return bool(is_wanted) and _can_compute_it(model)


@untraced
def _can_compute_it(model: Any) -> bool:
    classes = [kind for kind in type(model).__mro__ if "forward" in vars(kind)]  # a subclass may call its parent's
    return any(ROUTER_LOSS in words_in(kind) for kind in classes)


def mask_for(kwargs: dict[str, Any]) -> torch.Tensor | None:
    """Marks the call's real tokens, as bool [B, T]. Returns None if it has a mask, or shows no padding.

    Padding is the run of one id that ends a row and is not learnt. That id is the one with the longest such run.
    """
    ids = kwargs.get("input_ids")
    labels = kwargs.get("labels")
    if ids is None or labels is None or ids.shape != labels.shape or has_any(kwargs, ("attention_mask", *CACHES)):
        return None
    is_ignored = labels.to(ids.device) == kwargs.get("ignore_index", IGNORE_INDEX)
    last = ids[:, -1:]
    in_run = (is_ignored & (ids == last)).flip(1).cumprod(1).flip(1).bool()
    longest, row = in_run.sum(1).max(0, keepdim=True)
    shortest = 1 if kwargs.get("shift_labels") is not None else 2  # outside a feed's batch, one token shows nothing
    return ~(in_run & (last == last[row]) & (longest >= shortest))


def never_empty(mask: torch.Tensor) -> torch.Tensor:
    """A router's loss over no token is NaN. So a batch of only filler counts whole, until `zeroed_if_empty`."""
    return mask | ~mask.any()


def zeroed_if_empty(output: Any, mask: torch.Tensor) -> Any:
    for name in LOSSES if isinstance(output, dict) else ():
        if isinstance(loss := output.get(name), torch.Tensor):
            output[name] = loss * mask.any().to(loss.device)
    return output


def remove_mask(kwargs: dict[str, Any]) -> None:
    """Takes the mask out of the arguments of a backbone."""
    if getattr(kwargs.get("attention_mask"), "ndim", None) == 2:
        kwargs["attention_mask"] = None


@contextlib.contextmanager
def without_padding(model: Any) -> Iterator[None]:
    """Does the same by hooks for a model that is not fused, for the length of the block."""
    inner: Any = inside_peft(model)
    mask = None

    @torch.compiler.disable
    def before_model(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal mask
        mask = mask_for(kwargs) if has_loss(inner, kwargs) else None
        return args, kwargs if mask is None else kwargs | {"attention_mask": never_empty(mask)}

    @torch.compiler.disable
    def before_backbone(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if mask is not None:
            remove_mask(kwargs)
        return args, kwargs

    @torch.compiler.disable
    def after_model(_: Any, args: Any, output: Any) -> Any:
        return output if mask is None else zeroed_if_empty(output, mask)

    with contextlib.ExitStack() as hooks:
        if not is_fused(inner) and _can_compute_it(inner):
            hooks.enter_context(model.register_forward_pre_hook(before_model, with_kwargs=True))
            hooks.enter_context(inner.base_model.register_forward_pre_hook(before_backbone, with_kwargs=True))
            hooks.enter_context(model.register_forward_hook(after_model))
        yield
