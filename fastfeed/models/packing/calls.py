"""What a call's arguments say: above all, whether they keep packed documents apart, in a model that can."""

from typing import Any, NamedTuple

import torch

from fastfeed.constants import IGNORE_INDEX
from fastfeed.models.attention import varlen
from fastfeed.models.attention.boundaries import Boundary
from fastfeed.models.packing import guard
from fastfeed.upstream.transformers import implementation_of

TARGETS = ("labels", "shift_labels")
PASTS = ("cache", "past_key_values", "cache_params")
OWN_BOUNDARIES = ("cu_seq_lens_q", "seq_idx")  # a caller who passes one of these has seen to the documents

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
NO_OFFSETS = (
    "this batch is packed, and flash attention finds documents only in a batch of one row; "
    "pass the whole batch to the model, or pass pack=False"
)


class Judgement(NamedTuple):
    obstacle: str | None  # the error, should the batch be packed
    boundary: Boundary | None  # None if the positions are not meant to part documents


def has_any(kwargs: dict[str, Any], names: tuple[str, ...]) -> bool:
    return any(kwargs.get(name) is not None for name in names)


def is_generation(kwargs: dict[str, Any]) -> bool:
    return not torch.is_grad_enabled() and has_any(kwargs, PASTS) and not has_any(kwargs, TARGETS)


def has_own_mask(kwargs: dict[str, Any]) -> bool:
    """Whether the attention mask says more than where the padding is."""
    mask = kwargs.get("attention_mask")
    return mask is not None and getattr(mask, "ndim", 4) != 2


def name_of_rows(kwargs: dict[str, Any]) -> str | None:
    """The argument that holds the call's rows of tokens, if one does."""
    name = "input_ids" if kwargs.get("input_ids") is not None else "inputs_embeds"
    return name if getattr(kwargs.get(name), "ndim", None) == (2 if name == "input_ids" else 3) else None


def ignore_index(kwargs: dict[str, Any]) -> int:
    return kwargs.get("ignore_index", IGNORE_INDEX)


def judge(model: Any, kwargs: dict[str, Any], takes_use_cache: bool = True) -> Judgement:
    positions = kwargs.get("position_ids")
    mask = kwargs.get("attention_mask")
    if has_own_mask(kwargs) or (has_any(kwargs, OWN_BOUNDARIES) and positions is not None):
        return Judgement(None, None)
    if has_any(kwargs, PASTS):
        return Judgement(HAS_PAST, None)
    if positions is None:
        return Judgement(NO_POSITIONS, None)
    if positions.ndim != 2 or (mask is not None and mask.shape[1] != positions.shape[1]):
        return Judgement(None if mask is None else HAS_MASK, None)
    if mask is not None and varlen.is_flash(model.config):
        return Judgement(HAS_MASK, "restart")
    obstacle = too_long(model.config, positions.shape[1])
    return Judgement(obstacle, "restart" if mask is not None or (takes_use_cache and caches(model, kwargs)) else "jump")


def is_masked_by_positions(model: Any, kwargs: dict[str, Any], takes_use_cache: bool) -> bool:
    """Whether a call with boundaries of its own would, without them, have sdpa part its documents at each jump."""
    if not has_any(kwargs, OWN_BOUNDARIES) or implementation_of(model.config) != "sdpa":
        return False
    others = {name: value for name, value in kwargs.items() if name not in OWN_BOUNDARIES}
    return judge(model, others, takes_use_cache) == (None, "jump")


def too_long(config: Any, length: int) -> str | None:
    """Llama 4 sharpens attention by a token's place in the row. It starts further in than any probe reaches."""
    if getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale:
        return (
            f"this model scales attention by a token's place in the row; pack rows under seq_len={config.floor_scale}"
        )
    return None


def caches(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the stock model would build a key-value cache, and therefore look for no documents."""
    use_cache = kwargs.get("use_cache")
    if use_cache is None:
        use_cache = getattr(model.config, "use_cache", True)
    is_checkpointed = getattr(model.base_model, "gradient_checkpointing", False) and model.training
    return bool(use_cache) and not (is_checkpointed and torch.is_grad_enabled()) and not varlen.is_flash(model.config)


def check_stock(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Refuse a feed's packed batch that a model which is not fused would mix."""
    obstacle, boundary = judge(model, kwargs)
    if boundary == "restart":
        obstacle = CACHES if kwargs.get("attention_mask") is None else HAS_MASK
    elif boundary and varlen.is_flash(model.config) and len(kwargs["position_ids"]) > 1:
        obstacle = NO_OFFSETS
    if obstacle and guard.is_packed([*args[:1], *kwargs.values()]):
        raise ValueError(obstacle)
