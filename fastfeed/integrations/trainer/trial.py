"""Try an unknown collator on one batch, where the feed has no samples to hand it: tokens, files and builders.

Released programs pass a collator that only pads beside such a feed, so it cannot simply be refused.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed.interface import Contents
from fastfeed.integrations.trainer.batches import Batch, real_tokens


def check_only_pads(collator: Any, contents: Contents, batch: Batch, warn: Callable) -> None:
    """Run the collator once, on the rows of one batch, and see whether it gives that batch back."""
    name = getattr(collator, "__name__", type(collator).__name__)
    cure = (
        "pass it to the feed, as in FastFeed(dataset, batch_size, collate_fn=collator); or leave it out, and do its "
        "work on the data before you build the feed (to mask tokens, use masked(data, tokenizer))"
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
        f"data_collator={name} does not run on a feed. It only padded the first {rows} rows, and whatever else it does "
        "to later ones is lost; to run it on every row, pass it to the feed as collate_fn"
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
