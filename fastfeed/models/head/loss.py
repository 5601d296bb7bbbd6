"""Runs a forward that is given targets, with a stand-in for its logits, and keeps that stand-in out of the output."""

import collections
import functools
from typing import Any

import torch
from transformers.utils import ModelOutput

from fastfeed.models.fusion import Call, record, this_thread, warn_once
from fastfeed.models.head import layer, router, targets
from fastfeed.models.head.logits import Logits, Trace
from fastfeed.models.stand_in import real
from fastfeed.models.traits import Traits


def run(model: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> Any:
    mask = router.mask_for(kwargs) if traits.is_causal(model) and router.has_loss(model, kwargs) else None
    if mask is None:
        return _run(model, traits, kwargs, call)
    call.has_router_mask = True
    output = _run(model, traits, kwargs | {"attention_mask": router.never_empty(mask)}, call)
    call.has_router_mask = False
    return router.zeroed_if_empty(output, mask)


def _run(model: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> Any:
    is_traced = torch.compiler.is_compiling()
    labels = kwargs.get("labels")
    shift_labels = kwargs.get("shift_labels")
    skip_logits = call.skip_logits
    if skip_logits is None:
        # A subclass gets its logits when it reads them. Under `no_grad` it may have changed the weights by then.
        skip_logits = labels is not None and (torch.is_grad_enabled() or (model.training and not call.is_from_subclass))

    served = [each for each in (labels, shift_labels) if each is not None]  # their hints bound the targets' number
    if traits.is_causal(model):
        kwargs = targets.following_labels(kwargs)
        shift_labels = kwargs.get("shift_labels")
    if shift_labels is not None:
        shift_labels = kwargs["shift_labels"] = shift_labels.contiguous()  # transformers takes a view of them
    items = kwargs.get(targets.COUNT)
    if items is not None:
        items = kwargs[targets.COUNT] = targets.divisor(items)
    obstacle = (
        layer.obstacle(model, is_traced) if traits.has_transformers_forward else "its forward is not transformers' own"
    )
    if obstacle:
        report_no_gain(model, obstacle, shift_labels is not None)
        return traits.unmodified.forward(model, **kwargs)

    if shift_labels is not None and not traits.is_causal(model):
        warn_once(
            model,
            "not causal",
            f"`shift_labels` is for causal models, and a {traits.unmodified.__name__} may learn to copy its input "
            "from such a batch; build the feed on masked(data, tokenizer) or as_columns(data)",
        )
        shift_labels = None
    if shift_labels is not None and labels is None:
        kwargs["labels"] = shift_labels  # or the model would compute no loss
    if not traits.takes_any:
        kwargs.pop("shift_labels", None)
        kwargs.pop(targets.COUNT, None)

    trace = Trace(shift_labels, items, served, this_thread.scores)
    output = layer.run(model, traits, trace, skip_logits, kwargs)
    if trace.scores and trace.took_targets:
        output["loss"] = trace.scores.loss
    drop = skip_logits and trace.formula is not None
    if drop and call.is_from_subclass and not is_traced:
        output = _with_logits_on_demand(output)
    else:
        output = _without_stand_ins(output, drop=drop and not call.is_from_subclass)
    _report(model, trace, skip_logits)
    for member in trace.members:  # they refer to each other, and would hold their tensors until a garbage collection
        member.trace = None  # type: ignore[assignment]
    return output


def _report(model: Any, trace: Trace, skip_logits: bool) -> None:
    """Records what became of the loss for `print(model)`, and warns if it was not fused."""
    formula = trace.formula
    lost_targets = trace.targets is not None and not trace.took_targets
    if trace.ignored_items:
        warn_once(
            model,
            targets.COUNT,
            f"a {type(model).__name__} ignores {targets.COUNT}, fused or not, and returns each batch's own mean; "
            "if you accumulate gradients, multiply each loss by its batch's share of the targets, or under Trainer "
            "set trainer.model_accepts_loss_kwargs = False",
        )
    if trace.unknown_use:
        report_no_gain(model, f"its forward uses the logits in {trace.unknown_use}", lost_targets)
    elif formula is None:
        report_no_gain(model, "its loss does not come from its output layer's logits", lost_targets)
    elif formula.weight is not None:
        record(model, "loss", f"one op with {'.'.join(model._fusion.head)}")
    elif skip_logits:
        report_no_gain(model, "its output layer is adapted, quantised or hooked", lost_targets)


def report_no_gain(model: Any, reason: str, lost_targets: bool) -> None:
    record(model, "loss", f"not fused, since {reason}")
    message = (
        f"fuse() gained nothing on the loss of this {type(model).__name__}, since {reason}: "
        "the result is the unmodified model's, and all the logits are still computed"
    )
    if lost_targets:
        message += ". It may also ignore `shift_labels`; check that it shifts `labels`, or take the loss of its logits"
    warn_once(model, "gained nothing", message)


def _without_stand_ins(output: Any, drop: bool) -> Any:
    """Returns the model's output, with its logits either dropped or computed."""
    if isinstance(output, ModelOutput):
        kept = {name: value for name, value in output.items() if not (drop and isinstance(value, Logits))}
        return type(output)(**real(kept, Logits.computed))
    if isinstance(output, tuple):
        output = tuple(value for value in output if not (drop and isinstance(value, Logits)))
    return real(output, Logits.computed)


class _OnDemand:
    """Mixed into an output's class, so that each way to read its logits computes them."""

    def __getattribute__(self, name: str) -> Any:
        return _read(super().__getattribute__(name))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return _read(_stored(self)[key]) if key in _stored(self) else super().__getitem__(key)  # type: ignore[misc]
        return real(tuple(_stored(self).values())[key], Logits.computed)

    def get(self, key: str, default: Any = None) -> Any:
        return _read(super().get(key, default))  # type: ignore[misc]

    def items(self) -> Any:
        return real(_stored(self), Logits.computed).items()

    def values(self) -> Any:
        return real(_stored(self), Logits.computed).values()


def _read(value: Any) -> Any:
    return value.computed() if isinstance(value, Logits) else value


def _stored(output: Any) -> dict[str, Any]:
    return {name: dict.__getitem__(output, name) for name in collections.OrderedDict.keys(output)}


@functools.cache
def _on_demand_class(kind: type) -> type:
    return type(kind.__name__, (_OnDemand, kind), {})


def _with_logits_on_demand(output: Any) -> Any:
    """Returns an output for a subclass's forward, whose logits are computed only if they are read."""
    if not isinstance(output, ModelOutput):
        return _without_stand_ins(output, drop=False)
    output.__class__ = _on_demand_class(type(output))  # type: ignore[arg-type]
    return output


def without_unread_logits(output: Any) -> Any:
    """Drops unread logits from a subclass's output. Computed any later, they might come from changed weights."""
    if not isinstance(output, _OnDemand):
        return output
    stored = _stored(output)
    kept = {name: each for name, each in stored.items() if not (isinstance(each, Logits) and each.tensor is None)}
    plain = type(output).__bases__[1]()
    set_by_subclass = {name: value for name, value in vars(output).items() if name not in stored}
    vars(plain).update(set_by_subclass)
    for name, value in kept.items():
        plain[name] = _read(value)
    return plain
