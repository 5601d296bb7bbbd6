"""Decides whether a call of a fused model keeps packed documents apart.

The call's arguments decide part of that. The rest depends on the model, which is probed once for each kind of call.
"""

from typing import Any, NamedTuple

import torch

from fastfeed.backends import toolchain
from fastfeed.backends.devices import is_capturing
from fastfeed.models import backbone, fusion
from fastfeed.models.attention import varlen
from fastfeed.models.attention.documents import Boundary
from fastfeed.models.fusion import Call, has_any, untraced
from fastfeed.models.packing import probe
from fastfeed.models.traits import Traits
from fastfeed.upstream.transformers import implementation_of

OWN_BOUNDARIES = ("cu_seq_lens_q", "seq_idx")  # a caller who passes one of these keeps the documents apart itself

NO_POSITIONS = (
    "this batch is packed, and reached the model without its position_ids, so its documents would see each other; "
    "call model(**batch), or build the feed with pack=False, as prompt tuning needs"
)
BRINGS_CACHE = (
    "this batch is packed, and a key-value cache, as under prefix tuning, lets its documents see each other; "
    "build the feed with pack=False"
)
HAS_MASK = "this batch is packed, and an attention_mask lets its documents see each other; leave the mask out"
BUILDS_CACHE = "this batch is packed, and a key-value cache lets its documents see each other; pass use_cache=False"


class Verdict(NamedTuple):
    fault: str | None  # what the probe found wrong
    takes_stand_in: bool  # whether the mask goes to our attention function and nowhere else


def of_arguments(model: Any, kwargs: dict[str, Any], takes_use_cache: bool) -> tuple[str | None, Boundary | None]:
    """Returns the error to raise should the batch be packed, and how the positions mark documents, if they do."""
    positions = kwargs.get("position_ids")
    mask = kwargs.get("attention_mask")
    if fusion.has_own_mask(kwargs) or (has_any(kwargs, OWN_BOUNDARIES) and positions is not None):
        return None, None
    if has_any(kwargs, fusion.CACHES):
        return BRINGS_CACHE, None
    if positions is None:
        return NO_POSITIONS, None
    if positions.ndim != 2 or (mask is not None and mask.shape[1] != positions.shape[1]):
        return None if mask is None else HAS_MASK, None
    if mask is not None and varlen.is_flash(model.config):
        return HAS_MASK, "restart"
    only_restarts_count = mask is not None or (takes_use_cache and builds_cache(model, kwargs))
    return too_long(model.config, positions.shape[1]), "restart" if only_restarts_count else "jump"


def is_masked_by_positions(model: Any, kwargs: dict[str, Any], takes_use_cache: bool) -> bool:
    """True if the call brings boundaries of its own, which sdpa ignores in favour of the jumps in the positions."""
    if not has_any(kwargs, OWN_BOUNDARIES) or implementation_of(model.config) != "sdpa":
        return False
    others = {name: value for name, value in kwargs.items() if name not in OWN_BOUNDARIES}
    return of_arguments(model, others, takes_use_cache) == (None, "jump")


def too_long(config: Any, length: int) -> str | None:
    """Returns the error for packed rows so long that documents affect each other, which no probe is long enough for.

    Llama 4 scales its attention by a token's place in the row. Phi-3 changes the rotary embeddings of the whole batch
    once any position, even the padding's, passes its original context.
    """
    config = config.get_text_config(decoder=True) if getattr(config, "sub_configs", None) else config
    if getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale:
        return (
            f"this model scales attention by a token's place in the row; pack rows under seq_len={config.floor_scale}"
        )
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and length > (context := rope["original_max_position_embeddings"]):
        return (
            f"this model changes the rotary embeddings of every packed document once a position passes {context}; "
            f"pass seq_len={context}, or pack=False"
        )
    return None


def builds_cache(model: Any, kwargs: dict[str, Any]) -> bool:
    """True if the unmodified model would build a key-value cache, and would therefore look for no documents."""
    use_cache = kwargs.get("use_cache")
    if use_cache is None:
        use_cache = getattr(model.config, "use_cache", True)
    is_checkpointed = getattr(model.base_model, "gradient_checkpointing", False) and model.training
    return bool(use_cache) and not (is_checkpointed and torch.is_grad_enabled()) and not varlen.is_flash(model.config)


@untraced
def of_model(model: Any, device: torch.device, has_mask: bool, caches: bool) -> tuple[str | None, bool]:
    """Returns the error to raise should such a call be packed, and whether its layers may get a `DocumentMask`."""
    verdict = _remembered(model, device, False, False)
    if fault := probe.adapter_fault(fusion.model_of(model._fusion.owner) or model) or verdict.fault:
        return probe.refusal(model, fault), False
    if has_mask or caches:
        verdict = _remembered(model, device, has_mask, caches)
    return verdict.fault and (HAS_MASK if has_mask else BUILDS_CACHE), verdict.takes_stand_in


def _remembered(model: Any, device: torch.device, has_mask: bool, caches: bool) -> Verdict:
    verdicts = model._fusion.verdicts
    key = implementation_of(model.config), has_mask, caches, backbone.has_causal_layer(model)
    if key not in verdicts:
        if device.type == "meta" or is_capturing(device):  # the probe could read no value
            return Verdict(None, takes_stand_in=False)
        verdicts[key] = judge(model, device, has_mask, caches)
    return verdicts[key]


def judge(model: Any, device: torch.device, has_mask: bool, caches: bool) -> Verdict:
    """Probes the model with a `DocumentMask` if it could take one, and else with T x T masks."""
    traits = Traits.of(model._unmodified_class)
    boundary: Boundary = "restart" if has_mask or caches else "jump"

    def fault(call: Call, with_labels: bool = False) -> str | None:
        def run(**rows: Any) -> torch.Tensor:
            call.boundary = boundary if "position_ids" in rows else None
            if has_mask and call.boundary:
                rows["attention_mask"] = torch.ones_like(rows["input_ids"])
            if with_labels:
                rows["labels"] = rows["input_ids"]
            arguments = probe.arguments(traits.unmodified.forward, model.config, rows | {"use_cache": caches})
            if model._fusion.is_backbone and traits.has_transformers_forward:
                return backbone.run(model, traits, arguments, call)[0]
            output = traits.unmodified.forward(model, **arguments)
            if model._fusion.is_backbone:
                return output[0]
            return output["logits"] if isinstance(output, dict) else output.logits

        call.is_probe = True
        call.skip_logits = False
        try:
            with fusion.inside(call):
                return probe.fault(model, run, device)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or "same device" in str(error):  # not a matter of packing
                raise
            if not (with_labels or traits.has_transformers_forward):  # a user's forward may work only with labels
                return fault(call, with_labels=True)
            return f"could not be tried on packed rows ({toolchain.describe(error)})"

    call = Call(model._fusion.owner, takes_stand_in=True)
    if implementation_of(model.config) == "sdpa" and not has_mask and fault(call) is None:
        return Verdict(None, takes_stand_in=not call.unknown_mask_uses)
    return Verdict(fault(Call(model._fusion.owner)), takes_stand_in=False)
