"""The builders that describe a table for FastFeed: as_columns, masked, by_length, in_16_bits and windows.

They can be nested. Data in memory is read at the call, and paths and text wait for the feed's tokenizer.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fastfeed import arguments
from fastfeed.arguments import integer
from fastfeed.notices import notice
from fastfeed.source import padding
from fastfeed.source.as_table import ONE_STREAM, TableDescription, around, describe, describe_later, of_table
from fastfeed.source.description import Description, nesting
from fastfeed.source.language import LOSS_MASKS
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.series import from_series
from fastfeed.source.slices import chunks
from fastfeed.source.table import Column, Masking, Table
from fastfeed.source.tokens import Tokens


@nesting
def as_columns(data: Any) -> Description:
    """A table that is served column by column, as for a classifier, even where it looks like language-model data."""
    inner = describe(data, as_given=True)
    return replace(around(data, inner.reader), in_memory=inner.in_memory)


@nesting
def masked(data: Any, tokenizer: Any, probability: float = 0.15) -> Description:
    """Masked-language-model batches from a table with `input_ids`, from rows of ids, or from text.

    Each token but the tokenizer's special ones is chosen with `probability`. Of those, 80% become the mask token, 10%
    a random token, and 10% stay. `labels` holds the chosen tokens, and -100 elsewhere. The choice is a function of the
    seed, the epoch, the row and the column: new in each epoch, and the same after a resume on any number of ranks.
    """
    tokenizer = arguments.tokenizer(tokenizer)
    if getattr(tokenizer, "mask_token_id", None) is None:
        raise ValueError("the tokenizer has no mask token; use that of a masked language model, such as BERT's")
    if not 0 < probability <= 1:
        raise ValueError(f"probability={probability} is not a share; pass a value above 0, up to 1")
    pad_id = tokenizer.pad_token_id or 0
    special_ids = tuple(sorted({pad_id, *tokenizer.all_special_ids}))
    masking = Masking(float(probability), tokenizer.mask_token_id, pad_id, len(tokenizer), special_ids)
    inner = describe(data)
    if isinstance(inner.in_memory, Table):
        _maskable_ids(inner.in_memory)
    if isinstance(inner.in_memory, Tokens) and inner.in_memory.is_stream:
        raise ValueError(ONE_STREAM)
    return with_masking(inner, masking, tokenizer)


@nesting
def by_length(data: Any) -> Description:
    """A table whose shuffled batches hold rows of about one length, so that they need little padding."""
    return around(data, partial(_read_by_length, describe(data)), by_length=True)


@nesting
def in_16_bits(data: Any, dtype: torch.dtype = torch.float16) -> Description:
    """A table whose float columns, except `labels`, are stored in `dtype`. Batches have their own dtype again."""
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"dtype={dtype} is not a 16-bit float; pass torch.float16 or torch.bfloat16")
    return around(data, partial(_read_in_16_bits, describe_later(data), dtype), stored_as=dtype)


@nesting
def windows(
    series: Any, past: int, future: int, *, stride: int = 1, groups: Any = None, time: Any = None, max_gap: Any = None
) -> Description:
    """Sliding windows: `past` steps, and the `future` steps that follow. None crosses two series, or a gap in time.

    `series` is one array [time, ...] or a list of them, and batches are `(past, future)`. Or it is a table, and batches
    are dicts with `past_NAME` and `future_NAME` for each column. `groups` says which series each row is in, and `time`
    when it is: each is a column's name or an array, and `groups` may be several names. Steps that are more than
    `max_gap` apart have a gap between them. By default, a gap is 1.5 times the smallest step, or more.
    """
    past = integer("past", past, 1)
    future = integer("future", future, 1)
    stride = integer("stride", stride, 1)
    return of_table(from_series(series, past, future, stride, groups, time, max_gap))


def with_masking(inner: TableDescription, masking: Masking, tokenizer: Any) -> Description:
    return TableDescription(partial(_read_masked, inner, masking, tokenizer))


def _read_by_length(inner: TableDescription, options: ReadOptions, reading: Reading) -> Table:
    found = inner.read(replace(options, strips_padding=True), reading)
    if all(column.offsets is None for column in found.columns.values()):
        notice("by_length has no effect, since every row has the same length; if they are padded, give them unpadded")
    return replace(found, by_length=True)


def _read_in_16_bits(inner: TableDescription, dtype: torch.dtype, options: ReadOptions, reading: Reading) -> Table:
    found = inner.read(options, reading)
    if not any(column.dtype.is_floating_point for name, column in found.columns.items() if name != "labels"):
        notice(f"in_16_bits has no effect, since {list(found.columns)} hold no floats outside `labels`; leave it out")
    return replace(found, stored_as=dtype)


def _read_masked(
    inner: TableDescription, masking: Masking, tokenizer: Any, options: ReadOptions, reading: Reading
) -> Table:
    if options.tokenizer is not None and len(options.tokenizer) != len(tokenizer):
        notice("masked() reads with its own tokenizer, so the feed's other one has no effect; leave it out")
    options = replace(options, tokenizer=tokenizer, for_encoder=True)
    found = inner.read(options, reading)
    ids = _maskable_ids(found)
    if ids.offsets is None and "attention_mask" not in found.columns:
        cure = "give the rows without it, or with an `attention_mask` column"
        padding.warn_of_padding(ids.as_tokens(), ReadOptions(pad_id=masking.pad_id), cure)
    if unused := [name for name in ("labels", "special_tokens_mask") if _adds_to_ids(found, name, masking)]:
        notice(f"masked() chooses among all but the tokenizer's special tokens, so it leaves out {unused}")
    if masks := [name for name in LOSS_MASKS if name in found.columns]:
        notice(f"masked() does not look at {masks}; where they are 0, set `labels` to -100 in your loop")
    kept = {name: column for name, column in found.columns.items() if name not in ("labels", "special_tokens_mask")}
    kept["input_ids"] = replace(ids, dtype=torch.int64)
    return replace(found, columns=kept, masking=masking)


def _adds_to_ids(found: Table, name: str, masking: Masking) -> bool:
    """Whether a column says anything about the ordinary tokens that the ids do not."""
    if name not in found.columns:
        return False
    ids = found.columns["input_ids"].values
    values = found.columns[name].values
    if len(values) != len(ids):
        return True
    for start, chunk in chunks(ids):
        given = values[start : start + len(chunk)]
        differs = given != (chunk if name == "labels" else 0)
        if not np.isin(chunk[differs], masking.special_ids).all():
            return True
    return False


def _maskable_ids(found: Table) -> Column:
    ids = found.columns.get("input_ids")
    if ids is None or ids.dtype.is_floating_point or ids.as_ragged().offsets is None or ids.as_ragged().shape:
        raise ValueError(f"masked() needs a column `input_ids` with a row of ids each (found {list(found.columns)})")
    return ids
