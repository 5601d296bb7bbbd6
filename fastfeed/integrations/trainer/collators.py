"""Honour Trainer's `data_collator`: hand it to a feed that has samples, or do its work on the feed's batches.

Edits replace only transformers' own collators. Where they would differ from one, it runs too, if there are samples.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import transformers

from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed import FastFeed
from fastfeed.feed.interface import Contents
from fastfeed.integrations.trainer.batches import Batch, Edit

PADDING_COLLATORS = (
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
)
OTHER_COLLATORS = (transformers.DefaultDataCollator, transformers.DataCollatorForLanguageModeling)
PADDED_COLUMNS = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask")  # by a tokenizer
MASKED_SHARES = (0.8, 0.1)  # `masked` replaces these shares of its chosen tokens by the mask token and by random ones


def must_run(collator: Any, feed: FastFeed, processing_class: Any) -> bool:
    """Returns whether the feed must be made again, with the collator as its `collate_fn`."""
    given = feed.given()
    contents = feed.contents()
    is_default = collator in (
        transformers.default_data_collator,
        transformers.DataCollatorWithPadding(processing_class),
    )
    if given.collate_fn or (contents.collated and given.dataset is None):  # a pickled feed has forgotten both
        if not is_default and collator != given.collate_fn:
            raise ValueError(
                f"data_collator={_name(collator)} would not run, since the feed's batches are made by its own "
                "collate_fn; pass the same object to both, or leave data_collator out"
            )
        return not is_default and not contents.stored  # a DataLoader should get Trainer's columns and workers
    if given.dataset is None or set(given.row_options) - {"pad_id"}:
        return False
    return contents.collated or not (
        is_known(collator, contents) and _has_exact_edits(collator, contents, given.dataset)
    )


def _name(collator: Any) -> str:
    return getattr(collator, "__name__", type(collator).__name__)


def _has_exact_edits(collator: Any, contents: Contents, dataset: Any) -> bool:
    """Returns whether a known collator's edits give the model what the collator would."""
    kind = type(collator)
    if not hasattr(collator, "tokenizer") or (contents.causal and kind is transformers.DataCollatorWithPadding):
        return True  # the second is Trainer's default, and makes no labels
    if _pads_left(collator):
        return False
    pads_to_longest = getattr(collator, "padding", True) in (True, "longest") and not collator.pad_to_multiple_of
    if kind is transformers.DataCollatorForLanguageModeling:  # it makes all labels anew, and learns no pad token
        sample = dataset[0]
        has_only_ids = not isinstance(sample, Mapping) or sample.keys() <= {"input_ids", "attention_mask"}
        if collator.mlm or not has_only_ids or collator.tokenizer.pad_token_id == collator.tokenizer.eos_token_id:
            return False
    return contents.causal or pads_to_longest


def _pads_left(collator: Any) -> bool:
    return getattr(collator.tokenizer, "padding_side", "right") == "left"


def is_known(collator: Any, contents: Contents) -> bool:
    """Returns whether edits can replace the collator. A subclass may do anything, so classes are matched exactly."""
    kind = type(collator)
    if kind in PADDING_COLLATORS:
        return getattr(collator, "label_pad_token_id", IGNORE_INDEX) == IGNORE_INDEX
    if kind is transformers.DataCollatorWithFlattening:
        return contents.causal  # it keeps documents apart, as the feed does
    return collator is transformers.default_data_collator or kind in OTHER_COLLATORS


def edits_for(collator: Any, contents: Contents) -> list[Edit]:
    """Returns the edits that replace a collator which does not run."""
    if not is_known(collator, contents):
        raise ValueError(
            f"data_collator={_name(collator)} needs the samples of a dataset, and this feed makes its own rows; build "
            "it on a list or a dataset, with no seq_len, pack or tokenizer, as in FastFeed(dataset, batch_size, "
            "collate_fn=collator); or leave the collator out, since a feed pads by itself"
        )
    if type(collator) in PADDING_COLLATORS:
        return [] if contents.causal else _padding(collator, contents)
    if type(collator) is not transformers.DataCollatorForLanguageModeling:
        return []
    tokenizer = collator.tokenizer
    if collator.mlm:
        _check_masking(collator, contents)
        return []
    if contents.causal:
        return [] if tokenizer.pad_token_id is None else [functools.partial(_ignore_padding, tokenizer)]
    return [*_padding(collator, contents), functools.partial(_label_with_ids, tokenizer)]


