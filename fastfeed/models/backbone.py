"""Runs a backbone's unmodified forward, with masks that keep packed documents apart and never synchronize.

`mask` is fastfeed's function in transformers' mask interface. The model still chooses each layer's pattern, so sliding
windows and the like stay as they were.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from fastfeed import hints
from fastfeed.backends import is_switched_to_torch, loss_backend
from fastfeed.backends.devices import is_capturing
from fastfeed.models import fusion
from fastfeed.models.attention import documents, varlen
from fastfeed.models.attention.function import NAME, DocumentLayout, DocumentMask, Renamed
from fastfeed.models.fusion import Call, record, untraced
from fastfeed.models.rebinding import rebound
from fastfeed.models.stand_in import StandIn, view
from fastfeed.models.traits import RECURRENT_MASK, Traits, words_in
from fastfeed.upstream.transformers import implementation_of

INPUTS = {"input_ids", "inputs_embeds", fusion.AUDIO}
WRAPPERS_MASKS = "create_masks_for_generate"  # with which a vision-language model makes its backbone's masks
PLAIN_MASK_ARGUMENTS = {"config", "inputs_embeds", "attention_mask", "position_ids"}
PACKED_PLANES = 4  # a packed batch has this many tensors, which share one storage
IGNORES_DOCUMENTS = "a recurrent layer that is patched or of an unknown kind cannot take packed rows; pass pack=False"
NO_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class MaskPlan(NamedTuple):
    """What `mask` needs to know about one call of a backbone."""

    backbone: torch.nn.Module
    call: Call
    is_unpadded: bool  # whether the caller passed no attention mask, so that `run` made up one of ones
    positions: torch.Tensor | None = None  # [B, T], if they mark documents
    layout: DocumentLayout | None = None


class RecurrentMask(StandIn):
    """Stands for the recurrent layers' padding mask in a packed batch, and tells them where the documents start.

    As an argument of each layer, it reaches a checkpoint's second forward too. Code that would ignore the documents
    cannot use it.
    """

    def __init__(self, padding: torch.Tensor | None, starts: torch.Tensor) -> None:
        """starts: bool [B, T], which marks the first token of each document but a row's first."""
        self.shape, self.dtype, self.device = starts.shape, torch.bool, starts.device
        self.padding = padding
        self.starts = starts
        columns = torch.arange(starts.shape[1], dtype=torch.int32, device=starts.device)
        self.places = columns - (columns * starts).cummax(1).values  # of each token in its document

    def value(self) -> torch.Tensor:
        raise ValueError(IGNORES_DOCUMENTS)


def find(model: PreTrainedModel) -> list[Any]:
    """Returns the innermost models in `model` that take tokens or audio. An encoder-decoder has two."""
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    innermost = [each for each in models if sum(isinstance(part, PreTrainedModel) for part in each.modules()) == 1]
    return [each for each in innermost if INPUTS.intersection(Traits.of(each.__class__).keywords)]


