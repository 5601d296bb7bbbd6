"""A fused model's forward: the backbone, and then the head and the loss as one op."""

from typing import Any

import torch

from fastfeed.constants import IGNORE_INDEX
from fastfeed.loss import cross_entropy, linear_cross_entropy
from fastfeed.models import attention, counts


def forward(model: Any, stock_forward: Any, output_class: Any, kwargs: dict[str, Any]) -> Any:
    counts.uncover(kwargs)
    skip_logits = kwargs.pop("skip_logits", None)
    has_targets = kwargs.get("labels") is not None or kwargs.get("shift_labels") is not None
    attention.avoid_waits(model, kwargs, has_targets)
    own_loss = "_loss_function" in vars(model) or model.loss_type not in (None, "ForCausalLM")
    if own_loss or not has_targets:
        return stock_forward(model, **kwargs)

    ignore_index = kwargs.pop("ignore_index", IGNORE_INDEX)
    targets = kwargs.pop("shift_labels", None)
    labels = kwargs.pop("labels", None)
    if targets is None:
        targets = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    items = kwargs.pop("num_items_in_batch", None)
    as_dict = kwargs.pop("return_dict", None)
    options = {"ignore_index": ignore_index, "reduction": "mean" if items is None else "sum"}
    if skip_logits is None:
        skip_logits = labels is not None and (model.training or torch.is_grad_enabled())

    kept = kwargs.pop("logits_to_keep", 0)
    if skip_logits and isinstance(kept, int) and kept == 0 and _is_plain(model.lm_head):
        fields = dict(model.base_model(**kwargs, return_dict=True))
        hidden = fields.pop("last_hidden_state")
        head = model.lm_head
        loss = linear_cross_entropy(hidden, head.weight, _like(targets, hidden), bias=head.bias, **options)
    else:
        fields = dict(stock_forward(model, **kwargs, logits_to_keep=kept, return_dict=True))
        logits = fields.pop("logits") if skip_logits else fields["logits"]
        loss = cross_entropy(logits, _like(targets, logits), **options)
    if items is not None:
        loss = loss / counts.divisor(items, loss.device)
    output = output_class(loss=loss, **fields)
    return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()


def _like(targets: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    if targets.numel() * rows.shape[-1] != rows.numel():
        raise ValueError(
            f"the targets are {list(targets.shape)}, but the model has outputs for {list(rows.shape[:-1])}; "
            "with prompt tuning, pass `labels` without `shift_labels`"
        )
    return targets.to(rows.device).reshape(rows.shape[:-1])


def _is_plain(head: torch.nn.Module) -> bool:
    """Whether calling the head is just `F.linear` on its weight. Any other head is called, so that it stays exact."""
    hooked = head._forward_hooks or head._forward_pre_hooks or head._backward_hooks or head._backward_pre_hooks
    return (
        type(head) is torch.nn.Linear
        and not hooked
        and "forward" not in head.__dict__
        and type(head.weight) in (torch.nn.Parameter, torch.Tensor)
    )
