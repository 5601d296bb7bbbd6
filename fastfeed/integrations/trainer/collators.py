"""A feed's batches are made before any collator could run. Do what a padding collator does, and refuse the others."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed.interface import Contents
from fastfeed.integrations.trainer.batches import Batch, Edit, real_tokens

PADDING = (
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
)
MASKED_SHARES = (0.8, 0.1)  # of the chosen tokens, those that `masked` replaces by the mask token and by a random one


def edits_for(collator: Any, contents: Contents, first_batch: Callable[[], Batch], warn: Callable) -> list[Edit]:
    """What stands in for `collator`. Classes are matched exactly, since a subclass may do anything."""
    kind = type(collator)
    if collator is transformers.default_data_collator or kind is transformers.DefaultDataCollator:
        return []
    if kind is transformers.DataCollatorWithFlattening and contents.causal:
        return []  # it keeps documents apart, as the feed does
    if kind in PADDING and getattr(collator, "label_pad_token_id", IGNORE_INDEX) == IGNORE_INDEX:
        return [] if contents.causal else _padding(collator, contents, warn)
    if kind is transformers.DataCollatorForLanguageModeling and collator.mlm:
        _check_masking(collator, contents)
        return []
    if kind is transformers.DataCollatorForLanguageModeling and contents.causal:
        tokenizer = collator.tokenizer
        return [] if tokenizer.pad_token_id is None else [functools.partial(_ignore_padding, tokenizer)]
    if kind is transformers.DataCollatorForLanguageModeling:
        return [*_padding(collator, contents, warn), functools.partial(_label_with_ids, collator.tokenizer)]
    _check_only_pads(collator, contents, first_batch(), warn)
    return []


def _padding(collator: Any, contents: Contents, warn: Callable) -> list[Edit]:
    edits: list[Edit] = []
    tokenizer = collator.tokenizer
    if getattr(tokenizer, "padding_side", "right") == "left":
        warn(
            "a feed pads ragged rows on the right, whatever the tokenizer's padding_side='left'; set that to 'right', "
            "and if the model needs left padding, pad the rows before you build the feed"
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


def _check_only_pads(collator: Any, contents: Contents, batch: Batch, warn: Callable) -> None:
    """Run the collator once, on the rows of one batch, and see whether it gives that batch back."""
    name = getattr(collator, "__name__", type(collator).__name__)
    cure = (
        "leave it out, and do its work on the data before you build the feed, which pads ids with pad_id and labels "
        "with -100 (for Whisper, take the start token off the labels; to mask tokens, use masked(data, tokenizer)); "
        "or pass a dataset in place of the feed"
    )
    try:
        expected = _on_host(batch, contents)
        changed = _changed(expected, _collate(collator, expected, contents))
    except Exception as error:  # it is the user's code, on rows that it was not written for
        raise ValueError(f"data_collator={name} does not run on a feed, and failed on its rows; {cure}") from error
    if changed:
        raise ValueError(f"data_collator={name} changes {changed}, but does not run on a feed; {cure}")
    rows = len(next(iter(expected.values())))
    warn(
        f"data_collator={name} does not run on a feed. It only padded the first {rows} rows; if so always, leave it out"
    )


def _on_host(batch: Batch, contents: Contents) -> Batch:
    if contents.causal:
        mask = real_tokens(batch, contents.pad_id).long()
        labels = batch["labels"]
        if contents.packed:  # the feed itself hides each document's first label
            labels = batch["input_ids"].where((batch["position_ids"] == 0) & (mask == 1), labels)
        batch = {"input_ids": batch["input_ids"], "labels": labels, "attention_mask": mask}
    return {name: value.cpu() for name, value in batch.items()}


def _collate(collator: Any, batch: Batch, contents: Contents) -> Mapping[str, Any]:
    """A language-model dataset may have had no `labels`, and then its collator cannot pad them."""
    try:
        return _collate_columns(collator, batch, list(batch))
    except ValueError:
        if not contents.causal:
            raise
        return _collate_columns(collator, batch, [name for name in batch if name != "labels"])


def _collate_columns(collator: Any, batch: Batch, names: list[str]) -> Mapping[str, Any]:
    """A dataset's rows hold lists or tensors, and a collator may take only one of the two."""
    columns = {name: _unpadded(name, batch) for name in names}
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    try:
        return collator([{name: value.tolist() for name, value in row.items()} for row in rows])
    except (TypeError, AttributeError):
        return collator([{name: value.clone() for name, value in row.items()} for row in rows])


def _unpadded(name: str, batch: Batch) -> list[torch.Tensor]:
    values = batch[name]
    if _follows_mask(name, batch):
        present = batch["attention_mask"] != 0
    elif name == "labels" and values.ndim == 2:
        present = values != IGNORE_INDEX
    else:
        return list(values)
    lengths = (present * torch.arange(1, values.shape[1] + 1)).amax(1)
    return [row[:length] for row, length in zip(values, lengths, strict=True)]


def _follows_mask(name: str, batch: Batch) -> bool:
    """Whether a column has a value for each input token. Labels for a decoder may be as wide by chance."""
    mask = batch.get("attention_mask")
    values = batch[name]
    if mask is None or mask.ndim != 2 or values.shape != mask.shape:
        return False
    return name != "labels" or bool((values[mask == 0] == IGNORE_INDEX).all())


def _changed(batch: Batch, collated: Mapping[str, Any]) -> list[str]:
    """The keys that differ by more than the width and the filling of their padding."""
    names = sorted((batch.keys() ^ collated.keys()) - {"attention_mask"})
    for name in sorted(batch.keys() & collated.keys()):
        ours = batch[name].double()
        theirs = torch.as_tensor(collated[name]).cpu().double()
        if ours.ndim == theirs.ndim == 2:
            width = max(ours.shape[1], theirs.shape[1])
            filling = IGNORE_INDEX if name == "labels" else 0
            ours = _widened(ours, width, filling)
            theirs = _widened(theirs, width, filling)
            if name not in ("labels", "attention_mask") and _follows_mask(name, batch):
                theirs = theirs.where(_widened(batch["attention_mask"], width, 0) != 0, ours)
        if ours.shape != theirs.shape or not torch.allclose(ours, theirs, rtol=1e-6, atol=0, equal_nan=True):
            names.append(name)
    return names


def _widened(values: torch.Tensor, width: int, filling: int) -> torch.Tensor:
    return torch.nn.functional.pad(values, (0, width - values.shape[1]), value=filling)
