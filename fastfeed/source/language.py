"""Tell whether a table is language-model data, and turn it into tokens with a loss mask."""

import contextlib
from dataclasses import replace

import numpy as np

from fastfeed.constants import IGNORE_INDEX
from fastfeed.notices import notice
from fastfeed.source import documents
from fastfeed.source.arrays import of_integers
from fastfeed.source.columns import Column, Columns
from fastfeed.source.flat import Sliceable, Tokens, chunks, mapped

LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
SHIFTED_SHARE = 0.95  # of labels that equal the next token: a few may differ, where documents meet


class NotLanguage(ValueError):
    """Says why a table is not language-model data."""


def to_tokens(table: Columns, pad_id: int | None, eos_id: int | None) -> Tokens:
    ids = table.get("input_ids")
    if not isinstance(ids, Column) or len(ids.as_ragged().shape):
        raise NotLanguage(f"it has no column `input_ids` with a sequence in each row (only {list(table)})")
    if "label" in table:
        raise NotLanguage("it has a column `label`")
    tokens = of_integers(ids.as_tokens())
    if "labels" in table and not _alike(table["labels"], ids):
        raise NotLanguage("its `labels` have another shape than its `input_ids`")

    def beside(name: str) -> Sliceable:
        column = table[name]
        if not (isinstance(column, Column) and _alike(column, ids)):
            raise ValueError(f"column {name!r} has another shape than input_ids; it needs one value for each token")
        return column.values

    masks = [mapped(lambda mask: mask != 0, beside(name)) for name in LOSS_MASKS if name in table]
    labels = [beside("labels")] if "labels" in table else []
    found = tokens
    if "attention_mask" in table:
        found = documents.attended(tokens, beside("attention_mask"))
    found = documents.find(found, pad_id, eos_id)
    for part in labels:
        _check_labels(found, documents.alongside(found, part))
        masks.append(mapped(lambda values: values != IGNORE_INDEX, part))
    if unused := [name for name in table if name not in ("input_ids", "labels", "attention_mask", *LOSS_MASKS)]:
        notice(f"language-model batches leave out the columns {unused}")
    if not masks:
        return found
    learnt = documents.alongside(found, mapped(lambda *values: np.logical_and.reduce(values), *masks))
    count = sum(np.count_nonzero(chunk) for _, chunk in chunks(learnt))
    if count == 0:
        raise ValueError("the labels and loss masks leave no token to learn; -100 and 0 mark what is *not* learnt")
    return found if count == len(learnt) else replace(found, loss_mask=learnt)


def refuse_shifted(table: Columns) -> None:
    """For a table that is served as columns whatever it holds."""
    ids = table.get("input_ids")
    labels = table.get("labels")
    if isinstance(ids, Column) and isinstance(labels, Column) and _alike(labels, ids):
        with contextlib.suppress(NotLanguage):
            _check_labels(ids.as_tokens(), labels.values)


def _alike(column: object, ids: Column) -> bool:
    if not isinstance(column, Column) or column.shape != ids.shape:
        return False
    if column.offsets is None or ids.offsets is None:
        return column.offsets is ids.offsets
    return np.array_equal(column.offsets, ids.offsets)


def _check_labels(tokens: Tokens, labels: Sliceable) -> None:
    for start, given in chunks(labels):
        ids = tokens.ids[start : start + len(given)]
        differs = (given != IGNORE_INDEX) & (given != ids)
        if not (wrong := np.flatnonzero(differs)).size:
            continue
        edges = tokens.boundaries() - start
        inside = differs.copy()
        inside[edges[(edges > 0) & (edges < len(given))] - 1] = False  # a document's last token has no next one
        before_more = inside[:-1] & differs[1:]  # nor has the last one before padding
        ahead = (given[:-1] == ids[1:])[before_more if before_more.any() else inside[:-1]]
        where = f"{given[wrong[0]]} at {tokens.place(start + int(wrong[0]))}, where input_ids has {ids[wrong[0]]}"
        if ahead.size and ahead.mean() >= SHIFTED_SHARE:
            raise ValueError(
                f"`labels` are already shifted to the next token ({where}), and the model would shift them twice; "
                "leave `labels` out, or give them unshifted, with -100 where nothing is learnt"
            )
        raise NotLanguage(f"its `labels` do not repeat its `input_ids` ({where})")