def run(backbone: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> Any:
    config = backbone.config
    implementation = implementation_of(config)
    name = fusion.input_name(kwargs)
    plan = _plan(backbone, traits, kwargs, call, name) if name and implementation in traits.with_masks else None
    if not call.is_probe and not fusion.is_generation(kwargs):
        record(backbone, "attention", _outcome(implementation, plan))
    if name is None or plan is None:
        return traits.unmodified.forward(backbone, **kwargs)

    if plan.is_unpadded:  # without a mask, transformers would sync to look for documents. This one hides nothing
        rows = kwargs[name]
        kwargs["attention_mask"] = torch.ones((), dtype=torch.bool, device=rows.device).expand(rows.shape[:2])
    if traits.is_hybrid and (plan.positions is not None or not torch.compiler.is_compiling()):
        return _run_hybrid(traits, kwargs, plan)
    if not torch.compiler.is_compiling():
        return traits.unmodified.forward(view(backbone, config=Renamed(config, plan)), **kwargs)

    # Dynamo cannot trace a view. Changing the model is safe here, since Dynamo records no net mutation.
    backbone.config = Renamed(config, plan)
    try:
        return traits.unmodified.forward(backbone, **kwargs)
    finally:
        backbone.config = config


@torch.compiler.disable
def _run_hybrid(traits: Traits, kwargs: dict[str, Any], plan: MaskPlan) -> Any:
    """Also makes the recurrent layers' mask, which is outside the mask interface, and for which transformers syncs."""
    padding = None if plan.is_unpadded else kwargs["attention_mask"]
    mask = padding
    if plan.positions is not None and plan.call.boundary:
        starts = documents.starts(plan.positions, plan.call.boundary, padding)
        if (numbers := kwargs.get("seq_idx")) is not None:
            starts |= F.pad(numbers.diff() != 0, (1, 0))
        if (offsets := kwargs.get("cu_seq_lens_q")) is not None:
            marks = starts.new_zeros(starts.numel() + 1).index_fill_(0, offsets.long(), True)
            starts[:, 1:] |= marks[:-1].view_as(starts)[:, 1:]
        mask = RecurrentMask(padding, starts)
    forward = rebound(traits.unmodified.forward, {RECURRENT_MASK: lambda *_, **__: mask})
    return forward(view(plan.backbone, config=Renamed(plan.backbone.config, plan)), **kwargs)


def with_real_config(method: Any) -> Any:
    """Wraps a method of a backbone, so that it does not see the config that `run` has renamed."""

    @functools.wraps(method)
    def wrapped(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = self.config
        if not isinstance(config, Renamed):
            return method(self, *args, **kwargs)
        self.config = config.real_config
        try:
            return method(self, *args, **kwargs)
        finally:
            self.config = config

    return wrapped


def is_wrapper(module: Any) -> bool:
    """True for a model that makes the masks of the one fused backbone in it, as a vision-language model may."""
    if (
        not isinstance(module, PreTrainedModel)
        or fusion.is_fused(module)
        or WRAPPERS_MASKS not in words_in(module.__class__)
    ):
        return False
    inner = [each for each in find(module) if each.config is module.config.get_text_config() and fusion.is_fused(each)]
    return len(inner) == 1 and has_causal_layer(inner[0]) and not Traits.of(inner[0].__class__).is_hybrid


def run_wrapper(forward: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Leaves masks with no image in them to the backbone. A compiled call cannot, and must give the same result."""
    call = fusion.this_thread.call
    if call and call.boundary != "restart" and not torch.compiler.is_compiling():
        call.made_up_positions = not args and kwargs.get("position_ids") is None
        forward = rebound(forward, {WRAPPERS_MASKS: _only_padding})
    return forward(model, *args, **kwargs)


def _only_padding(theirs: Any, *args: Any, **arguments: Any) -> Any:
    is_plain = not args and all(value is None or name in PLAIN_MASK_ARGUMENTS for name, value in arguments.items())
    return arguments.get("attention_mask") if is_plain else theirs(*args, **arguments)


def _plan(backbone: Any, traits: Traits, kwargs: dict[str, Any], call: Call, name: str) -> MaskPlan | None:
    """Returns None where the masks have to be left to transformers."""
    padding = kwargs.get("attention_mask")
    positions = kwargs.get("position_ids")
    if fusion.has_any(kwargs, fusion.CACHES) or fusion.has_own_mask(kwargs):
        return None
    if positions is None or call.made_up_positions or "position_ids" not in traits.keywords:
        return MaskPlan(backbone, call, padding is None)
    if call.boundary is None or positions.ndim != 2:
        return None if padding is None else MaskPlan(backbone, call, False)
    positions = positions if positions.shape == kwargs[name].shape[:2] else positions.expand(kwargs[name].shape[:2])
    layout = _layout(backbone, positions, call) if call.takes_stand_in and padding is None else None
    return MaskPlan(backbone, call, padding is None, positions, layout)


def counted_positions(backbone: Any, kwargs: dict[str, Any], call: Call) -> torch.Tensor | None:
    """Returns the call's positions, if variable-length attention can take their documents and a hint counts them."""
    if not (call.boundary and call.takes_stand_in) or kwargs.get("attention_mask") is not None:
        return None
    positions = kwargs.get("position_ids")
    if positions is None or positions.shape != kwargs[fusion.input_name(kwargs) or ""].shape[:2]:
        return None
    return positions if _is_as_served(positions) and _has_varlen(backbone, positions.device) else None


def _layout(backbone: Any, positions: torch.Tensor, call: Call) -> DocumentLayout | None:
    """Chooses how attention runs on each document by itself. Returns None where a T x T mask is the better way."""
    if call.most_documents:
        return varlen.layout_of(positions, call.most_documents)
    if _is_as_served(positions) and _varlen_pays(backbone, positions):
        return varlen.layout_of(positions)
    if call.may_read_positions and not is_capturing(positions.device) and _has_varlen(backbone, positions.device):
        return varlen.layout_if_it_saves_tiles(positions)
    if torch.compiler.is_compiling() or positions.device.type != "cpu" or is_switched_to_torch():
        return None  # the buckets' shapes change with every batch
    lengths = documents.lengths(documents.starts(positions, call.boundary or "jump"))
    return documents.buckets_of(lengths, *positions.shape)


def _is_as_served(positions: torch.Tensor) -> bool:
    """True for a feed's own positions. In any other batch, counting the documents would synchronize with the GPU."""
    if torch.compiler.is_compiling():  # a trace sees no hint, but it does see that the tensor is part of a block
        return positions.untyped_storage().size() >= PACKED_PLANES * positions.numel() * positions.element_size()
    return hints.of_positions(positions) is not None


@untraced
def _varlen_pays(backbone: Any, positions: torch.Tensor) -> bool:
    return _has_varlen(backbone, positions.device) and varlen.saves_tiles(positions)


def _has_varlen(backbone: Any, device: torch.device) -> bool:
    return varlen.has_flash(backbone.dtype, device) and varlen.VARLEN.is_trusted(loss_backend("auto", device), device)


def _outcome(implementation: str | None, plan: MaskPlan | None) -> str:
    if plan is None:
        return f"{implementation}, with masks left to transformers, which may synchronize"
    if plan.layout is None:
        return f"{implementation}, with no sync to choose a mask"
    if isinstance(plan.layout, documents.Buckets):
        return "sdpa on each packed document, with those of about one length together"
    return "variable-length flash attention where it is in 16 bits, and else a mask"


def mask(config: Any, **arguments: Any) -> Any:
    """Returns a tensor, a `DocumentMask`, or None where sdpa needs no mask. `config` is a `Renamed`."""
    plan = config.mask_plan
    arguments["config"] = config.real_config
    padding = arguments.get("attention_mask")
    if plan.is_unpadded and padding is not None and padding.stride(-1) == 0:
        padding = arguments["attention_mask"] = None
    is_causal = "allow_is_bidirectional_skip" not in arguments
    if not is_causal:
        plan = MaskPlan(plan.backbone, plan.call, plan.is_unpadded)

    if implementation_of(config.real_config) == "eager":
        return _additive(arguments, plan)
    if plan.positions is None and padding is None and _is_skipped_in_capture(arguments):
        return None
    if plan.positions is None:
        may_read = padding is None or padding.device.type == "cpu"  # transformers reads it, to skip the mask
        if is_causal and not (may_read or torch.compiler.is_compiling()):
            may_read = not has_causal_layer(plan.backbone)  # a bidirectional decoder relies on that skip
        return ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](**arguments | ({} if may_read else NO_SKIP))
    is_plain = padding is None and arguments.get("allow_is_causal_skip") and not _is_chunked(arguments)
    if is_plain and plan.call.takes_stand_in and (plan.layout is not None or plan.call.is_probe):
        return DocumentMask(plan.call, plan.layout, arguments, lambda: _dense(arguments, plan))
    return _dense(arguments, plan)


def _is_skipped_in_capture(arguments: dict[str, Any]) -> bool:
    """True in a capture, for a mask that an eager run would leave out.

    transformers 5.17 would build it, which rules out flash attention.
    """
    if torch.compiler.is_compiling() or not is_capturing(torch.device(arguments["device"])):
        return False
    length = arguments["kv_length"]
    is_causal = arguments.get("allow_is_causal_skip") and arguments["q_length"] == length
    has_no_window = length < (arguments.get("local_size") or length + 1)
    return has_no_window and bool(is_causal or arguments.get("allow_is_bidirectional_skip"))


def has_causal_layer(model: torch.nn.Module) -> bool:
    """False for a decoder that was made bidirectional, whose layers see later tokens whenever they get no mask."""
    return any(vars(module).get("is_causal") for module in model.modules())


def _additive(arguments: dict[str, Any], plan: MaskPlan) -> torch.Tensor | None:
    """Returns the mask for eager attention, which adds it to the scores."""
    is_unmasked = arguments.get("attention_mask") is None and arguments.get("local_size") is None
    if is_unmasked and arguments.get("allow_is_bidirectional_skip"):
        return None
    visible = _dense(arguments, plan)
    dtype = arguments.get("dtype", torch.float32)
    added = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
    if plan.call.is_real is not None and "allow_is_bidirectional_skip" not in arguments:
        added.masked_fill_(~plan.call.is_real[:, None, None], -torch.inf)  # left padding sees all that is only masked
    return added


def _is_chunked(arguments: dict[str, Any]) -> bool:
    size = arguments.get("local_size")
    return size is not None and size == getattr(arguments["config"], "attention_chunk_size", None)


def _dense(arguments: dict[str, Any], plan: MaskPlan) -> torch.Tensor:
    """Returns the model's own pattern within each document, as bool [B, 1, T, T]."""
    changes: dict[str, Any] = dict(NO_SKIP)
    if plan.positions is not None and plan.call.boundary is not None:
        pattern = arguments["mask_function"]
        padding = arguments.get("attention_mask")
        document = documents.starts(plan.positions, plan.call.boundary, padding).cumsum(1)
        place = _places_in_chunks(plan.positions, document, padding) if _is_chunked(arguments) else None

        def within_documents(row: Any, head: Any, query: Any, key: Any) -> torch.Tensor:
            together = document[row, query] == document[row, key]
            if place is not None:
                return together & pattern(row, head, place[row, query], place[row, key])
            return together & pattern(row, head, query, key)

        changes["mask_function"] = within_documents
    return ALL_MASK_ATTENTION_FUNCTIONS["sdpa"](**arguments | changes)


def _places_in_chunks(positions: torch.Tensor, document: torch.Tensor, padding: torch.Tensor | None) -> torch.Tensor:
    """Returns places that make chunks count from each document's start. The pattern subtracts any left padding."""
    if padding is None:
        return positions
    left = (padding.cumsum(1) == 0).sum(1, keepdim=True)
    return torch.where(document > 0, positions + left, torch.arange(positions.shape[1], device=positions.device))


AttentionMaskInterface.register(NAME, mask)
