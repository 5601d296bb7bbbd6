"""The forward of a fused model, and of each backbone in it. The outermost one checks the batch."""

from typing import Any

import torch

from fastfeed.models import backbone, fusion
from fastfeed.models.fusion import Call, record, this_thread, untraced, warn_once
from fastfeed.models.graphs import cache
from fastfeed.models.head import loss, router, targets
from fastfeed.models.layers import swapping, weights
from fastfeed.models.packing import guard
from fastfeed.models.traits import Traits
from fastfeed.upstream import trl
from fastfeed.upstream.torch import is_in_backward


def forward(model: Any, traits: Traits, kwargs: dict[str, Any]) -> Any:
    state = model._fusion
    call = this_thread.call
    if isinstance(count := kwargs.get(targets.COUNT), targets.HiddenCount):
        kwargs[targets.COUNT] = count.items
    if state.key != state.owner and call is not None and call.owner == state.owner:  # a backbone, called by its model
        if call.has_router_mask:
            router.remove_mask(kwargs)
        return _run(model, traits, kwargs, call)

    skip_logits = kwargs.pop("skip_logits", None)
    if not (state.is_backbone or state.head or traits.is_language_model):  # a classifier, whose backbone does the rest
        return traits.unmodified.forward(model, **kwargs)
    if skip_logits is None and kwargs.get("labels") is None and model.training and torch.is_grad_enabled():
        _warn_of_own_loss(model)
    call = guard.prepare(model, traits, kwargs)
    call.skip_logits = skip_logits
    with fusion.inside(call):
        output = _run(model, traits, kwargs, call)
    if torch.compiler.is_compiling():
        record(model, "layers", "left to torch.compile")
    elif model.training or torch.is_grad_enabled():
        record(model, "layers", swapping.describe_call(call))
    return output


def _run(model: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> Any:
    if model._fusion.is_backbone and traits.has_transformers_forward:
        return _run_backbone(model, traits, kwargs, call)
    if model._fusion.is_backbone or not fusion.has_any(kwargs, fusion.TARGETS):
        return traits.unmodified.forward(model, **kwargs)
    if traits.parent is None:
        return loss.run(model, traits, kwargs, call)
    output = loss.without_unread_logits(traits.unmodified.forward(model, **kwargs))  # it may call `from_subclass`
    if not call.is_from_subclass:
        loss.report_no_gain(model, "its forward does not hand `labels` to transformers' own", "shift_labels" in kwargs)
    return output


def _run_backbone(model: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> Any:
    copies = getattr(model, weights.COPIES, None)
    if copies and not call.is_probe and (model.training or torch.is_grad_enabled()):
        if torch.compiler.is_compiling():
            warn_once(model, "fp8", "fp8=True has no effect under torch.compile, which runs the layers' own code")
        else:
            copies.refresh(fusion.model_of(model._fusion.owner) or model)
    graphs = model._fusion.graphs
    if graphs is not None and not torch.compiler.is_compiling():
        return graphs.run(model, traits, kwargs, call)
    if graphs is not None and graphs.is_asked_for:
        cache.warn(model, 'the model is compiled; torch.compile has mode="reduce-overhead" for that')
    return backbone.run(model, traits, kwargs, call)


def from_subclass(model: Any, traits: Traits, kwargs: dict[str, Any]) -> Any:
    """Runs as `super().forward` in a user's subclass. `traits` are those of transformers' class."""
    call = this_thread.call
    if call is None and not torch.compiler.is_compiling() and is_in_backward():  # a checkpoint repeats the forward
        with fusion.inside(guard.prepare(model, traits, kwargs)):
            return from_subclass(model, traits, kwargs)
    if call is None or call.owner != model._fusion.owner:
        return traits.unmodified.forward(model, **kwargs)
    if model._fusion.is_backbone:
        return _run_backbone(model, traits, kwargs, call)
    if kwargs.get("labels") is None:
        return traits.unmodified.forward(model, **kwargs)
    call.is_from_subclass = True
    return loss.run(model, traits, kwargs, call)


@untraced
def _warn_of_own_loss(model: Any) -> None:
    """Warns that a language model is being trained without `labels`, and so without the fused loss."""
    owner = fusion.model_of(model._fusion.owner)
    if owner is None or not owner._fusion.head or is_in_backward():
        return
    if trl.below_head(owner):  # it builds no logits either, and the user has no say in how it calls the model
        record(model, "loss", "left to TRL's trainer, which has its own")
        return
    if model._fusion is not owner._fusion:
        record(model, "loss", "not in use, since the caller runs the backbone by itself")
    message = (
        f"fastfeed's fused loss is not in use: this {type(owner).__name__} is trained without `labels` or through its "
        "backbone, as with a loss of your own or Trainer's label smoothing. The layers are still fused. For the loss, "
        "call the model with `labels` and use `outputs.loss`; skip_logits=False silences this"
    )
    warn_once(model, "own loss", message)
