"""A forward that is given targets: the stock one, with the logits replaced inside it."""

import math
from typing import Any

import torch

from fastfeed.models.fusion import Call, record, this_thread, warn_once
from fastfeed.models.head import counts, layer, outputs, targets
from fastfeed.models.head.logits import Trace
from fastfeed.models.packing import calls
from fastfeed.models.traits import Traits


def run(model: Any, traits: Traits, kwargs: dict[str, Any], call: Call) -> Any:
    is_traced = torch.compiler.is_compiling()
    labels = kwargs.get("labels")
    shift_labels = kwargs.get("shift_labels")
    skip_logits = call.skip_logits
    if skip_logits is None:
        # A subclass reads them later. With no gradient to protect, it may have changed the weights by then.
        skip_logits = labels is not None and (torch.is_grad_enabled() or (model.training and not call.is_from_subclass))

    served = [each for each in (labels, shift_labels) if each is not None]  # their hints bound the targets' number
    if shift_labels is not None:
        if labels is not None and traits.is_causal(model):
            shift_labels = targets.of(labels, shift_labels, kwargs.get("input_ids"), calls.ignore_index(kwargs))
        shift_labels = kwargs["shift_labels"] = shift_labels.contiguous()  # transformers takes a view of them
    items = kwargs.get(counts.NAME)
    if items is not None:
        items = kwargs[counts.NAME] = counts.divisor(items)
    obstacle = layer.obstacle(model, is_traced) if traits.has_stock_forward else "its forward is not transformers' own"
    if obstacle:
        report_no_gain(model, obstacle, shift_labels is not None)
        return traits.stock.forward(model, **kwargs)

    if shift_labels is not None and not traits.is_causal(model):
        warn_once(
            model,
            "not causal",
            f"`shift_labels` is for causal models, and a {traits.stock.__name__} may learn to copy its input from such "
            "a batch; build the feed on masked(data, tokenizer) or as_columns(data)",
        )
        shift_labels = None
    if shift_labels is not None and labels is None:
        kwargs["labels"] = shift_labels  # or the model would compute no loss
    if not traits.takes_any:
        kwargs.pop("shift_labels", None)
        kwargs.pop(counts.NAME, None)

    trace = Trace(shift_labels, items, served, this_thread.scores)
    output = layer.run(model, traits, trace, skip_logits, kwargs)
    if trace.scores and trace.took_targets:
        output["loss"] = trace.scores.loss
    drop = skip_logits and trace.formula is not None
    if drop and call.is_from_subclass and not is_traced:
        output = outputs.with_logits_on_demand(output)
    else:
        output = outputs.without_stand_ins(output, drop=drop and not call.is_from_subclass)
    _report(model, trace, skip_logits)
    for member in trace.members:  # they refer to each other, and would hold their tensors until a garbage collection
        member.trace = None  # type: ignore[assignment]
    return output


def _report(model: Any, trace: Trace, skip_logits: bool) -> None:
    formula = trace.formula
    lost_targets = trace.targets is not None and not trace.took_targets
    if trace.ignored_items:
        warn_once(
            model,
            counts.NAME,
            f"a {type(model).__name__} ignores {counts.NAME}, fused or not, and returns each batch's own mean; "
            "if you accumulate gradients, multiply each loss by its batch's share of the targets, or under Trainer "
            "set trainer.model_accepts_loss_kwargs = False",
        )
    if trace.unknown_use:
        report_no_gain(model, f"its forward uses the logits in {trace.unknown_use}", lost_targets)
    elif formula is None:
        report_no_gain(model, "its loss does not come from its output layer's logits", lost_targets)
    elif formula.weight is not None:
        steps = {
            "bias": formula.bias is not None,
            "scale": not math.isclose(formula.scale * (formula.cap or 1), 1),
            "softcap": formula.cap is not None,
        }
        parts = ", ".join([".".join(model._fusion.head), *(step for step, is_there in steps.items() if is_there)])
        record(model, "loss", f"one op with {parts}")
    elif skip_logits:
        report_no_gain(model, "its output layer is adapted, quantised or hooked", lost_targets)


def report_no_gain(model: Any, reason: str, lost_targets: bool) -> None:
    record(model, "loss", f"not fused, since {reason}")
    message = (
        f"fuse() gained nothing on the loss of this {type(model).__name__}, since {reason}: "
        "the result is the stock one, and all the logits are still computed"
    )
    if lost_targets:
        message += ". It may also ignore `shift_labels`; check that it shifts `labels`, or take the loss of its logits"
    warn_once(model, "gained nothing", message)