def _padding(collator: Any, contents: Contents) -> list[Edit]:
    edits: list[Edit] = []
    tokenizer = collator.tokenizer
    if getattr(tokenizer, "pad_token_id", None) not in (None, contents.pad_id):
        edits.append(functools.partial(_pad_with, tokenizer.pad_token_id, contents.pad_id))
    if _pads_left(collator):
        edits.append(functools.partial(_pad_on_the_left, type(collator) is not transformers.DataCollatorWithPadding))
    if hasattr(getattr(collator, "model", None), "prepare_decoder_input_ids_from_labels"):
        edits.append(functools.partial(_add_decoder_ids, collator.model))
    return edits


def _pad_with(pad_id: int, feeds_pad_id: int, batch: Batch) -> Batch:
    """Pads with the tokenizer's id, by which a classifier on a causal model finds each row's last token."""
    ids = batch.get("input_ids")
    mask = batch.get("attention_mask")
    if ids is None or mask is None or ids.shape != mask.shape:
        return batch
    return batch | {"input_ids": ids.masked_fill((mask == 0) & (ids == feeds_pad_id), pad_id)}


def _pad_on_the_left(pads_labels: bool, batch: Batch) -> Batch:
    """Moves the padding at each row's end to its start, in the columns that have a value for each token."""
    mask = batch.get("attention_mask")
    if mask is None or mask.ndim != 2:
        return batch
    padding = (mask.flip(1).cumsum(1) == 0).sum(1, keepdim=True)
    sources = (torch.arange(mask.shape[1], device=mask.device) - padding) % mask.shape[1]
    names = [name for name in (*PADDED_COLUMNS, *["labels"] * pads_labels) if name in batch]
    return batch | {name: batch[name].gather(1, sources) for name in names if batch[name].shape == mask.shape}


def _add_decoder_ids(model: Any, batch: Batch) -> Batch:
    """Adds the decoder's inputs, since under label smoothing the model gets no labels to make them from."""
    if "labels" not in batch:
        return batch
    return batch | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])}


def _ignore_padding(tokenizer: Any, batch: Batch) -> Batch:
    """Masks pad tokens. If they are end-of-text tokens too, the first of a run ends the text and is learnt."""
    pad_id = tokenizer.pad_token_id
    in_labels = batch["labels"] == pad_id
    in_targets = batch["shift_labels"] == pad_id
    if pad_id == tokenizer.eos_token_id:
        after_pad = batch["input_ids"] == pad_id
        in_labels &= torch.nn.functional.pad(after_pad[:, :-1], (1, 0))
        in_targets &= after_pad
    return batch | {
        "labels": batch["labels"].masked_fill(in_labels, IGNORE_INDEX),
        "shift_labels": batch["shift_labels"].masked_fill(in_targets, IGNORE_INDEX),
    }


def _label_with_ids(tokenizer: Any, batch: Batch) -> Batch:
    """Uses the ids as labels. If the data has its own labels, they are kept, as in language-model batches."""
    if "labels" in batch:
        return batch
    ids = batch["input_ids"]
    is_padding = batch["attention_mask"] == 0 if "attention_mask" in batch else torch.zeros_like(ids, dtype=torch.bool)
    if tokenizer.pad_token_id is not None:
        is_padding |= ids == tokenizer.pad_token_id
    return batch | {"labels": ids.masked_fill(is_padding, IGNORE_INDEX)}


def _check_masking(collator: Any, contents: Contents) -> None:
    probability = collator.mlm_probability
    if collator.whole_word_mask or (collator.mask_replace_prob, collator.random_replace_prob) != MASKED_SHARES:
        raise ValueError(
            "data_collator does not run on a feed, and masked(data, tokenizer) masks single tokens, 80% by the mask "
            "token and 10% by a random one; use it without the collator, or build the feed on the dataset alone"
        )
    if contents.mask_probability != probability:
        raise ValueError(
            f"data_collator would mask {probability:.0%} of the tokens, but does not run on a feed; "
            f"build the feed on masked(data, tokenizer, probability={probability})"
        )
