"""fastfeed's Trainer. It adapts the step to a feed, and its bases adapt the loaders, evaluation and optimizer."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from fastfeed.integrations.trainer import batches, walks
from fastfeed.integrations.trainer.base import BATCH_READERS, replaced
from fastfeed.integrations.trainer.evaluation import FeedEvaluation
from fastfeed.integrations.trainer.loaders import FeedLoaders
from fastfeed.integrations.trainer.optimizer import DefaultAdamW
from fastfeed.models import inside_peft, is_fused
from fastfeed.models.head import router
from fastfeed.models.head import targets as counts
from fastfeed.models.packing import guard

NO_LOGITS = re.compile("NoneType|'logits'|tuple index|tensor of dimension 0")  # errors from reading absent logits


class Trainer(FeedLoaders, FeedEvaluation, DefaultAdamW):
    """`train_dataset`, `eval_dataset` and `predict` take a feed, whose batch size replaces the arguments'.

    Evaluation is not shuffled, whatever the feed's `shuffle`, and its loss is the mean over targets. Anything that is
    not a feed is left to transformers' Trainer. The manual says what becomes of each setting.
    """

    _flops_a_token = 0  # counted once in each run

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._flops_a_token = 0
        with self._checking_calls(), self._with_quick_walks():
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_evaluating", dataloader), self._checking_calls():
            return super().evaluation_loop(dataloader, *args, **kwargs)

    # The host's time in a step

    @contextlib.contextmanager
    def _with_quick_walks(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for walk in (walks.train, walks.zero_grad) if self.model_init is None else ():
                if is_fused(inside_peft(self.model)) and walk.__name__ not in vars(self.model):
                    undo.enter_context(replaced(self.model, walk.__name__, functools.partial(walk, self.model)))
            yield

    def floating_point_ops(self, inputs: Any) -> int:
        """Counts the weights once, and not in each step."""
        tokens = inputs.get(getattr(self.model, "main_input_name", "input_ids"))
        if not isinstance(tokens, torch.Tensor) or not tokens.numel():
            return super().floating_point_ops(inputs)
        self._flops_a_token = self._flops_a_token or super().floating_point_ops(inputs) // tokens.numel()
        return self._flops_a_token * tokens.numel()

    # The loss

    @contextlib.contextmanager
    def _checking_calls(self) -> Iterator[None]:
        """Does what a fused model does by itself: follows `labels`, checks packed rows, and masks a router's loss."""

        @torch.compiler.disable
        def before_forward(model: Any, args: tuple[Any, ...], kwargs: batches.Batch) -> Any:
            inner = inside_peft(model)
            if isinstance(inner, transformers.PreTrainedModel) and len(args) <= 1:
                guard.check_unmodified(inner, args, kwargs)
            return args, counts.following_labels(kwargs)

        with contextlib.ExitStack() as hooks:
            if self._feed_in_use is not None and self._overrides(*BATCH_READERS) and not is_fused(self._bare_model):
                hooks.enter_context(self.model.register_forward_pre_hook(before_forward, with_kwargs=True))
            if self._feed_in_use is not None:
                hooks.enter_context(router.without_padding(self.model))
            yield

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        items = super()._get_num_items_in_batch(batch_samples, device)
        if self._feed_in_use is None or not isinstance(items, torch.Tensor):
            return items
        if self._mean is not None:
            items = self._mean.targets(batch_samples[0])
        elif self.args.average_tokens_across_devices or self.get_tp_size() == 1:
            items = items.long()  # FSDP2 would cast a float to 16 bits
        return counts.divisor(items).to(device)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        smoother = self.label_smoother
        if self._feed_in_use is None or smoother is None or self.compute_loss_func or "shift_labels" not in inputs:
            return super().compute_loss(model, inputs, *args, **kwargs)
        inputs = dict(counts.following_labels(inputs))
        if (targets := inputs.pop("shift_labels", None)) is None:
            return super().compute_loss(model, inputs, *args, **kwargs)

        def smooth(outputs: Any, labels: torch.Tensor, shift_labels: bool = False, **options: Any) -> torch.Tensor:
            return smoother(outputs, targets, **options)  # shifting `labels` would lose the target in the next row

        with replaced(self, "label_smoother", smooth):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().training_step(model, inputs, *args, **kwargs)
        except (TypeError, AttributeError, KeyError, IndexError) as error:
            if error.args == ("attention_mask",) and self._feed_in_use and self._feed_in_use.contents().causal:
                error.add_note(
                    "Language-model batches are padded on the right, and have no attention_mask. "
                    "To keep every column as it is, build the feed on as_columns(data)."
                )
            elif NO_LOGITS.search(str(error)) and is_fused(self._bare_model):
                error.add_note(
                    "A fused model returns no logits when it is given labels. "
                    "If you need them, call it with skip_logits=False and read `outputs.logits`, or leave out fuse()."
                )
            raise

    def _track_num_input_tokens(self, inputs: Any) -> None:
        feed = self._feed_in_use
        if feed is not None and self.args.include_num_input_tokens_seen == "non_padding" and feed.contents().causal:
            mask = batches.real_tokens(inputs, feed.contents().pad_id)
            pad_id = getattr(self.processing_class, "pad_token_id", None)
            if pad_id is not None and pad_id != self.processing_class.eos_token_id:
                mask &= inputs["input_ids"] != pad_id  # rows that came padded
            inputs = inputs | {"attention_mask": mask}
        super()._track_num_input_tokens(inputs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """Takes feeds as `Trainer` does. With `predict_with_generate`, `eval_loss` stays a mean of batch means."""
