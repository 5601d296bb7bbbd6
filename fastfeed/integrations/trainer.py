"""transformers' Trainer, taking feeds where it takes datasets."""

from typing import Any

import transformers

from fastfeed.feed import FastFeed
from fastfeed.integrations.accelerate import loader

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """`train_dataset`, `eval_dataset` and `predict` take a FastFeed, whose batch size replaces the arguments'.

    Evaluation is not shuffled, whatever the feed's `shuffle`. Anything else goes to the stock Trainer.
    """

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        if not isinstance(dataset, FastFeed):
            return super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        if is_training:
            self.args.per_device_train_batch_size = self._train_batch_size = dataset.batch_size
            self.remove_callback(_NameEpochs)
            self.add_callback(_NameEpochs(dataset))
        else:
            self.args.per_device_eval_batch_size = dataset.batch_size
        return loader(dataset, evaluation=not is_training)


class _NameEpochs(transformers.TrainerCallback):
    """On resuming, some versions of Trainer tell the epoch only to a loader that has no `set_epoch`."""

    def __init__(self, feed: FastFeed) -> None:
        self._feed = feed

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._feed.set_epoch(int(state.epoch or 0))
