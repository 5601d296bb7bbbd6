"""Do to a feed's batches what transformers' own collators would do, without running them."""

import functools
from typing import Any

import torch
import transformers

from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed import FastFeed
from fastfeed.feed.interface import Contents
from fastfeed.integrations.trainer.batches import Batch, Edit
from fastfeed.notices import notice

PADDING_COLLATORS = (
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
)
OTHER_COLLATORS = (transformers.DefaultDataCollator, transformers.DataCollatorForLanguageModeling)
MASKED_SHARES = (0.8, 0.1)  # `masked` replaces these shares of its chosen tokens by the mask token and by random ones


def check_no_second_collator(feed: FastFeed, collator: Any, processing_class: Any) -> None:
    """Refuses another collator beside the feed's own `collate_fn`. Trainer's defaults count as none."""
    defaults = transformers.default_data_collator, transformers.DataCollatorWithPadding(processing_class)
    if collator not in (feed.given().collate_fn, *defaults):
        name = getattr(collator, "__name__", type(collator).__name__)
        raise ValueError(
            f"data_collator={name} would not run, since the feed's batches are made by its own collate_fn; "
            "pass the same object to both, or leave data_collator out"
        )


def is_known(collator: Any, contents: Contents) -> bool:
    """Returns whether edits can replace the collator. A subclass may do anything, so classes are matched exactly."""
    kind = type(collator)
    if kind in PADDING_COLLATORS:
        return getattr(collator, "label_pad_token_id", IGNORE_INDEX) == IGNORE_INDEX
    if kind is transformers.DataCollatorWithFlattening:
        return contents.causal  # it keeps documents apart, as the feed does
    return collator is transformers.default_data_collator or kind in OTHER_COLLATORS


def edits_for(collator: Any, contents: Contents) -> list[Edit]:
    """Returns the edits that replace a known collator."""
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
    if getattr(tokenizer, "padding_side", "right") == "left":
        notice(
            "a feed pads ragged rows on the right, whatever the tokenizer's padding_side='left'; set that to 'right', "
            "and if the model needs left padding, pass the collator to the feed as collate_fn"
        )
    if getattr(tokenizer, "pad_token_id", None) not in (None, contents.pad_id):
        edits.append(functools.partial(_pad_with, tokenizer.pad_token_id, contents.pad_id))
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
            "token and 10% by a random one; use it without the collator, or pass a dataset in place of the feed"
        )
    if contents.mask_probability != probability:
        raise ValueError(
            f"data_collator would mask {probability:.0%} of the tokens, but does not run on a feed; "
            f"build the feed on masked(data, tokenizer, probability={probability})"
        )
