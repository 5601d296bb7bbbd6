"""Compute `eval_loss` as the mean over targets. Trainer's mean of batch means changes with the batch size."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GenerationMixin

from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed.interface import NextPass
from fastfeed.integrations.accelerate import Loader
from fastfeed.integrations.trainer.base import BaseTrainer, replaced
from fastfeed.integrations.trainer.batches import Batch


class FeedEvaluation(BaseTrainer):
    gather_function: Any
    _mean: "MeanOverTargets | None" = None  # set during the evaluation of a feed

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Loader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        if self.args.world_size > 1 and self.gather_function == self.accelerator.gather:
            self.gather_function = self.accelerator.gather_for_metrics  # Seq2SeqTrainer's would keep the repeats
        loop = super().evaluation_loop if self._generates else self._loop_over_targets
        rows = dataloader.batch_size or self.args.per_device_eval_batch_size
        with replaced(self.args, "per_device_eval_batch_size", rows):
            return loop(dataloader, *args, **kwargs)

    def _loop_over_targets(
        self,
        dataloader: Loader,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        mean = MeanOverTargets(self.prediction_step, self._bare_model, dataloader.feed.next_pass())
        with (
            replaced(self, "_mean", mean),
            replaced(self, "prediction_step", mean),  # a subclass's own need not call ours, so it is wrapped
            replaced(self.args, "average_tokens_across_devices", False),  # each rank gives the mean of its own batch
        ):
            output = super().evaluation_loop(
                dataloader,
                description,
                prediction_loss_only=prediction_loss_only,
                ignore_keys=ignore_keys,
                metric_key_prefix=metric_key_prefix,
            )
        if mean.totals:
            output.metrics[f"{metric_key_prefix}_loss"] = mean.mean(self.accelerator.gather)
        return output


class MeanOverTargets:
    """Wraps `prediction_step` for one evaluation, and weighs each batch's mean loss by its number of targets.

    On several ranks, the last step is filled with repeated rows. That step is run again without them, for its loss.
    """

    def __init__(self, prediction_step: Callable[..., Any], model: Any, coming: NextPass) -> None:
        self._prediction_step = prediction_step
        self._by_rows = type(model).__name__.endswith("ForCTC")  # its loss is a mean over transcripts
        self._is_causal = isinstance(model, GenerationMixin) and not model.config.is_encoder_decoder
        self._coming = coming
        self._steps = 0
        self.is_repeating = False  # whether the step in progress holds repeats, and will be run again without them
        self.has_own_rows = True  # False if all of this rank's rows in that step are repeats
        self.totals: list[torch.Tensor] = []  # for each batch, the sum of its losses and their number

    def __call__(self, model: Any, inputs: Any, prediction_loss_only: bool, **options: Any) -> Any:
        self._steps += 1
        if not isinstance(inputs, Mapping):
            return self._prediction_step(model, inputs, prediction_loss_only, **options)
        batch = dict(inputs)  # the step may take keys out
        own_rows = self._rows_before_repeats(batch)
        self.is_repeating = own_rows is not None
        result = self._prediction_step(model, inputs, prediction_loss_only, **options)
        loss = result[0]
        if loss is None:
            return result
        if own_rows is not None:
            self.is_repeating = False
            self.has_own_rows = own_rows != 0
            # Every rank runs this step, even with no row of its own, since a sharded model's ranks wait for each other.
            batch = self._first_rows(batch, max(own_rows, 1))
            loss = self._prediction_step(model, dict(batch), True, **options)[0]
        count = self.targets(batch).to(loss.device) * self.has_own_rows
        self.totals.append(torch.stack([(loss.float() * count).where(count > 0, 0), count.float()]))
        return result

    def targets(self, batch: Batch) -> torch.Tensor:
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or self._by_rows:
            return torch.tensor(_rows(batch))
        if self._is_causal and "shift_labels" not in batch and labels.ndim == 2:
            labels = labels[:, 1:]  # a row's first label is no target
        return (labels != IGNORE_INDEX).sum()

    def _first_rows(self, batch: Batch, rows: int) -> Batch:
        """Returns a batch with the loss of these rows alone.

        A tensor that does not go row by row cannot be cut, and may describe all rows, as flash attention's offsets and
        the patches of images do. A language model then gets every row, and no targets in the others.
        """
        tensors = {name: value for name, value in batch.items() if torch.is_tensor(value)}
        by_row = {name: value for name, value in tensors.items() if value.shape[:1] == (_rows(batch),)}
        if len(by_row) == len(tensors) or not (self._is_causal or "shift_labels" in batch):
            return batch | {name: value[:rows] for name, value in by_row.items()}
        targets = {name: batch[name].clone() for name in ("labels", "shift_labels") if name in by_row}
        for each in targets.values():
            each[rows:] = IGNORE_INDEX
        return batch | targets

    def _rows_before_repeats(self, batch: Batch) -> int | None:
        """Returns how many of this rank's rows are not repeats, or None if no rank has repeats in this step."""
        coming = self._coming
        rest = coming.samples % coming.samples_a_step
        if self._steps < coming.steps or rest == 0 or coming.world_size == 1:
            return None
        rows = _rows(batch)
        return min(max(rest - coming.rank * rows, 0), rows)

    def mean(self, gather: Callable[[torch.Tensor], torch.Tensor]) -> float:
        """Returns the mean over all ranks. It is NaN if the data has no target at all."""
        total, count = gather(torch.stack(self.totals)).cpu().double().sum(0)
        return float(total / count)


def _rows(batch: Batch) -> int:
    return next(len(value) for value in batch.values() if isinstance(value, torch.Tensor))
