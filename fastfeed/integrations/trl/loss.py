"""TRL's SFT loss through a fused model's head, and the cases that are left to TRL's own."""

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from fastfeed.constants import IGNORE_INDEX
from fastfeed.integrations.trainer.batches import Batch
from fastfeed.models import is_fused
from fastfeed.models.head import layer
from fastfeed.models.head.scores import Scores, collecting
from fastfeed.models.modules import words_in
from fastfeed.models.traits import Traits
from fastfeed.upstream.transformers import forward_slot
from fastfeed.upstream.trl import below_head

ROUTER_LOSS = "load_balancing_loss_func"  # the one that TRL adds, as a model's forward names it


class Forward(NamedTuple):
    outputs: Any  # whose `loss` is the sum over the targets
    scores: Scores
    router_loss: torch.Tensor | None


def obstacle(trainer: Any, model: Any) -> str | None:
    """Why TRL's own loss has to run, if it has to. `model` is the one inside any wrappers."""
    args = trainer.args
    settings = {
        "compute_loss_func": trainer.compute_loss_func is not None,
        "label_smoothing_factor": trainer.label_smoother is not None and args.loss_type == "nll",
        "activation_offloading": args.activation_offloading,  # it hooks the output layer
        "torch_compile": args.torch_compile,
        "parallelism_config": trainer.get_cp_size() * trainer.get_sp_size() > 1,
        "prompt tuning": getattr(getattr(trainer.model, "active_peft_config", None), "is_prompt_learning", False),
    }
    if given := [name for name, is_given in settings.items() if is_given]:
        return f"fastfeed's does not work with {given[0]}"
    if not is_fused(model):
        return "the model was unfused"
    traits = Traits.of(model._stock_class)
    if not (traits.has_stock_forward and traits.is_causal(model) and _reaches_fused_forward(model)):
        return "the model's forward is not that of a causal model in transformers"
    if trainer.aux_loss_enabled and ROUTER_LOSS not in words_in(traits.stock):
        return "the model computes no router loss for router_aux_loss_coef to weigh"
    if cause := layer.obstacle(model, False):
        return f"the model's cannot be fused: {cause}"
    return "the model's output layer is adapted, quantised or hooked" if layer.is_only_called(model) else None


def _reaches_fused_forward(model: Any) -> bool:
    """Not if something replaced the forward before both TRL and `fuse` came to it, as an earlier Trainer does."""
    cell = below_head(model)
    if cell is None or forward_slot(model) != "forward":  # `fuse` has checked these
        return True
    forward = cell.cell_contents
    return hasattr(inspect.unwrap(getattr(forward, "__func__", forward)), "wraps_stock")


def run(trainer: Any, model: Any, batch: Batch, with_logits: bool) -> Forward:
    batch = batch | {"use_cache": False, "skip_logits": not with_logits}
    if "shift_labels" not in batch:  # TRL shifts for every model, also for one that would not by itself
        batch["shift_labels"] = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORE_INDEX)
    if trainer.aux_loss_enabled:
        batch["output_router_logits"] = True
    scores = Scores(weighs_by_probability=trainer.args.loss_type == "dft")
    with collecting(scores):
        outputs = model(**batch)
    if not scores.is_taken:
        scores.take_from_logits(outputs.logits, batch["shift_labels"])
        outputs["loss"] = scores.loss
    if not trainer.aux_loss_enabled:
        return Forward(outputs, scores, None)
    has_experts = isinstance(outputs.aux_loss, torch.Tensor)
    return Forward(outputs, scores, outputs.aux_loss if has_experts else outputs.loss.new_zeros(()))


def of_step(trainer: Any, forward: Forward, items: Any) -> torch.Tensor:
    """This batch's share of its step's loss. `items` counts the targets of the whole step, where Trainer knows them."""
    total = forward.outputs.loss
    if items is None:
        loss = total / forward.scores.targets.clamp(min=1)
    else:
        loss = total / (items.clamp(min=1).to(total.device) if isinstance(items, torch.Tensor) else max(items, 1))
        if trainer.args.average_tokens_across_devices:  # DDP then takes the mean over ranks
            loss = loss * (trainer.accelerator.num_processes // trainer.get_tp_size())
    if forward.router_loss is None:
        return loss
    batches = 1 if items is None else trainer.current_gradient_accumulation_steps
    return loss + trainer.router_aux_loss_coef * forward.router_loss.to(loss.device) / batches
