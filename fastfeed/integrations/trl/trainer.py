"""SFTTrainer's overrides, which keep feeds away from TRL's data preparation and take the loss from the fused head."""

import contextlib
import copy
import inspect
from typing import Any

import datasets
import jinja2
import torch
import transformers
import trl
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from fastfeed.feed import Feed
from fastfeed.integrations.trainer import Trainer, batches
from fastfeed.integrations.trainer.base import eval_sets, replaced
from fastfeed.integrations.trl import loss, settings
from fastfeed.models import fuse, is_fused
from fastfeed.models.head import targets


class Placeholder(datasets.Dataset):
    """One row in a feed's place, since TRL's constructor takes only datasets. It is never trained on."""


class SFTTrainer(Trainer, trl.SFTTrainer):
    """`train_dataset` and `eval_dataset` take a feed, or a dataset as in TRL. The other arguments are TRL's.

    It fuses the model, and takes the loss and TRL's metrics from the fused head. On a feed, that adds no
    synchronization to a step. The manual says what becomes of each option.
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
        self._pending = loss.PendingMetrics()
        # TRL changes some options in place, so the checks read a copy. Without a config, its class has the defaults.
        self._given_args: Any = copy.copy(args) if isinstance(args, trl.SFTConfig) else trl.SFTConfig
        has_feeds = False
        for number, data in enumerate([train_dataset, *eval_sets(eval_dataset)]):
            if isinstance(data, Feed):
                self._check_options(data, is_training=number == 0)
                has_feeds = True
        construct = self._init_on_feeds if has_feeds else super().__init__
        construct(model, args, data_collator, train_dataset, eval_dataset, *others, **options)
        self._trls_collator = self.data_collator if data_collator is None else None
        if self._trls_collator and has_feeds:
            self.data_collator = transformers.default_data_collator
        if not is_fused(self._bare_model):
            fuse(self._bare_model)

    def _init_on_feeds(
        self, model: Any, args: Any, collator: Any, train: Any, held_out: Any, *others: Any, **options: Any
    ) -> None:
        named = inspect.signature(trl.SFTTrainer).bind(model, args, collator, train, held_out, *others, **options)
        if named.arguments.get("formatting_func") is not None:
            self._warn("formatting_func does not run on a feed; leave it out, and build the feed on what it returns")
        # TRL chooses its masks by the training set's first row, and applies them to the datasets that it evaluates on.
        dataset = next((each for each in (train, *eval_sets(held_out)) if not isinstance(each, Feed | None)), None)
        row = {"input_ids": [0], "labels": [0]} if dataset is None else next(iter(dataset))
        placeholder = Placeholder(datasets.Dataset.from_list([row]).data)
        # TRL would refuse a row that is no conversation. The feeds' own masks have been checked.
        hides_masking = dataset is None and getattr(args, "assistant_only_loss", False)
        with replaced(args, "assistant_only_loss", False) if hides_masking else contextlib.nullcontext():
            data = [_without_feeds(each, placeholder) for each in (train, held_out)]
            super().__init__(model, args, collator, *data, *others, **options)
        self.train_dataset = _with_feeds_back(self.train_dataset, train)
        self.eval_dataset = _with_feeds_back(self.eval_dataset, held_out)
        if isinstance(train, Feed):
            _stop_at_end_of_turn(self._bare_model, self.processing_class, train)

    # Feeds need none of TRL's preparation

    def _check_options(self, feed: Feed, is_training: bool) -> None:
        with self._warning_once():
            settings.check(feed, self._given_args, is_training)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(dataset, Feed):  # it was given to `evaluate`
            self._check_options(dataset, is_training=False)
        if isinstance(dataset, Feed | Placeholder):
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)

    def _reject_skip_prepare_without_labels(self, sets: dict[str, Any], *args: Any) -> None:
        others = {name: data for name, data in sets.items() if not isinstance(data, Feed)}
        super()._reject_skip_prepare_without_labels(others, *args)

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Uses TRL's own collator only for datasets. It pads and keeps documents apart, which a feed does by itself."""
        collator = self.data_collator
        if self._trls_collator and collator in (self._trls_collator, transformers.default_data_collator):
            collator = transformers.default_data_collator if isinstance(dataset, Feed) else self._trls_collator
        with replaced(self, "data_collator", collator):
            return super()._get_dataloader(dataset, *args, **kwargs)

    # The loss and the logs

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if cause := loss.obstacle(self, self._bare_model):
            self._warn(f"SFTTrainer takes TRL's own loss, which synchronizes with the GPU, since {cause}")
            inputs = targets.following_labels(self._with_mask(inputs))
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        scored = loss.score(self, model, dict(inputs), with_logits=return_outputs)
        if not (self._mean and self._mean.is_repeating):
            has_own_rows = not self._mean or self._mean.has_own_rows
            self._pending.add(self, scored, self._tokens_in(inputs), has_own_rows)
        result = loss.share_of_step(self, scored, num_items_in_batch)
        return (result, scored.outputs) if return_outputs else result

    def _with_mask(self, inputs: Any) -> batches.Batch:
        """Adds the attention mask that TRL's collator would make. Packed rows have none."""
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
        self._pending.flush(self)
        super().log(logs, start_time)


def _without_feeds(data: Any, placeholder: Placeholder) -> Any:
    if isinstance(data, dict):
        return {name: _without_feeds(each, placeholder) for name, each in data.items()}
    return placeholder if isinstance(data, Feed) else data


def _with_feeds_back(prepared: Any, given: Any) -> Any:
    if isinstance(given, dict):
        return {name: _with_feeds_back(prepared[name], each) for name, each in given.items()}
    return given if isinstance(given, Feed) else prepared


def _stop_at_end_of_turn(model: Any, tokenizer: Any, feed: Feed) -> None:
    """Makes generation stop at the token that ends a turn, as TRL does for chats, if the first batch learns it."""
    try:
        token = get_chat_template_end_of_turn_token_id(tokenizer) if tokenizer.chat_template else None
    except jinja2.TemplateError:  # the template refuses TRL's trial conversation, and the feed does not need it
        return
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or [])
    if token is not None and token not in stops and (feed.first_batch()["labels"] == token).any():
        model.generation_config.eos_token_id = [*stops, token]
