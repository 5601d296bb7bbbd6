"""Attention within packed documents on a CPU: those of about one length make a batch of their own.

A mask costs T x T scores a row, nearly all of them hidden. Here a document is padded on the right to its bucket's
length, where causal attention keeps the padding from being seen.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

GROWTH = 1.3  # from one bucket's length to the next: closer ones pad less, and take more calls
SHORTEST_ROW = 128  # below this, and
MOST_SCORES = 0.5  # above this share of the mask's scores, moving the tokens costs more than it saves


class Buckets(NamedTuple):
    shapes: list[tuple[int, int]]  # (documents, length) of each
    tokens: torch.Tensor  # for each of their cells, a flat index into the batch
    cells: torch.Tensor  # for each token of the batch, its cell


def of(lengths: np.ndarray, rows: int, length: int) -> Buckets | None:
    """For documents that lie end to end in `rows` rows. None where the mask is as quick."""
    starts = lengths.cumsum() - lengths
    ranks = np.ceil(np.log(lengths) / np.log(GROWTH))
    groups = [np.flatnonzero(ranks == rank) for rank in np.unique(ranks)]
    shapes = [(len(group), int(lengths[group].max())) for group in groups]
    if length < SHORTEST_ROW or sum(count * size**2 for count, size in shapes) > MOST_SCORES * rows * length**2:
        return None
    tokens = []
    is_real = []
    for group, (_, size) in zip(groups, shapes, strict=True):
        last = lengths[group, None] - 1
        tokens.append((starts[group, None] + np.minimum(np.arange(size), last)).ravel())
        is_real.append((np.arange(size) <= last).ravel())
    flat = np.concatenate(tokens)
    real = np.flatnonzero(np.concatenate(is_real))
    return Buckets(shapes, torch.from_numpy(flat), torch.from_numpy(real[flat[real].argsort()]))


def attend(operands: tuple[torch.Tensor, ...], buckets: Buckets, window: int | None, **options: Any) -> torch.Tensor:
    """As sdpa on the query, key and value, with [B, H, T, D] in and out."""
    rows, _, length, _ = operands[0].shape
    sizes = [count * size for count, size in buckets.shapes]
    parts = [each.transpose(1, 2).flatten(0, 1).index_select(0, buckets.tokens).split(sizes) for each in operands]
    outputs = []
    for shape, *bucket in zip(buckets.shapes, *parts, strict=True):
        size = shape[1]
        mask = None
        if window is not None and window < size:
            mask = torch.ones(size, size, dtype=torch.bool, device=bucket[0].device).tril().triu(1 - window)
        query, key, value = (each.unflatten(0, shape).transpose(1, 2) for each in bucket)
        out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, **options)
        outputs.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, buckets.cells).unflatten(0, (rows, length)).transpose(1, 2)
