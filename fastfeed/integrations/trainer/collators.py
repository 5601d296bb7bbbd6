"""Do to a feed's batches what transformers' own collators would, with no need to run them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed.interface import Contents
from fastfeed.integrations.trainer import trial
from fastfeed.integrations.trainer.batches import Batch, Edit

PADDING = (
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
)
OTHERS = (transformers.DefaultDataCollator, transformers.DataCollatorForLanguageModeling)
MASKED_SHARES = (0.8, 0.1)  # of the chosen tokens, those that `masked` replaces by the mask token and by a random one


def is_known(collator: Any, contents: Contents) -> bool:
    """Whether edits can stand in for it. Classes are matched exactly, since a subclass may do anything."""
    kind = type(collator)
    if kind in PADDING:
        return getattr(collator, "label_pad_token_id", IGNORE_INDEX) == IGNORE_INDEX
    if kind is transformers.DataCollatorWithFlattening:
        return contents.causal  # it keeps documents apart, as the feed does
    return collator is transformers.default_data_collator or kind in OTHERS


def edits_for(collator: Any, contents: Contents, first_batch: Callable[[], Batch], warn: Callable) -> list[Edit]:
    """What stands in for `collator`, on a feed that it was not handed to."""
    if not is_known(collator, contents):
        trial.check_only_pads(collator, contents, first_batch(), warn)
        return []
    if type(collator) in PADDING:
        return [] if contents.causal else _padding(collator, contents, warn)
    if type(collator) is not transformers.DataCollatorForLanguageModeling:
        return []
    tokenizer = collator.tokenizer
    if collator.mlm:
        _check_masking(collator, contents)
        return []
    if contents.causal:
        return [] if tokenizer.pad_token_id is None else [functools.partial(_ignore_padding, tokenizer)]
    return [*_padding(collator, contents, warn), functools.partial(_label_with_ids, tokenizer)]


def _padding(collator: Any, contents: Contents, warn: Callable) -> list[Edit]:
    edits: list[Edit] = []
    tokenizer = collator.tokenizer
    if getattr(tokenizer, "padding_side", "right") == "left":
        warn(
            "a feed pads ragged rows on the right, whatever the tokenizer's padding_side='left'; set that to 'right', "
            "and if the model needs left padding, pass the collator to the feed as collate_fn"
        )
    if getattr(tokenizer, "pad_token_id", None) not in (None, contents.pad_id):
        edits.append(functools.partial(_pad_with, tokenizer.pad_token_id, contents.pad_id))
    if hasattr(getattr(collator, "model", None), "prepare_decoder_input_ids_from_labels"):
        edits.append(functools.partial(_add_decoder_ids, collator.model))
    return edits


def _pad_with(pad_id: int, feeds_pad_id: int, batch: Batch) -> Batch:
    """A classifier on a causal model finds each row's last token by this id."""
    ids = batch.get("input_ids")
    mask = batch.get("attention_mask")
    if ids is None or mask is None or ids.shape != mask.shape:
        return batch
    return batch | {"input_ids": ids.masked_fill((mask == 0) & (ids == feeds_pad_id), pad_id)}


def _add_decoder_ids(model: Any, batch: Batch) -> Batch:
    """Under label smoothing the model is not given the labels that it would make them from."""
    if "labels" not in batch:
        return batch
    return batch | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=batch["labels"])}


def _ignore_padding(tokenizer: Any, batch: Batch) -> Batch:
    """Where the pad token is the end-of-text token too, the first of a run is the text's end, and is learnt."""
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
    """Labels that the data has are kept, as they are in language-model batches."""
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
