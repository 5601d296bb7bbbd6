"""What the parts of fastfeed's Trainer all ask: which model, feed and subclass are in use."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from fastfeed.feed import Feed
from fastfeed.integrations.accelerate import Loader
from fastfeed.models import inside_peft, is_fused
from fastfeed.notices import collected, notice
from fastfeed.upstream.torch import uncompiled

# A subclass that overrides one of these methods may use any column.
BATCH_READERS = (
    "compute_loss",
    "training_step",
    "prediction_step",
    "get_batch_samples",
    "_prepare_inputs",
    "_set_signature_columns_if_needed",
)


class BaseTrainer(transformers.Trainer):
    _warnings: frozenset[str] = frozenset()  # those that have been given
    _handed_over: tuple[tuple[Feed, Any, Feed], ...] = ()  # a given feed, a collator, and the feed made of the two
    _evaluating: Any = None  # the loader of the evaluation in progress

    @property
    def _unwrapped_model(self) -> torch.nn.Module:
        """The model inside the wrappers of DDP and torch.compile."""
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    @property
    def _bare_model(self) -> torch.nn.Module:
        """The model inside PEFT's wrapper too."""
        if is_fused(inner := inside_peft(uncompiled(self.model))):  # accelerate would look at every module
            return inner
        return inside_peft(self._unwrapped_model)

    @property
    def _learns_prompts(self) -> bool:
        return getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False)

    @property
    def _feed_in_use(self) -> Feed | None:
        """The feed that the current batch came from, or None if it came from a dataset."""
        if self._evaluating is not None:
            return self._evaluating.feed if isinstance(self._evaluating, Loader) else None
        for given, collator, made in self._handed_over:
            if given is self.train_dataset and collator is self.data_collator:
                return made
        return self.train_dataset if isinstance(self.train_dataset, Feed) else None

    @property
    def _generates(self) -> bool:
        can_generate = isinstance(self, transformers.Seq2SeqTrainer) or self._overrides("prediction_step")
        return can_generate and getattr(self.args, "predict_with_generate", False)

    def _overrides(self, *methods: str) -> bool:
        """Returns whether a subclass overrides one of these methods."""
        others = [kind for kind in type(self).__mro__ if kind not in transformers.Seq2SeqTrainer.__mro__]
        subclasses = [kind for kind in others if kind.__module__.rpartition(".")[0] != __package__]
        return any(name in vars(kind) for kind in subclasses for name in methods)

    def _warn(self, message: str) -> None:
        """Gives each warning once for each trainer, though loaders are built again for each evaluation."""
        if message not in self._warnings:
            self._warnings |= {message}
            notice(message)

    @contextlib.contextmanager
    def _warning_once(self) -> Iterator[None]:
        """Passes the block's notices through `_warn`, even if it raises. The block calls `notice`, not `_warn`."""
        messages: list[str] = []
        try:
            with collected() as messages:
                yield
        finally:
            for message in messages:
                self._warn(message)


def eval_sets(data: Any) -> list[Any]:
    """Lists the sets in an `eval_dataset`, which may be one set, a dict of them, or None."""
    return list(data.values()) if isinstance(data, dict) else [] if data is None else [data]


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute on the instance for the length of the block."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
