"""Keep the weights of layers that read one input in one buffer, so that one matmul can read them all.

Each weight stays the same contiguous Parameter, with a storage of its own over its rows of the buffer. So whatever
saves, copies or shards a model finds no tensors that share a storage. The buffer is freed with its last weight.
"""

import weakref
from collections.abc import Sequence

import torch

from fastfeed.upstream.torch import is_sole_owner, with_own_storage

_buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()


def merge(weights: Sequence[torch.Tensor]) -> None:
    """Moves these [out, in] weights into one buffer, unless a view of one of them would be left behind."""
    kinds = {(weight.dtype, weight.device, weight.shape[1]) for weight in weights}
    if len(kinds) > 1 or buffer_of(weights) is not None or not all(map(_may_move, weights)):
        return
    buffer = torch.cat([weight.detach() for weight in weights])
    for weight, rows in zip(weights, buffer.split([len(weight) for weight in weights]), strict=True):
        weight.data = with_own_storage(rows)
        _buffers[weight.untyped_storage()] = buffer


def separate(weight: torch.Tensor) -> None:
    """Gives a merged weight memory of its own again."""
    if weight.untyped_storage() in _buffers and _may_move(weight):
        weight.data = weight.detach().clone()


def _may_move(weight: torch.Tensor) -> bool:
    return is_sole_owner(weight) and weight.is_inference() == torch.is_inference_mode_enabled()


def buffer_of(weights: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Returns the matrix whose rows are exactly these weights. None if one has been replaced, moved or sharded."""
    buffer = _buffers.get(weights[0].untyped_storage())
    if buffer is None:
        return None
    start = address = buffer.data_ptr()
    dtype, strides = buffer.dtype, buffer.stride()
    for weight in weights:
        if weight.data_ptr() != address or weight.dtype != dtype or weight.stride() != strides:
            return None
        address += weight.nbytes
    return buffer if address == start + buffer.nbytes else None


def joined(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor | None:
    """Returns `torch.cat(tensors, dim)` as a view, or None if they do not lie next to each other in one storage."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    storage, start, strides = first.untyped_storage(), first.storage_offset(), first.stride()
    shape = list(first.shape)
    for each in tensors[1:]:
        is_next = each.stride() == strides and each.storage_offset() == start + shape[dim] * strides[dim]
        if not is_next or each.untyped_storage() is not storage:
            return None
        shape[dim] += each.shape[dim]
    return first.as_strided(shape, strides)
