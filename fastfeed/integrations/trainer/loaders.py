"""Build Trainer's loaders from feeds, with the order and the batches that its settings and its collator ask for."""

import functools
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler

from fastfeed.backends import toolchain
from fastfeed.feed import FastFeed, Feed, StreamFeed
from fastfeed.integrations.accelerate import Loader
from fastfeed.integrations.trainer import batches, checkpoints, collators, settings
from fastfeed.integrations.trainer.base import BATCH_READERS, BaseTrainer, eval_sets, replaced
from fastfeed.models import is_fused
from fastfeed.models.attention import varlen
from fastfeed.models.head import targets as counts
from fastfeed.models.packing import probe, verdict
from fastfeed.notices import notice
from fastfeed.upstream.transformers import implementation_of, set_train_batch_size, train_batch_size


class StreamLoader(Loader):
    def set_epoch(self, epoch: int) -> None:
        """Does nothing. Trainer resumes a loader with no length in its first epoch, so the stream counts its own."""


class FeedLoaders(BaseTrainer):
    _saved_record: checkpoints.Record | None = None  # from the checkpoint that `train` was given
    _probed: tuple[int, str | None] | None = None  # the model and the attention that keep documents apart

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
        with replaced(self.args, "ignore_data_skip", self.args.ignore_data_skip):
            return super().train(resume_from_checkpoint, *args, **kwargs)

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
            selection = batches.column_edits(self._bare_model, self.label_names, self.args.remove_unused_columns)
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
            if fault := probe.adapter_fault(self._unwrapped_model):
                raise ValueError(probe.refusal(self._bare_model, fault))
            edits.append(self._keep_documents_apart)
        return edits

    def _keep_documents_apart(self, batch: batches.Batch) -> batches.Batch:
        """Gives flash attention a packed batch's offsets, and refuses a model that would mix its documents.

        The first batch probes the model, which by then is sharded and on its device. A fused model does this itself.
        """
        if is_fused(inner := self._bare_model):
            return batch
        config = getattr(inner, "config", None)
        if obstacle := verdict.too_long(config, batch["position_ids"].shape[1]):
            raise ValueError(obstacle)
        if (subject := (id(inner), implementation_of(config))) != self._probed:
            self._probe(inner)
            self._probed = subject
        return batch | varlen.flash_arguments(batch["position_ids"]) if varlen.is_flash(config) else batch

    def _probe(self, inner: torch.nn.Module) -> None:
        if "position_ids" not in batches.forward_parameters(inner) and not batches.takes_any_keyword(inner):
            raise ValueError(probe.refusal(inner, "takes no position_ids, by which packed documents are told apart"))
        model = self.model if self.is_fsdp_enabled else self._unwrapped_model
        try:
            with self.accelerator.autocast():
                fault = probe.fault_of_unmodified(model, self.args.device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the user's own model may need other arguments, or return no logits
            notice(
                f"fastfeed could not check that this {type(inner).__name__} keeps packed documents apart "
                f"({toolchain.describe(error)}); see that it attends by `position_ids`, or pass pack=False"
            )
            return
        if fault:
            raise ValueError(probe.refusal(inner, fault))
