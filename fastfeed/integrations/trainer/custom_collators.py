"""Honour a `data_collator` that collators.py does not know, or refuse it.

A feed that has kept its dataset is handed the collator as its `collate_fn`. A feed on tokens, files or a builder has no
samples to run it on. There the collator is tried on one batch, and accepted only if it does nothing but pad.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch

from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed import FastFeed
from fastfeed.feed.interface import Contents
from fastfeed.integrations.trainer.batches import Batch, only, real_tokens
from fastfeed.notices import notice
from fastfeed.source.collated.calls import CollatorFailed, RandomDataset, TooLarge

LABEL_COLUMNS = {"label", "label_ids"}  # Trainer keeps these for the collator, whatever the model takes


def handed_over(feed: FastFeed, collator: Any, used: Collection[str] | None) -> FastFeed:
    """Returns a feed whose batches the collator makes from the `used` columns, or `feed` itself if that fails."""
    try:
        made = feed.with_collator(functools.partial(_collate_used, collator, used) if used else collator)
    except (CollatorFailed, RandomDataset, TooLarge) as error:
        obstacle = str(error)
    except ValueError as error:
        raise ValueError(f"data_collator is handed to the feed as its collate_fn, and {error}") from error
    else:
        batch = made.first_batch()
        if not (isinstance(batch, Mapping) and "label" in batch and "labels" not in batch):
            return made
        obstacle = "it gives `label`, where a model takes `labels`"
    notice(f"data_collator could not be handed to the feed, so it is only tried on one batch: {obstacle}")
    return feed


def _collate_used(collator: Any, used: Collection[str], samples: list[Any]) -> Any:
    names = {*used, *LABEL_COLUMNS}
    return collator([only(names, sample) for sample in samples])


def check_only_pads(collator: Any, contents: Contents, batch: Batch) -> None:
    """Runs the collator on the rows of one batch, and refuses it unless it gives that batch back."""
    name = getattr(collator, "__name__", type(collator).__name__)
    cure = (
        "pass it to the feed, as in FastFeed(dataset, batch_size, collate_fn=collator); or leave it out, and do its "
        "work on the data before you build the feed (to mask tokens, use masked(data, tokenizer))"
    )
    try:
        expected = _on_host(batch, contents)
        changed = _changed(expected, _collated_again(collator, expected, contents))
    except Exception as error:  # it is the user's code, on rows that it was not written for
        raise ValueError(f"data_collator={name} does not run on a feed, and failed on its rows; {cure}") from error
    if changed:
        raise ValueError(f"data_collator={name} changes {changed}, but does not run on a feed; {cure}")
    rows = len(next(iter(expected.values())))
    notice(
        f"data_collator={name} does not run on a feed. It only padded the first {rows} rows, and whatever else it does "
        "to later ones is lost; to run it on every row, pass it to the feed as collate_fn"
    )


def _on_host(batch: Batch, contents: Contents) -> Batch:
    """Returns the batch on the CPU, with the columns that a collator would have made."""
    if contents.causal:
        mask = real_tokens(batch, contents.pad_id).long()
        labels = batch["labels"]
        if contents.packed:  # the feed itself hides each document's first label
            labels = batch["input_ids"].where((batch["position_ids"] == 0) & (mask == 1), labels)
        batch = {"input_ids": batch["input_ids"], "labels": labels, "attention_mask": mask}
    return {name: value.cpu() for name, value in batch.items()}


def _collated_again(collator: Any, batch: Batch, contents: Contents) -> Mapping[str, Any]:
    """Tries with `labels` and then without: a collator for a dataset that has none cannot pad them."""
    try:
        return _collate_columns(collator, batch, list(batch))
    except ValueError:
        if not contents.causal:
            raise
        return _collate_columns(collator, batch, [name for name in batch if name != "labels"])


def _collate_columns(collator: Any, batch: Batch, names: list[str]) -> Mapping[str, Any]:
    """Tries rows of lists and then rows of tensors, since a collator may take only one of the two."""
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
    """Returns whether a column has a value for each input token. A decoder's labels may be as wide by chance."""
    mask = batch.get("attention_mask")
    values = batch[name]
    if mask is None or mask.ndim != 2 or values.shape != mask.shape:
        return False
    return name != "labels" or bool((values[mask == 0] == IGNORE_INDEX).all())


def _changed(batch: Batch, collated: Mapping[str, Any]) -> list[str]:
    """Returns the keys whose values differ in more than the width and the value of their padding."""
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
