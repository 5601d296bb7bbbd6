"""Whether a call's arguments would keep packed documents apart, in a model that can."""

from typing import Any, NamedTuple

from fastfeed.models.attention import varlen
from fastfeed.models.packing import guard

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
    has_documents: bool  # whether restarting positions are meant to part documents


def has_any(kwargs: dict[str, Any], names: tuple[str, ...]) -> bool:
    return any(kwargs.get(name) is not None for name in names)


def judge(model: Any, kwargs: dict[str, Any], takes_use_cache: bool = True) -> Judgement:
    positions = kwargs.get("position_ids")
    mask = kwargs.get("attention_mask")
    has_own_boundaries = has_any(kwargs, OWN_BOUNDARIES) and positions is not None
    if has_own_boundaries or (mask is not None and getattr(mask, "ndim", 4) != 2):
        return Judgement(None, False)
    if has_any(kwargs, PASTS):
        return Judgement(HAS_PAST, False)
    if positions is None:
        return Judgement(NO_POSITIONS, False)
    if mask is not None:
        return Judgement(HAS_MASK, False)
    if positions.ndim != 2:
        return Judgement(None, False)
    if takes_use_cache and _caches(model, kwargs) and not varlen.is_flash(model.config):
        return Judgement(CACHES, False)
    return Judgement(too_long(model.config, positions.shape[1]), True)


def too_long(config: Any, length: int) -> str | None:
    """Llama 4 sharpens attention by a token's place in the row. It starts further in than any probe reaches."""
    if getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale:
        return (
            f"this model scales attention by a token's place in the row; pack rows under seq_len={config.floor_scale}"
        )
    return None


def _caches(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the stock model would build a key-value cache."""
    use_cache = kwargs.get("use_cache")
    if use_cache is None:
        use_cache = getattr(model.config, "use_cache", True)
    is_checkpointed = getattr(model.base_model, "gradient_checkpointing", False) and model.training
    return bool(use_cache) and not is_checkpointed


def check_stock(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Refuse a feed's packed batch that a stock forward would mix. Returns whether the call parts documents."""
    obstacle, has_documents = judge(model, kwargs)
    if has_documents and varlen.is_flash(model.config) and len(kwargs["position_ids"]) > 1:
        obstacle = NO_OFFSETS
    if obstacle and guard.is_packed([*args[:1], *kwargs.values()]):
        raise ValueError(obstacle)
    return has_documents
