"""Trainer's overrides, which build loaders from feeds and adapt the loss, the optimizer and evaluation to them."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from accelerate.data_loader import SeedableRandomSampler

from fastfeed.feed import FastFeed, Feed, StreamFeed
from fastfeed.integrations.accelerate import Loader
from fastfeed.integrations.trainer import batches, checkpoints, collators, settings, walks
from fastfeed.integrations.trainer.evaluation import MeanOverTargets
from fastfeed.models import inside_peft, is_fused
from fastfeed.models.head import router
from fastfeed.models.head import targets as counts
from fastfeed.models.packing import guard, probe
from fastfeed.notices import collected, notice
from fastfeed.optim.adamw import SKIPPED
from fastfeed.upstream.torch import uncompiled
from fastfeed.upstream.transformers import set_train_batch_size, train_batch_size

# A subclass that overrides one of these methods may use any column.
BATCH_READERS = (
    "compute_loss",
    "training_step",
    "prediction_step",
    "get_batch_samples",
    "_prepare_inputs",
    "_set_signature_columns_if_needed",
)
NO_LOGITS = re.compile("NoneType|'logits'|tuple index|tensor of dimension 0")  # errors from reading absent logits


class StreamLoader(Loader):
    def set_epoch(self, epoch: int) -> None:
        """Does nothing. Trainer resumes a loader with no length in its first epoch, so the stream counts its own."""


class Trainer(transformers.Trainer):
    """`train_dataset`, `eval_dataset` and `predict` take a feed, whose batch size replaces the arguments'.

    Evaluation is not shuffled, whatever the feed's `shuffle`, and its loss is the mean over targets. Anything that is
    not a feed is left to transformers' Trainer. The manual says what becomes of each setting.
    """

    gather_function: Any
    _saved_record: checkpoints.Record | None = None  # from the checkpoint that `train` was given
    _warnings: frozenset[str] = frozenset()  # those that have been given
    _handed_over: tuple[tuple[Feed, Any, Feed], ...] = ()  # a given feed, a collator, and the feed made of the two
    _evaluating: Any = None  # the loader of the evaluation in progress
    _mean: MeanOverTargets | None = None  # set during the evaluation of a feed
    _flops_a_token = 0  # counted once in each run
    _adamw: Any = None  # the optimizer, if fastfeed's has replaced the default

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self._warning_once():
            for data in eval_sets(self.eval_dataset):
                if isinstance(data, Feed):
                    self._edits_for(self._collated(data), is_training=False)  # to refuse now, and not after an epoch
        if isinstance(self.train_dataset, Feed):
            rows = self.train_dataset.batch_size or self.args.train_batch_size
            set_train_batch_size(self, rows)  # auto_find_batch_size starts from this
            self._saved_record = checkpoints.saved_record(resume_from_checkpoint, self.train_dataset, self.args)
        # Resuming a stream sets `ignore_data_skip` for a while, and the run may fail meanwhile.
        keeping_the_setting = replaced(self.args, "ignore_data_skip", self.args.ignore_data_skip)
        with self._checking_calls(), keeping_the_setting, self._with_quick_walks():
            return super().train(resume_from_checkpoint, *args, **kwargs)

    @contextlib.contextmanager
    def _with_quick_walks(self) -> Iterator[None]:
        self._flops_a_token = 0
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

    # Loaders

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        if is_training:
            self.remove_callback(checkpoints.RecordKeeper)
        if not isinstance(dataset, Feed):
            return super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        with self._warning_once():
            feed = self._collated(dataset)
            edit = functools.partial(batches.edited, self._edits_for(feed, is_training))
            feed = self._in_subclass_order(feed, "_get_train_sampler" if is_training else "_get_eval_sampler")
            feed = self._for_training(feed) if is_training else self._for_evaluation(feed)
        kind = StreamLoader if isinstance(feed, StreamFeed) else Loader
        return kind(feed, evaluation=not is_training, edit=edit)

    def _collated(self, feed: Feed) -> Feed:
        """Returns the feed, or a copy whose batches `data_collator` has made if edits cannot replace that."""
        collator = self.data_collator
        if not isinstance(feed, FastFeed) or not collators.must_run(collator, feed, self.processing_class):
            return feed
        for given, its_collator, made in self._handed_over:  # loaders are built again for each evaluation
            if given is feed and its_collator is collator:
                return made
        made = feed.with_collator(self._get_collator_with_removed_columns(collator), settings.workers(self.args))
        self._handed_over += ((feed, collator, made),)
        return made

    def _in_subclass_order(self, feed: Feed, method: str) -> Feed:
        """Returns a copy of the feed with the sampler that a subclass makes in this method, if it has its own."""
        if not self._overrides(method):
            return feed
        if not isinstance(feed, FastFeed) or feed.contents().sampled:
            raise ValueError(f"this feed has an order of its own, so {method} cannot choose one; leave out either")
        with replaced(self, "train_dataset" if method == "_get_train_sampler" else "eval_dataset", feed.dataset):
            sampler = getattr(self, method)(feed.dataset)
        if isinstance(sampler, torch.utils.data.RandomSampler) and self.accelerator.use_seedable_sampler:
            drawn = sampler.data_source, sampler.replacement, sampler.num_samples, sampler.generator
            sampler = SeedableRandomSampler(*drawn, data_seed=self.args.data_seed)  # as `prepare` does to a DataLoader
        return feed if sampler is None else feed.with_sampler(sampler)

    def _for_training(self, feed: Feed) -> Feed:
        sampling = settings.training_sampling(feed.sampling(), feed.contents(), self.args)
        saved = self._saved_record
        if saved:
            sampling = checkpoints.in_saved_order(sampling, saved)
        if feed.batch_sampler is not None:
            settings.check_whole_batches(self.args)
        else:
            if not (self.args.auto_find_batch_size and self.is_in_train):
                set_train_batch_size(self, feed.batch_size)
            settings.adopt_batch_size(self.args, "per_device_train_batch_size", feed.batch_size)
            rows = settings.rows_a_rank(train_batch_size(self), feed.next_pass().world_size, self.args)
            feed = feed.with_sampling(sampling._replace(batch_size=rows))
        if isinstance(feed, StreamFeed) and not self.is_in_train:  # only `train` may change `ignore_data_skip`
            saved = None
        feed, callback = checkpoints.start(feed, saved, self.args)
        self.add_callback(callback)
        return feed

    def _for_evaluation(self, feed: Feed) -> Feed:
        if feed.batch_sampler is not None:
            settings.check_whole_batches(self.args)
            return feed.for_evaluation()
        own = feed.sampling()
        settings.adopt_batch_size(self.args, "per_device_eval_batch_size", feed.batch_size)
        rows = settings.rows_a_rank(feed.batch_size, feed.next_pass().world_size, self.args)
        drop_last = own.drop_last or self.args.dataloader_drop_last
        return feed.with_sampling(own._replace(batch_size=rows, drop_last=drop_last)).for_evaluation()

    def _check_settings(self, feed: Feed, is_training: bool) -> None:
        settings.check_model(self._bare_model, feed.contents())
        parallelism = getattr(self.accelerator, "parallelism_config", None)
        settings.check_parallelism(parallelism, self.get_tp_size(), feed.next_pass().world_size, self.args)
        if getattr(self.args, "predict_with_generate", False) and not self._generates:
            notice(
                "Trainer ignores predict_with_generate=True; import Seq2SeqTrainer from fastfeed.integrations.trainer"
            )
        if self._generates and not is_training:
            settings.check_generation(feed.contents())
        settings.leave_data_parallel(self.args, trains_on_dataset=not isinstance(self.train_dataset, Feed | None))
        if is_fused(self._bare_model) and self.args.gradient_accumulation_steps == self.args.world_size == 1:
            counts.hush(self._bare_model)

    def _edits_for(self, feed: Feed, is_training: bool) -> list[batches.Edit]:
        """Refuses what a feed cannot do, and returns the edits that make its batches those of Trainer's own loader."""
        self._check_settings(feed, is_training)
        contents = feed.contents()
        if contents.collated:
            return []
        selection = []
        if not self._overrides(*BATCH_READERS):
            self._set_signature_columns_if_needed()  # Trainer's error for an empty batch names these
            selection = batches.column_edits(self._bare_model, self._used_columns())
        collation = collators.edits_for(self.data_collator, contents)

        if not contents.causal:
            takes_doubles = any(weight.dtype == torch.float64 for weight in self._bare_model.parameters())
            return selection + collation + ([] if takes_doubles else [batches.without_doubles])
        if self.compute_loss_func is not None:
            collation.append(batches.with_targets_within_rows)
        edits = collation + selection  # the collation reads `shift_labels`, which the selection may drop
        if self._learns_prompts:
            edits.append(batches.without_targets)  # PEFT lengthens only `labels`
        if contents.packed:
            if fault := probe.adapter_fault(self.accelerator.unwrap_model(self.model, keep_torch_compile=False)):
                raise ValueError(probe.refusal(self._bare_model, fault))
            edits.append(self._keep_documents_apart)
        return edits

    def _used_columns(self) -> set[str] | None:
        """Returns the columns to keep, or None to keep them all."""
        if self._overrides(*BATCH_READERS) or not self.args.remove_unused_columns:
            return None
        return batches.used_columns(self._bare_model, self.label_names)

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

    # The optimizer

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        chosen = None if self._overrides("get_optimizer_cls_and_kwargs") else settings.default_optimizer(self)
        if chosen is None:
            return super().create_optimizer(*args, **kwargs)
        with replaced(self, "optimizer_cls_and_kwargs", chosen):
            self._adamw = super().create_optimizer(*args, **kwargs)
        return self._adamw

    def _clips_in_step(self) -> bool:
        """Returns whether fastfeed's AdamW clips inside its step, and sets its `max_grad_norm` to match."""
        in_use = getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's wrapper
        if in_use is not self._adamw or self._adamw is None:
            return False
        in_step = not (self._overrides("_clip_grad_norm", "_get_grad_norm") or settings.has_gradient_callback(self))
        self._adamw.max_grad_norm = self.args.max_grad_norm if in_step and self.args.max_grad_norm > 0 else None
        return in_step

    def _clip_grad_norm(self, model: Any) -> Any:
        return None if self._clips_in_step() else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        return None if self._clips_in_step() else super()._get_grad_norm(model, grad_norm)

    def _maybe_log_save_evaluate(self, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if grad_norm is None and self._adamw is not None:
            grad_norm = self._adamw.grad_norm
            may_skip = self._adamw.max_grad_norm and not self.args.fp16  # in fp16, overflows are usual
            if may_skip and self.control.should_log and grad_norm is not None and not grad_norm.isfinite():
                self._warn(SKIPPED)
        return super()._maybe_log_save_evaluate(loss, grad_norm, *args, **kwargs)

    # Evaluation

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        with replaced(self, "_evaluating", dataloader), self._checking_calls():
            if not isinstance(dataloader, Loader):
                return super().evaluation_loop(dataloader, *args, **kwargs)
            if self.args.world_size > 1 and self.gather_function == self.accelerator.gather:
                self.gather_function = self.accelerator.gather_for_metrics  # Seq2SeqTrainer's would keep the repeats
            rows = dataloader.batch_size or self.args.per_device_eval_batch_size
            with replaced(self.args, "per_device_eval_batch_size", rows):
                if self._generates:
                    return super().evaluation_loop(dataloader, *args, **kwargs)
                return self._loop_over_targets(dataloader, *args, **kwargs)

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

    # Shared by the parts above

    @property
    def _bare_model(self) -> torch.nn.Module:
        """The model inside the wrappers of DDP, torch.compile and PEFT."""
        if is_fused(inner := inside_peft(uncompiled(self.model))):  # accelerate would look at every module
            return inner
        return inside_peft(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))

    @functools.cached_property
    def _keep_documents_apart(self) -> batches.KeepDocumentsApart:
        return batches.KeepDocumentsApart(self)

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
        ours = Seq2SeqTrainer.__mro__
        return any(name in vars(kind) for kind in type(self).__mro__ if kind not in ours for name in methods)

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


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """Takes feeds as `Trainer` does. With `predict_with_generate`, `eval_loss` stays a mean of batch means."""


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
