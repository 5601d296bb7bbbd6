"""TRL's SFTTrainer, with fastfeed's Trainer beneath it."""

import contextlib
import copy
import inspect
from typing import Any

import torch
import transformers
import trl

from fastfeed.feed import Feed
from fastfeed.integrations.trainer import Trainer, batches
from fastfeed.integrations.trainer.trainer import _replaced
from fastfeed.integrations.trl import loss, placeholders, settings, stop_tokens
from fastfeed.integrations.trl.metrics import PendingMetrics
from fastfeed.integrations.trl.placeholders import Placeholder, is_feed
from fastfeed.models import fuse, is_fused


class SFTTrainer(Trainer, trl.SFTTrainer):
    """`train_dataset` and `eval_dataset` take a feed, or a dataset as in TRL. The other arguments are TRL's.

    It fuses the model, and takes the loss and TRL's metrics from the fused head. On a feed, that adds no
    synchronization to a step. docs/trl.md says what becomes of each option.
    """

    data_collator: Any
    train_dataset: Any
    eval_dataset: Any

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *others: Any,
        **options: Any,
    ) -> None:
        self._pending = PendingMetrics()
        # TRL resolves some options in place. Its class has their defaults.
        self._given_args: Any = copy.copy(args) if isinstance(args, trl.SFTConfig) else trl.SFTConfig
        given = [train_dataset, *placeholders.members(eval_dataset)]
        for number, feed in enumerate(given):
            if is_feed(feed):
                self._check_options(feed, is_training=number == 0)
        if not any(map(is_feed, given)):
            super().__init__(model, args, data_collator, train_dataset, eval_dataset, *others, **options)
        else:
            self._init_on_feeds(model, args, data_collator, train_dataset, eval_dataset, *others, **options)
        self._trls_collator = self.data_collator if data_collator is None else None
        if self._trls_collator and any(map(is_feed, given)):
            self.data_collator = transformers.default_data_collator
        if not is_fused(self._bare_model):
            fuse(self._bare_model)

    def _init_on_feeds(
        self, model: Any, args: Any, collator: Any, train: Any, held_out: Any, *others: Any, **options: Any
    ) -> None:
        named = inspect.signature(trl.SFTTrainer).bind(model, args, collator, train, held_out, *others, **options)
        if named.arguments.get("formatting_func") is not None:
            self._warn("formatting_func does not run on a feed; leave it out, and build the feed on what it returns")
        datasets = [each for each in (train, *placeholders.members(held_out)) if each is not None and not is_feed(each)]
        placeholder = placeholders.like(datasets)
        data = [placeholders.for_feeds(each, placeholder) for each in (train, held_out)]
        # TRL would refuse the placeholder, which is no conversation. The feeds' own masks have been checked.
        hides_masking = not datasets and getattr(args, "assistant_only_loss", False)
        with _replaced(args, "assistant_only_loss", False) if hides_masking else contextlib.nullcontext():
            super().__init__(model, args, collator, *data, *others, **options)
        self.train_dataset = placeholders.with_feeds_back(self.train_dataset, train)
        self.eval_dataset = placeholders.with_feeds_back(self.eval_dataset, held_out)
        if is_feed(train):
            stop_tokens.add_end_of_turn(self._bare_model, self.processing_class, train)

    # Feeds need none of TRL's preparation

    def _check_options(self, feed: Feed, is_training: bool) -> None:
        settings.check(feed, self._given_args, is_training, self._warn)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if is_feed(dataset):  # given to `evaluate`
            self._check_options(dataset, is_training=False)
        if is_feed(dataset) or isinstance(dataset, Placeholder):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        super()._reject_skip_prepare_without_labels({k: v for k, v in datasets.items() if not is_feed(v)}, *args)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's own collator only pads and keeps documents apart, which a feed does by itself."""
        collator = self.data_collator
        if self._trls_collator and collator in (self._trls_collator, transformers.default_data_collator):
            collator = transformers.default_data_collator if is_feed(dataset) else self._trls_collator
        with _replaced(self, "data_collator", collator):
            return super()._get_dataloader(dataset, *args, **kwargs)

    # The loss and the logs

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if cause := loss.obstacle(self, self._bare_model):
            self._warn(f"SFTTrainer takes TRL's own loss, which synchronizes with the GPU, since {cause}")
            inputs = batches.following_labels(self._warn, self._with_mask(inputs))
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        batch = self._with_mask(inputs) if self.aux_loss_enabled else dict(inputs)  # padding has no router loss
        forward = loss.run(self, model, batch, with_logits=return_outputs)
        if not (self._mean and self._mean.is_repeating):
            has_own_rows = not self._mean or self._mean.has_own_rows
            self._pending.add(self, forward.scores, self._tokens_in(inputs), forward.router_loss, has_own_rows)
        result = loss.of_step(self, forward, num_items_in_batch)
        return (result, forward.outputs) if return_outputs else result

    def _with_mask(self, inputs: Any) -> batches.Batch:
        """The attention mask of TRL's collator, which packed rows do not have."""
        feed = self._feed_in_use
        if feed is None or "position_ids" in inputs or "attention_mask" in inputs:
            return dict(inputs)
        mask = batches.real_tokens(inputs, feed.contents().pad_id).long()
        mask[:, 0].fill_(1)  # a rank's last batch may be all padding, and a router's loss divides by the mask's sum
        return inputs | {"attention_mask": mask}

    def _tokens_in(self, inputs: Any) -> torch.Tensor:
        if "attention_mask" in inputs:
            return inputs["attention_mask"].sum()
        if (feed := self._feed_in_use) is not None:
            return batches.real_tokens(inputs, feed.contents().pad_id).sum()
        return inputs["input_ids"].new_full((), inputs["input_ids"].numel())  # TRL counts packed rows' padding

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self._pending.hand_over(self)
        super().log(logs, start_time)
