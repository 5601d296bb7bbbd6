"""The column gather on a CPU. kernels/columns.py and columns_torch.py have the same three functions."""

import numpy as np
import torch

from fastfeed.backends import compiled
from fastfeed.gather.fields import MASK_SHARE, RANDOM_SHARE, Field, Masker
from fastfeed.order import LOW_32, Block, mix, samples_on_host
from fastfeed.source.flat import IGNORE_INDEX

LONG_ROW = 1 << 15  # bytes; rows this long that need no widening are copied faster by torch, on all its threads


def order(block: Block, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(samples_on_host(block))


def take(out: torch.Tensor, field: Field, index: torch.Tensor, lengths: torch.Tensor | None) -> None:
    """out: [steps, slot], index: [steps, rows], lengths: [steps], in items."""
    whole = lengths is None and field.item == field.length and field.length * out.itemsize >= LONG_ROW
    if field.values is not None and field.values.dtype == out.dtype and whole:
        for slot, rows in zip(out, index, strict=True):
            batch = slot[: len(rows) * field.length].view(len(rows), -1)
            torch.index_select(field.values[field.skip :].view(-1, field.length), 0, rows, out=batch)
        return
    values, offsets, longest = (None if t is None else t.numpy() for t in (field.values, field.offsets, lengths))
    _take(
        out.numpy(),
        values,
        offsets,
        index.numpy(),
        longest,
        field.item,
        field.length,
        field.skip,
        field.bias,
        field.pad,
    )


def mask(
    ids: torch.Tensor, labels: torch.Tensor, masker: Masker, index: torch.Tensor, lengths: torch.Tensor, salt: int
) -> None:
    """ids, labels: int64 [steps, slot]. Changes `ids` in place, and fills `labels`."""
    arrays = ids.numpy(), labels.numpy(), masker.spared.numpy(), index.numpy(), lengths.numpy()
    _mask(*arrays, masker.threshold, masker.mask_id, salt)


@compiled
def _take(
    out: np.ndarray,
    values: np.ndarray | None,
    offsets: np.ndarray | None,
    index: np.ndarray,
    lengths: np.ndarray | None,
    item: int,
    length: int,
    skip: int,
    bias: int,
    pad: int,
) -> None:
    for step in range(index.shape[0]):
        slot, size = out[step], length
        if lengths is not None:
            size = lengths[step] * item
        for row in range(index.shape[1]):
            sample, cell = index[step, row], row * size
            start, count = sample * item + skip, size
            if offsets is not None:
                start, count = offsets[sample] * item, (offsets[sample + 1] - offsets[sample]) * item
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
    spared: np.ndarray,
    index: np.ndarray,
    lengths: np.ndarray,
    threshold: int,
    mask_id: int,
    salt: int,
) -> None:
    labels[:] = IGNORE_INDEX
    draws, places = np.empty(lengths.max(), np.int64), np.empty(lengths.max(), np.int64)
    for column in range(len(places)):
        places[column] = mix((column + (salt >> 32)) & LOW_32)
    for step in range(index.shape[0]):
        for row in range(index.shape[1]):
            sample = index[step, row]
            key = mix(mix((sample ^ salt) & LOW_32) ^ (sample >> 32))
            for column in range(lengths[step]):  # apart from the branches, so that it vectorizes
                draws[column] = mix(key ^ places[column])
            for column in range(lengths[step]):
                cell = row * lengths[step] + column
                if draws[column] < threshold and not spared[ids[step, cell]]:
                    labels[step, cell], action = ids[step, cell], mix(draws[column] ^ key)
                    if action % 10 < MASK_SHARE:
                        ids[step, cell] = mask_id
                    elif action % 10 < MASK_SHARE + RANDOM_SHARE:
                        ids[step, cell] = mix(action) * len(spared) >> 32
