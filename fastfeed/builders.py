"""Small functions that describe a source for FastFeed. They can be nested."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fastfeed import arguments, source
from fastfeed.arguments import integer
from fastfeed.source import columns
from fastfeed.source.arrays import Array, to_numpy
from fastfeed.source.columns import Column
from fastfeed.source.flat import offsets_of
from fastfeed.source.table import Masking, Table, Windows


def masked(data: Any, tokenizer: Any, probability: float = 0.15) -> Table:
    """Masked-language-model batches from a table with `input_ids`, or from rows of ids.

    Each token but the tokenizer's special ones is chosen with `probability`. Of those, 80% become the mask token, 10%
    a random token, and 10% stay. `labels` holds the chosen tokens, and -100 elsewhere. The choice is a function of the
    seed, the epoch, the row and the column: new in each epoch, and the same after a resume on any number of ranks.
    """
    tokenizer = arguments.tokenizer(tokenizer)
    if getattr(tokenizer, "mask_token_id", None) is None:
        raise ValueError("the tokenizer has no mask token; use that of a masked language model, such as BERT's")
    if not 0 < probability <= 1:
        raise ValueError(f"probability={probability} is not a share; pass a value above 0, up to 1")
    table = source.read_table(data)
    ids = table.columns.get("input_ids")
    if ids is None or ids.dtype.is_floating_point or ids.as_ragged().offsets is None or ids.as_ragged().shape:
        raise ValueError(f"masked() needs a column `input_ids` with a row of ids each (found {list(table.columns)})")
    kept = {name: column for name, column in table.columns.items() if name not in ("labels", "special_tokens_mask")}
    pad = tokenizer.pad_token_id or 0
    spared = tuple(sorted({pad, *tokenizer.all_special_ids}))
    masking = Masking(float(probability), tokenizer.mask_token_id, pad, len(tokenizer), spared)
    return replace(table, columns=kept | {"input_ids": replace(ids, dtype=torch.int64)}, masking=masking)


def by_length(data: Any) -> Table:
    """A table whose shuffled batches hold rows of about one length, so that they need little padding."""
    return replace(source.read_table(data), by_length=True)


def in_16_bits(data: Any, dtype: torch.dtype = torch.float16) -> Table:
    """A table whose float columns, except `labels`, are stored in `dtype`. Batches have their own dtype again."""
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"dtype={dtype} is not a 16-bit float; pass torch.float16 or torch.bfloat16")
    return replace(source.read_table(data), stored_as=dtype)


def windows(series: Any, past: int, future: int, *, stride: int = 1, groups: Any = None) -> Table:
    """Batches of `(past, future)`: [B, past, ...] and the [B, future, ...] that follows it, never across two series.

    `series` is one array [time, ...], or a list of them. With `groups`, it is one array of many series, and `groups`
    names each row's. A series shorter than `past + future` gives no window.
    """
    sizes = integer("past", past, 1), integer("future", future, 1), integer("stride", stride, 1)
    several = isinstance(series, Sequence) and len(series) > 0 and np.ndim(series[0]) > 0
    if several and groups is not None:
        raise ValueError("`groups` is for one array of many series; a list of series needs none")
    if not several:
        series = series if isinstance(series, Array) else np.asarray(series)
    lengths: Any = [len(each) for each in series] if several else [len(series)]
    if groups is not None:
        series, lengths = _grouped(series, to_numpy(groups))
    column = columns.from_values("series", series)
    if not isinstance(column, Column) or not len(column.values):
        raise ValueError("the series hold no numbers; pass arrays of shape [time, ...]")
    offsets = offsets_of(lengths)
    column = replace(column.as_ragged() if several else column, rows=int(offsets[-1]), offsets=None)
    table = Table({0: column}, positional=True, windows=Windows(*sizes, offsets))
    if table.samples == 0:
        raise ValueError(f"the longest series has {max(lengths)} steps, and a window needs {past + future}; shorten it")
    return table


def _grouped(series: Array, groups: np.ndarray) -> tuple[Array, np.ndarray]:
    """Each group's rows together, in the order that they came, and the groups' lengths."""
    if groups.shape != (len(series),):
        raise ValueError(f"groups has shape {groups.shape}; it needs one name for each of the {len(series)} rows")
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    rank = first.argsort().argsort()[group]
    if (rank[1:] < rank[:-1]).any():
        series = series[rank.argsort(kind="stable")]
    return series, np.bincount(rank)
