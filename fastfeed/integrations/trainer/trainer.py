"""transformers' trainers, taking feeds where they take datasets."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from fastfeed.feed import Feed, StreamFeed
from fastfeed.integrations.accelerate import Loader
from fastfeed.integrations.trainer import batches, collators, handover, optimizer, packing, resume, settings, streams
from fastfeed.integrations.trainer.eval_loss import MeanOverTargets
from fastfeed.models import inside_peft, is_fused
from fastfeed.models.head import counts
from fastfeed.notices import notice
from fastfeed.optim.adamw import SKIPPED
from fastfeed.upstream.transformers import set_train_batch_size, train_batch_size, use_one_gpu

__all__ = ["Seq2SeqTrainer", "Trainer"]

# A subclass that has one of these of its own may use any column.
READ_BATCHES = (
    "compute_loss",
    "training_step",
    "prediction_step",
    "get_batch_samples",
    "_prepare_inputs",
    "_set_signature_columns_if_needed",
)
NO_LOGITS = re.compile("NoneType|'logits'|tuple index|tensor of dimension 0")  # however a subclass asks for them


class Trainer(transformers.Trainer):
    """`train_dataset`, `eval_dataset` and `predict` take a feed, whose batch size replaces the arguments'.

    Evaluation is not shuffled, whatever the feed's `shuffle`, and its loss is the mean over targets. Anything that is
    not a feed goes to the stock Trainer. docs/trainer.md says what becomes of each setting.
    """

    _saved_order: resume.Record | None = None  # that of the checkpoint which `train` was given
    _warnings: frozenset[str] = frozenset()
    gather_function: Any
    _evaluating: Any = None  # the loader of the evaluation in progress
    _mean: MeanOverTargets | None = None
    _adamw: Any = None  # the optimizer, if it is fastfeed's in place of the default

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        held_out = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for feed in held_out:
            if isinstance(feed, Feed):
                self._edits_for(self._collated(feed), is_training=False)  # to refuse now, and not after an epoch
        if isinstance(self.train_dataset, Feed):
            set_train_batch_size(self, self.train_dataset.batch_size)  # where auto_find_batch_size starts
            self._saved_order = resume.saved_record(resume_from_checkpoint, self.train_dataset, self.args)
        with (
            self._watching_subclass_calls(),
            streams.resuming(self.train_dataset, self._saved_order, self.args),
        ):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    # Loaders

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        if is_training:
            self.remove_callback(resume.FollowTraining)
        if not isinstance(dataset, Feed):
            return super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)
        dataset = self._collated(dataset)
        edit = functools.partial(batches.edited, self._edits_for(dataset, is_training))
        feed = self._for_training(dataset) if is_training else self._for_evaluation(dataset)
        kind = streams.StreamLoader if isinstance(feed, StreamFeed) else Loader
        return kind(feed, evaluation=not is_training, edit=edit)

    def _collated(self, feed: Feed) -> Feed:
        """The feed, with batches that `data_collator` has made if it takes that to honour it."""
        if isinstance(feed, StreamFeed):
            return feed
        if feed.contents().collated:
            handover.check_one_collator(feed, self.data_collator, self.processing_class)
            return feed
        keeps_all = self._overrides(*READ_BATCHES) or not self.args.remove_unused_columns
        used = None if keeps_all else batches.used_columns(self._bare_model, self.label_names)
        return self._handover.feed_for(feed, self.data_collator, used, self._warn)

    def _for_training(self, feed: Feed) -> Feed:
        sampling = settings.for_training(feed.sampling(), feed.contents(), self.args, self._warn)
        if self._saved_order:
            sampling = resume.in_saved_order(sampling, self._saved_order, self._warn)
        if not (self.args.auto_find_batch_size and self.is_in_train):
            set_train_batch_size(self, feed.batch_size)
        settings.adopt_batch_size(self.args, "per_device_train_batch_size", feed.batch_size, self._warn)
        rows = settings.rows_a_rank(train_batch_size(self), feed.next_pass().world_size, self.args)
        feed = feed.with_sampling(sampling._replace(batch_size=rows))
        if isinstance(feed, StreamFeed):
            self.add_callback(streams.start(feed, self._saved_order if self.is_in_train else None, self.args))
            return feed
        if self._saved_order:
            resume.check_step_size(feed, self.args, self._saved_order, self._warn)
            if "mixture" in self._saved_order:
                feed = feed.with_past_weights(self._saved_order["mixture"])
        self.add_callback(resume.FollowTraining(feed))
        return feed

    def _for_evaluation(self, feed: Feed) -> Feed:
        own = feed.sampling()
        settings.adopt_batch_size(self.args, "per_device_eval_batch_size", feed.batch_size, self._warn)
        rows = settings.rows_a_rank(feed.batch_size, feed.next_pass().world_size, self.args)
        drop_last = own.drop_last or self.args.dataloader_drop_last
        return feed.with_sampling(own._replace(batch_size=rows, drop_last=drop_last)).for_evaluation()

    def _edits_for(self, feed: Feed, is_training: bool) -> list[batches.Edit]:
        """Refuses what a feed cannot do, and returns what turns its batches into those that Trainer would make."""
        contents = feed.contents()
        layout = getattr(self.accelerator, "parallelism_config", None)
        settings.check_model(self._bare_model, contents)
        batches.check_left_out(self._bare_model, contents.left_out)
        settings.check_layout(layout, self.get_tp_size(), feed.next_pass().world_size, self.args)
        if self._generates and not is_training:
            settings.check_generation(contents)
        self._leave_data_parallel()
        if is_fused(self._bare_model) and self.args.gradient_accumulation_steps == self.args.world_size == 1:
            counts.hush(self._bare_model)
        sampler = "_get_train_sampler" if is_training else "_get_eval_sampler"
        if self._overrides(sampler):
            self._warn(f"a feed orders its own rows, so {sampler} is not called; remove it, or pass a dataset")

        if contents.collated:
            return []
        selection = self._column_selection()

        def first_batch() -> batches.Batch:
            return batches.edited(selection, feed.first_batch())

        collation = collators.edits_for(self.data_collator, contents, first_batch, self._warn)
        if not contents.causal:
            return selection + collation + batches.in_single_precision(self._bare_model)
        if self.compute_loss_func is not None:
            collation.append(batches.targets_within_rows)
        edits = collation + selection  # they read `shift_labels`, which the model may not take
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            edits.append(batches.without_targets)  # PEFT lengthens `labels` alone
        if contents.packed:
            packing.check_adapters(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))
            edits.append(self._keep_apart)
        return edits

    def _column_selection(self) -> list[batches.Edit]:
        if self._overrides(*READ_BATCHES):
            return []
        self._set_signature_columns_if_needed()  # Trainer names them if none is left
        return batches.for_model(self._bare_model, self.label_names, self.args.remove_unused_columns)

    def _leave_data_parallel(self) -> None:
        """DataParallel scales the loss whenever a batch has too few rows to reach every card."""
        cards = self.args.n_gpu
        if cards <= 1:
            return
        cure = f"start the script with `torchrun --nproc-per-node {cards}`, or name one card in CUDA_VISIBLE_DEVICES"
        if self.train_dataset is not None and not isinstance(self.train_dataset, Feed):
            raise ValueError(f"a feed does not work under DataParallel, which Trainer uses on {cards} cards; {cure}")
        self._warn(f"a feed does not use DataParallel, so only 1 of the {cards} cards works; {cure}")
        use_one_gpu(self.args)

    # The loss

    @contextlib.contextmanager
    def _watching_subclass_calls(self) -> Iterator[None]:
        """A subclass calls the model as it likes. A fused model sees to that by itself."""

        @torch.compiler.disable
        def before_forward(model: Any, args: tuple[Any, ...], kwargs: batches.Batch) -> Any:
            packing.check_call(model, args, kwargs)
            return args, batches.following_labels(self._warn, kwargs)

        with contextlib.ExitStack() as hooks:
            if self._feed_in_use is not None and self._overrides(*READ_BATCHES) and not is_fused(self._bare_model):
                hooks.enter_context(self.model.register_forward_pre_hook(before_forward, with_kwargs=True))
            yield

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        items = super()._get_num_items_in_batch(batch_samples, device)
        if self._feed_in_use is None or not isinstance(items, torch.Tensor):
            return items
        if self._mean is not None:
            items = self._mean.targets(batch_samples[0])
        elif self.args.average_tokens_across_devices or self.get_tp_size() == 1:
            items = items.long()  # it is a whole number, and as a float FSDP2 would cast it to 16 bits
        return counts.divisor(items).to(device)

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        smoother = self.label_smoother
        if self._feed_in_use is None or smoother is None or self.compute_loss_func or "shift_labels" not in inputs:
            return super().compute_loss(model, inputs, *args, **kwargs)
        inputs = dict(batches.following_labels(self._warn, inputs))
        targets = inputs.pop("shift_labels")

        def smooth(outputs: Any, labels: torch.Tensor, shift_labels: bool = False, **options: Any) -> torch.Tensor:
            return smoother(outputs, targets, **options)  # shifting `labels` would lose the target in the next row

        with _replaced(self, "label_smoother", smooth):
            return super().compute_loss(model, inputs, *args, **kwargs)

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().training_step(model, inputs, *args, **kwargs)
        except (TypeError, AttributeError, KeyError, IndexError) as error:
            if type(error).__module__ != "builtins":
                raise
            if error.args == ("attention_mask",) and self._feed_in_use and self._feed_in_use.contents().causal:
                raise KeyError(
                    "attention_mask: language-model batches are padded on the right, and carry none; "
                    "to keep every column as it is, build the feed on as_columns(data)"
                ) from error
            if not (NO_LOGITS.search(str(error)) and is_fused(self._bare_model)):
                raise
            raise type(error)(
                f"{error}; was this for the logits? A fused model returns none when it is given labels; "
                "call it with skip_logits=False and read `outputs.logits`, or leave out fuse()"
            ) from error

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
        chosen = None if self._overrides("get_optimizer_cls_and_kwargs") else optimizer.in_place_of_default(self)
        if chosen is None:
            return super().create_optimizer(*args, **kwargs)
        with _replaced(self, "optimizer_cls_and_kwargs", chosen):
            self._adamw = super().create_optimizer(*args, **kwargs)
        return self._adamw

    def _clips_in_step(self) -> bool:
        """It also tells the optimizer."""
        in_use = getattr(self.optimizer, "optimizer", self.optimizer)  # inside accelerate's wrapper
        if in_use is not self._adamw or self._adamw is None:
            return False
        in_step = not (self._overrides("_clip_grad_norm", "_get_grad_norm") or optimizer.has_gradient_callback(self))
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
        with _replaced(self, "_evaluating", dataloader), self._watching_subclass_calls():
            if not isinstance(dataloader, Loader):
                return super().evaluation_loop(dataloader, *args, **kwargs)
            if self.args.world_size > 1 and self.gather_function == self.accelerator.gather:
                self.gather_function = self.accelerator.gather_for_metrics  # Seq2SeqTrainer's keeps the repeated rows
            with _replaced(self.args, "per_device_eval_batch_size", dataloader.batch_size):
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
            _replaced(self, "_mean", mean),
            _replaced(self, "prediction_step", mean),  # around a subclass's own, which need not call the stock one
            _replaced(self.args, "average_tokens_across_devices", False),  # each rank gives the mean of its own batch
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

    @property
    def _bare_model(self) -> torch.nn.Module:
        return inside_peft(self.accelerator.unwrap_model(self.model, keep_torch_compile=False))

    @functools.cached_property
    def _keep_apart(self) -> packing.KeepApart:
        return packing.KeepApart(self)

    @functools.cached_property
    def _handover(self) -> handover.Handover:
        return handover.Handover()

    @property
    def _feed_in_use(self) -> Feed | None:
        """The feed that the present batch came from, if one did."""
        if self._evaluating is not None:
            return self._evaluating.feed if isinstance(self._evaluating, Loader) else None
        return self.train_dataset if isinstance(self.train_dataset, Feed) else None

    @property
    def _generates(self) -> bool:
        asked = getattr(self.args, "predict_with_generate", False)
        if asked and not isinstance(self, transformers.Seq2SeqTrainer) and not self._overrides("prediction_step"):
            self._warn(
                "Trainer ignores predict_with_generate=True; import Seq2SeqTrainer from fastfeed.integrations.trainer"
            )
            return False
        return asked

    def _overrides(self, *methods: str) -> bool:
        """Whether the user's subclass has one of these of its own."""
        ours = Seq2SeqTrainer.__mro__
        return any(name in vars(kind) for kind in type(self).__mro__ if kind not in ours for name in methods)

    def _warn(self, message: str) -> None:
        """Once for each trainer, though loaders are built again for each evaluation."""
        if message not in self._warnings:
            self._warnings |= {message}
            notice(message)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """The same for `transformers.Seq2SeqTrainer`. With `predict_with_generate`, the loss is averaged as it does."""


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)
