"""Before a fused model's forward: refuse a batch that it would get wrong, and plan its attention."""

from typing import Any

import torch

from fastfeed import hints
from fastfeed.backends import loss_backend
from fastfeed.models.attention import varlen
from fastfeed.models.attention.document_mask import Plan
from fastfeed.models.context import context_of, has_position_table
from fastfeed.models.fusion import record, untraced
from fastfeed.models.packing import guard, verdict
from fastfeed.models.traits import Traits

PASTS = ("cache", "past_key_values", "cache_params")
OWN_BOUNDARIES = ("cu_seq_lens_q", "seq_idx")  # a caller who passes one of these has seen to the documents
PACKED_PLANES = 4  # tensors of a packed batch, which share one storage

NO_POSITIONS = (
    "this batch is packed, and reached the model without its position_ids, so its documents would see each other; "
    "call model(**batch), or build the feed with pack=False, as prompt tuning needs"
)
HAS_PAST = (
    "this batch is packed, and a key-value cache, as under prefix tuning, lets its documents see each other; "
    "build the feed with pack=False"
)
HAS_MASK = "this batch is packed, and an attention_mask lets its documents see each other; leave the mask out"
CACHES = "this batch is packed, and a key-value cache lets its documents see each other; pass use_cache=False"

_context_of = untraced(context_of)
_has_position_table = untraced(has_position_table)


def prepare(model: Any, traits: Traits, kwargs: dict[str, Any], has_targets: bool) -> Plan | None:
    """Edits `kwargs`. With no plan, the masks are left to transformers."""
    has_past = _has_any(kwargs, PASTS)
    if has_past and not has_targets and not torch.is_grad_enabled():  # generation
        return None
    implementation = model.config._attn_implementation
    is_known = implementation in ("sdpa", "eager") or varlen.is_flash(model.config)
    # A hook or a foreign forward may add positions of its own, which only transformers' check would find.
    builds_masks = is_known and traits.has_stock_forward and not has_past and not model.base_model._forward_pre_hooks
    has_positions = _has_any(kwargs, ("position_ids", "decoder_position_ids"))
    name = "input_ids" if kwargs.get("input_ids") is not None else "inputs_embeds"

    plan = Plan() if builds_masks and not has_positions else None
    if traits.is_causal(model) and kwargs.get(name) is not None and kwargs[name].ndim == 2 + (name != "input_ids"):
        plan = _plan_causal(model, traits, kwargs, name, builds_masks) or plan
    takes_use_cache = "use_cache" in traits.keywords or (traits.takes_any and traits.is_causal(model))
    if has_targets and traits.has_stock_forward and takes_use_cache and kwargs.get("use_cache") is None:
        # Training never reads the cache. But without one, transformers takes restarting positions for documents.
        is_safe = not has_past and (not has_positions or kwargs.get("attention_mask") is not None)
        kwargs |= {"use_cache": False} if is_safe else {}
    if plan is None:
        record(model, "attention", f"{implementation}, with masks left to transformers, which may wait for the device")
    elif plan.layout is None:
        record(model, "attention", f"{implementation}, with no wait for the device to choose a mask")
    else:
        record(model, "attention", "variable-length flash attention where it is in 16 bits, and else a mask")
    return plan


def _has_any(kwargs: dict[str, Any], names: tuple[str, ...]) -> bool:
    return any(kwargs.get(name) is not None for name in names)


