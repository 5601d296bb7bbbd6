"""The column gather on a CPU. See gather.py for the reference and the shapes."""

import numpy as np
import torch

from fastfeed.backends.jit import as_array, compiled
from fastfeed.backends.operands import Field, Masker
from fastfeed.constants import LOW_32, MASK_SHARE, RANDOM_SHARE
from fastfeed.feed.permutation import avalanche

LONG_ROW = 1 << 15  # bytes: rows this long that need no widening are copied faster by torch, on all its threads


def take(out: torch.Tensor, field: Field, chosen: torch.Tensor, widths: torch.Tensor | None) -> None:
    long_rows = widths is None and field.item == field.length and field.length * out.itemsize >= LONG_ROW
    if long_rows and field.values is not None and field.values.dtype == out.dtype:
        for slot, rows in zip(out, chosen, strict=True):
            batch = slot[: len(rows) * field.length].view(len(rows), -1)
            torch.index_select(field.values[field.skip :].view(-1, field.length), 0, rows, out=batch)
        return
    _take(
        out.numpy(),
        as_array(field.values),
        as_array(field.offsets),
        chosen.numpy(),
        as_array(widths),
        field.item,
        field.length,
        field.skip,
        field.bias,
        field.pad,
    )


def mask(
    ids: torch.Tensor, labels: torch.Tensor, masker: Masker, chosen: torch.Tensor, widths: torch.Tensor, salt: int
) -> None:
    arrays = ids.numpy(), labels.numpy(), masker.special.numpy(), chosen.numpy(), widths.numpy()
    _mask(*arrays, masker.threshold, masker.mask_id, masker.ignore_index, salt)


@compiled
def _take(
    out: np.ndarray,
    values: np.ndarray | None,
    offsets: np.ndarray | None,
    chosen: np.ndarray,
    widths: np.ndarray | None,
    item: int,
    length: int,
    skip: int,
    bias: int,
    pad: int,
) -> None:
    for step in range(chosen.shape[0]):
        slot = out[step]
        size = length
        if widths is not None:
            size = widths[step] * item
        for row in range(chosen.shape[1]):
            sample = chosen[step, row]
            cell = row * size
            start = sample * item + skip
            count = size
            if offsets is not None:
                start = offsets[sample] * item
                count = (offsets[sample + 1] - offsets[sample]) * item
            for at in range(count):  # unsigned indices let the loops vectorize
                if values is not None:
                    slot[np.uint64(cell + at)] = values[np.uint64(start + at)] + bias
                else:
                    slot[np.uint64(cell + at)] = 1
            for at in range(count, size):
                slot[np.uint64(cell + at)] = pad


@compiled
def _mask(
    ids: np.ndarray,
    labels: np.ndarray,
    special: np.ndarray,
    chosen: np.ndarray,
    widths: np.ndarray,
    threshold: int,
    mask_id: int,
    ignore_index: int,
    salt: int,
) -> None:
    labels[:] = ignore_index
    draws = np.empty(widths.max(), np.int64)
    places = np.empty(widths.max(), np.int64)
    for column in range(len(places)):
        places[column] = avalanche((column + (salt >> 32)) & LOW_32)
    for step in range(chosen.shape[0]):
        for row in range(chosen.shape[1]):
            sample = chosen[step, row]
            key = avalanche(avalanche((sample ^ salt) & LOW_32) ^ (sample >> 32))
            for column in range(widths[step]):  # a loop with no branches vectorizes
                draws[column] = avalanche(key ^ places[column])
            for column in range(widths[step]):
                cell = row * widths[step] + column
                if draws[column] < threshold and not special[ids[step, cell]]:
                    labels[step, cell] = ids[step, cell]
                    action = avalanche(draws[column] ^ key)
                    if action % 10 < MASK_SHARE:
                        ids[step, cell] = mask_id
                    elif action % 10 < MASK_SHARE + RANDOM_SHARE:
                        ids[step, cell] = avalanche(action) * len(special) >> 32
