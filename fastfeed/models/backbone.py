"""A backbone's forward: the stock one, with its masks from attention/masks.py wherever that is exact."""

from typing import Any

import torch
from transformers import PreTrainedModel

from fastfeed import hints
from fastfeed.backends import is_switched_to_torch, loss_backend
from fastfeed.backends.devices import is_capturing
from fastfeed.models.attention import boundaries, buckets, masks, varlen
from fastfeed.models.attention.configs import Renamed
from fastfeed.models.attention.document_mask import Layout
from fastfeed.models.fusion import Call, record, untraced
from fastfeed.models.packing import calls
from fastfeed.models.traits import Traits
from fastfeed.models.views import view
from fastfeed.upstream.transformers import implementation_of

ROWS = {"input_ids", "inputs_embeds"}
PACKED_PLANES = 4  # tensors of a packed batch, which share one storage


def find(model: PreTrainedModel) -> list[Any]:
    """The innermost models in `model` that take tokens: one in most, and two in an encoder-decoder."""
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    innermost = [each for each in models if sum(isinstance(part, PreTrainedModel) for part in each.modules()) == 1]
    return [each for each in innermost if ROWS.intersection(Traits.of(each.__class__).keywords)]


def run(backbone: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> Any:
    config = backbone.config
    implementation = implementation_of(config)
    name = calls.name_of_rows(kwargs)
    plan = _plan(backbone, traits, kwargs, call, name) if name and implementation in traits.with_masks else None
    if not call.is_probe and not calls.is_generation(kwargs):
        record(backbone, "attention", _outcome(implementation, plan))
    if name is None or plan is None:
        return traits.stock.forward(backbone, **kwargs)

    if plan.is_unpadded:
        kwargs["attention_mask"] = masks.all_ones(kwargs[name].shape[:2], kwargs[name].device)
    if not torch.compiler.is_compiling():
        return traits.stock.forward(view(backbone, config=Renamed(config, plan)), **kwargs)

    # Dynamo cannot trace a view. What is changed and changed back within a trace never really is.
    backbone.config = Renamed(config, plan)
    try:
        return traits.stock.forward(backbone, **kwargs)
    finally:
        backbone.config = config


def _plan(backbone: Any, traits: Traits, kwargs: dict[str, Any], call: Call, name: str) -> masks.MaskPlan | None:
    """None leaves the masks to transformers."""
    padding = kwargs.get("attention_mask")
    positions = kwargs.get("position_ids")
    if calls.has_any(kwargs, calls.PASTS) or calls.has_own_mask(kwargs):
        return None
    if positions is None or "position_ids" not in traits.keywords:
        return masks.MaskPlan(backbone, call, padding is None)
    if call.boundary is None or positions.ndim != 2:
        return None if padding is None else masks.MaskPlan(backbone, call, False)
    positions = positions if positions.shape == kwargs[name].shape[:2] else positions.expand(kwargs[name].shape[:2])
    layout = _layout(backbone, positions, call) if call.takes_stand_in and padding is None else None
    return masks.MaskPlan(backbone, call, padding is None, positions, layout)


def counted_positions(backbone: Any, kwargs: dict[str, Any], call: Call) -> torch.Tensor | None:
    """The call's positions, if variable-length attention can take their documents and a hint tells their number."""
    if not (call.boundary and call.takes_stand_in) or kwargs.get("attention_mask") is not None:
        return None
    positions = kwargs.get("position_ids")
    if positions is None or positions.shape != kwargs[calls.name_of_rows(kwargs) or ""].shape[:2]:
        return None
    return positions if _is_as_served(positions) and _has_varlen(backbone, positions.device) else None


def _layout(backbone: Any, positions: torch.Tensor, call: Call) -> Layout | None:
    """How attention runs on each document by itself. None where a T x T mask is the better way."""
    if call.most_documents:
        return varlen.layout_of(positions, call.most_documents)
    if _is_as_served(positions) and _varlen_pays(backbone, positions):
        return varlen.layout_of(positions)
    if call.may_read_positions and not is_capturing(positions.device) and _has_varlen(backbone, positions.device):
        return varlen.layout_if_it_saves_tiles(positions)
    if torch.compiler.is_compiling() or positions.device.type != "cpu" or is_switched_to_torch():
        return None  # the buckets' shapes change with every batch
    return buckets.of(boundaries.lengths(boundaries.starts(positions, call.boundary or "jump")), *positions.shape)


def _is_as_served(positions: torch.Tensor) -> bool:
    """In any other batch, counting the documents would synchronize with the GPU."""
    if torch.compiler.is_compiling():  # a trace sees no hint, but it does see that the tensor is part of a block
        return positions.untyped_storage().size() >= PACKED_PLANES * positions.numel() * positions.element_size()
    return hints.of_positions(positions) is not None


@untraced
def _varlen_pays(backbone: Any, positions: torch.Tensor) -> bool:
    return _has_varlen(backbone, positions.device) and varlen.saves_tiles(positions)


def _has_varlen(backbone: Any, device: torch.device) -> bool:
    return varlen.has_flash(backbone.dtype, device) and varlen.VARLEN.is_trusted(loss_backend("auto", device), device)


def _outcome(implementation: str | None, plan: masks.MaskPlan | None) -> str:
    if plan is None:
        return f"{implementation}, with masks left to transformers, which may wait for the device"
    if plan.layout is None:
        return f"{implementation}, with no wait for the device to choose a mask"
    if isinstance(plan.layout, buckets.Buckets):
        return "sdpa on each packed document, with those of about one length together"
    return "variable-length flash attention where it is in 16 bits, and else a mask"
