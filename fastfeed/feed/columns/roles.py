"""Tell a column's role from its name: how it is padded and checked, and which attention mask goes with it."""

import functools
import re
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastfeed.constants import IGNORE_INDEX
from fastfeed.feed.options import Options
from fastfeed.notices import notice
from fastfeed.source.slices import Mapped, chunks, ones
from fastfeed.source.table import Column, Table
from fastfeed.source.tokens import check_ids

IDS = re.compile(r"(.*_)?input_ids(_.*)?|(prompt|completion|chosen|rejected)_ids")
LABELS = re.compile(r"(.*_)?(labels|label_ids)(_.*)?")


def holds_ids(name: Any) -> bool:
    return bool(IDS.fullmatch(str(name))) and "mask" not in name.split("_")


def holds_labels(name: Any) -> bool:
    return bool(LABELS.fullmatch(str(name))) and "mask" not in name.split("_")


def padding_of(name: Any, column: Column, pad_id: int, ignore_index: int) -> int:
    if column.dtype.is_floating_point:
        return 0
    if holds_labels(name):
        return ignore_index
    return pad_id if holds_ids(name) else 0


def check(table: Table, options: Options) -> None:
    """Refuse arguments that do not apply to columns, warn of those without effect, and check the ids."""
    for_documents = {
        "pack": options.pack,
        "seq_len": options.seq_len,
        "overflow": options.overflow,
        "output='pair'": options.output == "pair" and not table.positional,
    }
    if given := [name for name, value in for_documents.items() if value and name not in table.takes]:
        raise ValueError(
            f"{given[0]} is for language-model data, and this is columns ({table.reason}); leave it out, or "
            "pass the token ids with no builder around them, alone or as {'input_ids': ids, 'labels': unshifted}"
        )
    limits = [limit for limit in (options.vocab_size, table.masking and table.masking.vocab_size) if limit]
    id_columns = [column for name, column in table.columns.items() if holds_ids(name)]
    pad_id, eos_id, *_ = options.pad_candidates
    for_ids = {"vocab_size": options.vocab_size, "pad_id": pad_id, "eos_id": eos_id}
    if not id_columns and (unused := [name for name, value in for_ids.items() if value is not None]):
        notice(
            f"{' and '.join(unused)} has no effect, since none of the columns {list(table.columns)} is `input_ids`; "
            "leave it out, or give the ids that name in a dict"
        )
    if options.ignore_index != IGNORE_INDEX and not table.masking and not any(map(holds_labels, table.columns)):
        notice(f"ignore_index has no effect, since none of the columns {list(table.columns)} is `labels`; leave it out")
    for column in id_columns if limits else ():
        tokens = column.as_tokens()
        for start, values in chunks(column.values):
            check_ids(values, start, tokens, min(limits))


def servable(table: Table, ignore_index: int) -> Table:
    """Return the table with dtypes that can hold the padding, and with `ignore_index` in place of -100."""
    if table.layout:
        return table
    _check_masks(table)
    columns = {}
    for name, column in table.columns.items():
        is_integer = not column.dtype.is_floating_point
        if is_integer and column.offsets is not None and (holds_ids(name) or holds_labels(name)):
            column = replace(column, dtype=torch.int64)
        if is_integer and column.dtype.is_signed and holds_labels(name) and ignore_index != IGNORE_INDEX:
            values = Mapped(functools.partial(_ignoring, ignore_index), column.values)
            column = replace(column, values=values, dtype=torch.int64)
        columns[name] = column
    attended = attended_column(table)
    if attended is not None and columns[attended].offsets is None:
        ids = columns[attended]
        columns["attention_mask"] = Column(ones(ids.rows * ids.shape[0]), torch.int64, ids.rows, ids.shape[:1])
    _warn_of_one_mask_for_many(table, attended)
    return replace(table, columns=columns)


def _ignoring(ignore_index: int, labels: np.ndarray) -> np.ndarray:
    labels = labels.astype(np.int64)
    return np.where(labels == IGNORE_INDEX, ignore_index, labels)


def attended_column(table: Table) -> Any:
    """Return the column that an added `attention_mask` describes, or None if none is added.

    Ragged inputs get a mask. It describes the model's main input, and never the decoder's or the labels.
    """
    if table.layout or table.main_ragged is None or "attention_mask" in table.columns:
        return None
    ids = table.columns.get("input_ids")
    if ids is not None and (ids.offsets is not None or ids.shape):
        return "input_ids"
    ragged = [name for name, column in table.columns.items() if column.offsets is not None]
    inputs = [name for name in ragged if not holds_labels(name) and not str(name).startswith("decoder_")]
    return next(filter(holds_ids, inputs), next(iter(inputs), None))


def _mask_of(ids_name: str) -> str:
    return re.sub("input_ids|ids$", "attention_mask", ids_name)


def _check_masks(table: Table) -> None:
    for name, ids in table.columns.items():
        mask = table.columns.get(_mask_of(name)) if holds_ids(name) else None
        if mask is None or (ids.offsets is None and mask.offsets is None):
            continue
        if ids.offsets is None or mask.offsets is None or not np.array_equal(ids.offsets, mask.offsets):
            raise ValueError(f"the rows of {_mask_of(name)!r} are not as long as those of {name!r}; fix or remove it")


def _warn_of_one_mask_for_many(table: Table, attended: Any) -> None:
    """Warn of ragged ids that get no mask. A decoder's need none, since padding at the end is harmless to it."""
    unmasked = [
        name
        for name, column in table.columns.items()
        if holds_ids(name) and column.offsets is not None and not name.startswith("decoder_")
        if name != attended and _mask_of(name) not in table.columns
    ]
    if unmasked and attended is not None:
        notice(
            f"the added `attention_mask` fits {attended!r} alone. For masks that fit {unmasked}, "
            f"give the columns {list(map(_mask_of, unmasked))}, with a 1 for each token"
        )