def _plan_causal(model: Any, traits: Traits, kwargs: dict[str, Any], name: str, builds_masks: bool) -> Plan | None:
    """None unless the call has positions that tell its documents apart."""
    shape = kwargs[name].shape[:2]
    device = kwargs[name].device
    positions = kwargs.get("position_ids")
    mask = kwargs.get("attention_mask")
    is_flash = varlen.is_flash(model.config)
    if not torch.compiler.is_compiling() and kwargs.get("use_cache") is None and hints.served(positions):
        kwargs["use_cache"] = False

    has_documents = False
    if _has_any(kwargs, OWN_BOUNDARIES) or (mask is not None and getattr(mask, "ndim", 4) != 2):
        obstacle = None
    elif _has_any(kwargs, PASTS):
        obstacle = HAS_PAST
    elif positions is None:
        obstacle = NO_POSITIONS
    elif mask is not None:
        obstacle = HAS_MASK
    elif positions.ndim != 2:
        obstacle = None
    elif _caches(model, traits, kwargs) and not is_flash:
        obstacle = CACHES
    else:
        obstacle = verdict.obstacle(model, device, builds_masks)
        has_documents = True
    _guard(model, kwargs, name, obstacle, has_documents)

    if positions is None or (has_documents and obstacle):
        return None
    if has_documents and is_flash and traits.takes("cu_seq_lens_q"):
        kwargs |= varlen.flash_arguments(positions.expand(shape))
    if not builds_masks:
        return None
    if has_documents and positions.shape == shape and _takes_varlen(model, positions):
        return Plan(positions, varlen.layout_of(positions))
    return Plan(positions)


def _caches(model: Any, traits: Traits, kwargs: dict[str, Any]) -> bool:
    """Whether the stock model would build a key-value cache."""
    use_cache = kwargs.get("use_cache")
    if use_cache is None:
        use_cache = getattr(model.config, "use_cache", True) and traits.takes("use_cache")
    is_checkpointed = getattr(model.base_model, "gradient_checkpointing", False) and model.training
    return bool(use_cache) and not is_checkpointed


def _guard(model: Any, kwargs: dict[str, Any], name: str, obstacle: str | None, has_documents: bool) -> None:
    key = model._fusion.key
    inputs = kwargs[name]
    positions = kwargs.get("position_ids")
    labels = kwargs.get("labels")
    shift_labels = kwargs.get("shift_labels")
    is_traced = torch.compiler.is_compiling()

    context = _context_of(model)
    if context is not None and inputs.shape[1] <= context:
        context = None
    has_table = context is not None and _has_position_table(model)
    if obstacle or context:
        tokens = [tensor for tensor in (kwargs.get("input_ids"), labels, shift_labels) if tensor is not None]
        arguments = key, tokens, positions, inputs.shape[1], obstacle, has_documents, context, has_table
        if is_traced:
            kwargs[name] = inputs + guard.traced_check(*arguments, inputs.device)
        else:
            guard.check(*arguments)
    if (
        context
        and has_table
        and positions is not None
        and not is_traced
        and guard.padding_overflows(positions, context)
    ):
        kwargs["position_ids"] = positions % context
    if labels is not None and shift_labels is not None:
        kwargs["shift_labels"] = (guard.traced_targets if is_traced else guard.targets)(key, labels, shift_labels)


def _takes_varlen(model: Any, positions: torch.Tensor) -> bool:
    """Only for a feed's own batch: for any other, the number of documents would take a wait."""
    if torch.compiler.is_compiling():  # a trace sees no hint, but it does see that the tensor is part of a block
        is_served = positions.untyped_storage().size() >= PACKED_PLANES * positions.numel() * positions.element_size()
    else:
        served = hints.served(positions)
        is_served = served is not None and served.key == "position_ids" and served.is_intact
    return is_served and _varlen_pays(model, positions)


@untraced
def _varlen_pays(model: Any, positions: torch.Tensor) -> bool:
    device = positions.device
    if not varlen.suits(device) or not torch.backends.cuda.flash_sdp_enabled():
        return False
    if not (torch.is_autocast_enabled(device.type) or model.dtype in (torch.float16, torch.bfloat16)):
        return False
    is_trusted = verdict.takes_stand_in(model, device) and varlen.VARLEN.is_trusted(
        loss_backend("auto", device), device
    )
    return is_trusted and varlen.saves_tiles(positions)
