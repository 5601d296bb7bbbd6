"""Compute TRL's SFT loss and metrics in a fused model's head, and say when TRL's own loss must run instead."""

import inspect
from typing import Any, NamedTuple

import torch

from fastfeed.integrations.trainer.batches import Batch, with_targets_within_rows
from fastfeed.models import is_fused
from fastfeed.models.head import layer
from fastfeed.models.head.formula import Scores, collecting
from fastfeed.models.head.router import ROUTER_LOSS
from fastfeed.models.traits import Traits, words_in
from fastfeed.upstream.transformers import forward_slot
from fastfeed.upstream.trl import below_head, record_batch


class ScoredBatch(NamedTuple):
    outputs: Any  # its `loss` is the sum over the targets
    scores: Scores
    router_loss: torch.Tensor | None


def obstacle(trainer: Any, model: Any) -> str | None:
    """Says why TRL's own loss must run, or returns None. `model` is the one inside any wrappers."""
    args = trainer.args
    settings = {
        "compute_loss_func": trainer.compute_loss_func is not None,
        "label_smoothing_factor": trainer.label_smoother is not None and args.loss_type == "nll",
        "activation_offloading": args.activation_offloading,  # it hooks the output layer
        "torch_compile": args.torch_compile,
        "parallelism_config": trainer.get_cp_size() * trainer.get_sp_size() > 1,
        "prompt tuning": trainer._learns_prompts,
    }
    if given := [name for name, is_given in settings.items() if is_given]:
        return f"fastfeed's loss does not work with {given[0]}"
    if not is_fused(model):
        return "the model was unfused"
    traits = Traits.of(model._unmodified_class)
    if not (traits.has_transformers_forward and traits.is_causal(model) and _reaches_fused_forward(model)):
        return "the model's forward is not that of a causal model in transformers"
    if trainer.aux_loss_enabled and ROUTER_LOSS not in words_in(traits.unmodified):
        return "the model computes no router loss for router_aux_loss_coef to weigh"
    if cause := layer.obstacle(model, False):
        return f"the model's loss cannot be fused: {cause}"
    return "the model's output layer is adapted, quantised or hooked" if layer.is_only_called(model) else None


def _reaches_fused_forward(model: Any) -> bool:
    """Returns False if the forward was replaced before both TRL and `fuse` came to it, as by an earlier Trainer."""
    cell = below_head(model)
    if cell is None or forward_slot(model) != "forward":  # `fuse` has checked these cases
        return True
    forward = cell.cell_contents
    return hasattr(inspect.unwrap(getattr(forward, "__func__", forward)), "wraps_unmodified")


def score(trainer: Any, model: Any, batch: Batch, with_logits: bool) -> ScoredBatch:
    batch = batch | {"use_cache": False, "skip_logits": not with_logits}
    if "shift_labels" not in batch:  # TRL shifts for every model, also for one that would not by itself
        batch = with_targets_within_rows(batch)
    if trainer.aux_loss_enabled:
        batch["output_router_logits"] = True
    scores = Scores(weighs_by_probability=trainer.args.loss_type == "dft")
    with collecting(scores):
        outputs = model(**batch)
    if not scores.is_taken:
        scores.take_from_logits(outputs.logits, batch["shift_labels"])
        outputs["loss"] = scores.loss
    if not trainer.aux_loss_enabled:
        return ScoredBatch(outputs, scores, None)
    has_experts = isinstance(outputs.aux_loss, torch.Tensor)
    return ScoredBatch(outputs, scores, outputs.aux_loss if has_experts else outputs.loss.new_zeros(()))


def share_of_step(trainer: Any, scored: ScoredBatch, items: Any) -> torch.Tensor:
    """Returns this batch's share of its step's loss. `items` counts the step's targets, if Trainer knows them."""
    total = scored.outputs.loss
    if items is None:
        loss = total / scored.scores.targets.clamp(min=1)
    else:
        loss = total / (items.clamp(min=1).to(total.device) if isinstance(items, torch.Tensor) else max(items, 1))
        if trainer.args.average_tokens_across_devices:  # DDP then takes the mean over ranks
            loss = loss * (trainer.accelerator.num_processes // trainer.get_tp_size())
    if scored.router_loss is None:
        return loss
    batches = 1 if items is None else trainer.current_gradient_accumulation_steps
    return loss + trainer.router_aux_loss_coef * scored.router_loss.to(loss.device) / batches


class PendingMetrics:
    """Keeps each batch's metrics on the device until TRL logs them, since reading them synchronizes."""

    def __init__(self) -> None:
        self._batches: dict[str, list[torch.Tensor]] = {"train": [], "eval": []}

    def add(self, trainer: Any, scored: ScoredBatch, tokens: torch.Tensor, has_own_rows: bool) -> None:
        """Every rank must call this. A rank with only repeated rows adds nothing to the sums over targets."""
        _, scores, router_loss = scored
        of_targets = torch.stack([scores.targets, scores.entropy, scores.hits]).float() * has_own_rows
        others = [tokens] if router_loss is None else [tokens, router_loss.detach()]
        own = torch.cat([of_targets, *(each.to(of_targets).view(1) for each in others)])
        of_ranks = trainer.accelerator.gather(own[None].to(trainer.args.device))
        self._batches["train" if trainer.model.training else "eval"].append(of_ranks)

    def flush(self, trainer: Any) -> None:
        """Moves the metrics to TRL's own lists, which its `log` averages. It synchronizes."""
        for mode, batches in self._batches.items():
            sums = torch.stack(batches).cpu().double().sum(1).tolist() if batches else []
            for targets, entropy, hits, tokens, *router_loss in sums:
                metrics = {"entropy": entropy / max(targets, 1), "mean_token_accuracy": hits / max(targets, 1)}
                if router_loss:
                    metrics["aux_loss"] = router_loss[0] / trainer.accelerator.num_processes
                record_batch(trainer, mode, metrics, int(tokens) // trainer.get_tp_size() if mode == "train" else 0)
            batches.clear()
