"""What TRL logs of each batch. It stays on the device until it is logged, since reading it would synchronize."""

from typing import Any

import torch

from fastfeed.models.head.scores import Scores
from fastfeed.upstream.trl import record_batch


class PendingMetrics:
    def __init__(self) -> None:
        self._batches: dict[str, list[torch.Tensor]] = {"train": [], "eval": []}

    def add(self, trainer: Any, scores: Scores, tokens: torch.Tensor, router_loss: Any, has_own_rows: bool) -> None:
        """Every rank must call this. One with no rows of its own adds nothing to the sums over targets."""
        of_targets = torch.stack([scores.targets, scores.entropy, scores.hits]).float() * has_own_rows
        others = [tokens] if router_loss is None else [tokens, router_loss.detach()]
        own = torch.cat([of_targets, *(each.to(of_targets).view(1) for each in others)])
        of_ranks = trainer.accelerator.gather(own[None].to(trainer.args.device))
        self._batches["train" if trainer.model.training else "eval"].append(of_ranks)

    def hand_over(self, trainer: Any) -> None:
        """To TRL's own lists, which its `log` averages. It synchronizes."""
        for mode, batches in self._batches.items():
            sums = torch.stack(batches).cpu().double().sum(1).tolist() if batches else []
            for targets, entropy, hits, tokens, *router_loss in sums:
                metrics = {"entropy": entropy / max(targets, 1), "mean_token_accuracy": hits / max(targets, 1)}
                if router_loss:
                    metrics["aux_loss"] = router_loss[0] / trainer.accelerator.num_processes
                record_batch(trainer, mode, metrics, int(tokens) // trainer.get_tp_size() if mode == "train" else 0)
            batches.clear()
