"""Before a fused model's forward: decide where its documents part, and refuse a batch that it would get wrong."""

from typing import Any

import torch

from fastfeed import hints
from fastfeed.models.attention import boundaries, varlen
from fastfeed.models.context import context_of, has_position_table
from fastfeed.models.fusion import Call, this_thread, untraced
from fastfeed.models.packing import calls, guard, verdict
from fastfeed.models.traits import Traits

_context_of = untraced(context_of)
_has_position_table = untraced(has_position_table)


def prepare(model: Any, traits: Traits, kwargs: dict[str, Any]) -> Call:
    """Edits `kwargs`."""
    call = Call(model._fusion.owner)
    if calls.is_generation(kwargs):
        return call
    name = calls.name_of_rows(kwargs)
    if name == "input_ids":
        this_thread.embedded = None  # whatever was embedded before, it is not this call's input
    if name is None or not traits.is_causal(model):
        _drop_unread_cache(model, traits, kwargs, call)
        return call

    obstacle, call.boundary = calls.judge(model, kwargs, traits.takes("use_cache"))
    mask = kwargs.get("attention_mask")
    may_look = call.boundary == "restart" and kwargs["position_ids"].is_cpu and not torch.compiler.is_compiling()
    if may_look and not boundaries.starts(kwargs["position_ids"], "restart", mask).any():
        call.boundary = None  # so that an ordinary call needs no probe
    _drop_unread_cache(model, traits, kwargs, call)
    if call.boundary and obstacle is None:
        caches = traits.takes("use_cache") and calls.caches(model, kwargs)
        obstacle, call.takes_stand_in = verdict.of(model, kwargs[name].device, mask is not None, caches)
    _guard(model, kwargs, name, obstacle, call.boundary)

    if obstacle:  # the guard has found one document in each row
        call.boundary = None
    elif call.boundary and varlen.is_flash(model.config) and traits.takes("cu_seq_lens_q"):
        kwargs |= varlen.flash_arguments(kwargs["position_ids"].expand(kwargs[name].shape[:2]))
    elif not call.boundary:
        _take_over_documents(model, traits, kwargs, call, kwargs[name].device)
    return call


def _take_over_documents(model: Any, traits: Traits, kwargs: dict[str, Any], call: Call, device: torch.device) -> None:
    """TRL's collator passes the documents' offsets. sdpa ignores them, and gets a T x T mask from the positions.

    Such a batch is never refused, since a model that fails the probe may keep its documents apart by those offsets.
    """
    if torch.compiler.is_compiling() or not calls.is_masked_by_positions(model, kwargs, traits.takes("use_cache")):
        return
    _, call.takes_stand_in = verdict.of(model, device, False, False)
    if call.takes_stand_in:
        call.boundary = "jump"
        call.may_read_positions = True


def _drop_unread_cache(model: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> None:
    """Training never reads the key-value cache. Evaluation on `labels` alone may carry it to the next call."""
    takes_use_cache = "use_cache" in traits.keywords or (traits.takes_any and traits.is_causal(model))
    if not takes_use_cache or kwargs.get("use_cache") is not None or calls.has_any(kwargs, calls.PASTS):
        return
    is_training = model.training or torch.is_grad_enabled()
    has_targets = calls.has_any(kwargs, calls.TARGETS if is_training else ("shift_labels",))
    if call.boundary:
        is_unread = has_targets or (not torch.compiler.is_compiling() and hints.served(kwargs["position_ids"]))
    else:  # with neither a cache nor a mask, transformers would begin to take jumps in positions for documents
        has_positions = calls.has_any(kwargs, ("position_ids", "decoder_position_ids"))
        is_safe = not has_positions or kwargs.get("attention_mask") is not None
        is_unread = has_targets and is_safe and (traits.parent or traits).has_stock_forward
    if is_unread:
        kwargs["use_cache"] = False


def _guard(model: Any, kwargs: dict[str, Any], name: str, obstacle: str | None, boundary: str | None) -> None:
    inputs = kwargs[name]
    context = _context_of(model)
    if context is not None and inputs.shape[1] <= context:
        context = None
    has_table = context is not None and _has_position_table(model)
    padding = kwargs.get("attention_mask") if boundary else None
    positions = kwargs.get("position_ids")
    tensors = kwargs.get("input_ids"), kwargs.get("labels"), kwargs.get("shift_labels"), positions, padding
    arguments = model._fusion.key, *tensors, inputs.shape[1], obstacle, boundary, context, has_table
    if not torch.compiler.is_compiling():
        guard.check(*arguments)
        if context and has_table and positions is not None and guard.padding_overflows(positions, context):
            kwargs["position_ids"] = positions % context
    elif obstacle or context or (kwargs.get("labels") is not None and (boundary or "shift_labels" in kwargs)):
        kwargs[name] = inputs + guard.traced_check(*arguments, inputs.device)
