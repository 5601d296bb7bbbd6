"""Finds where packed documents start, and attends within each of them on a CPU.

A mask costs T x T scores a row, nearly all of them hidden. So on a CPU, documents of about one length make a batch of
their own, a *bucket*. Each is padded on the right, where causal attention keeps the padding from being seen.
"""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

# "jump": a document starts wherever a position is not one more than the last. That is transformers' rule, unless the
# call has a mask or a cache.
# "restart": a document starts wherever a token that is not padding has position 0. Any other jump is a gap within one.
Boundary = Literal["jump", "restart"]

GROWTH = 1.3  # the ratio of one bucket's length to the next. Closer buckets pad less, and take more calls
# In shorter rows, or above this share of the mask's scores, moving the tokens into buckets costs more than it saves.
SHORTEST_ROW = 128
MOST_SCORES = 0.5


def starts(positions: torch.Tensor, boundary: str = "jump", padding: torch.Tensor | None = None) -> torch.Tensor:
    """Marks, as bool [B, T], the first token of each document but a row's first. `padding` is an attention mask."""
    if padding is None:
        return F.pad(positions.diff() != 1 if boundary == "jump" else positions[:, 1:] == 0, (1, 0))
    is_real = padding.to(positions.device, torch.bool)
    return (positions == 0) & is_real & (is_real.cumsum(1) > 1)


def lengths(starts: torch.Tensor) -> np.ndarray:
    """Returns the documents' lengths, row after row. It synchronizes."""
    is_first = F.pad(starts[:, 1:], (1, 0), value=True)
    return np.diff(np.flatnonzero(is_first.cpu().numpy()), append=starts.numel())


class Buckets(NamedTuple):
    shapes: list[tuple[int, int]]  # (documents, length) of each bucket
    tokens: torch.Tensor  # for each cell of the buckets, a flat index into the batch
    cells: torch.Tensor  # for each token of the batch, its cell


def buckets_of(lengths: np.ndarray, rows: int, length: int) -> Buckets | None:
    """Groups documents that lie end to end in `rows` rows. Returns None where a mask is as quick."""
    firsts = lengths.cumsum() - lengths
    ranks = np.ceil(np.log(lengths) / np.log(GROWTH))
    groups = [np.flatnonzero(ranks == rank) for rank in np.unique(ranks)]
    shapes = [(len(group), int(lengths[group].max())) for group in groups]
    if length < SHORTEST_ROW or sum(count * size**2 for count, size in shapes) > MOST_SCORES * rows * length**2:
        return None
    tokens = []
    is_real = []
    for group, (_, size) in zip(groups, shapes, strict=True):
        last = lengths[group, None] - 1
        tokens.append((firsts[group, None] + np.minimum(np.arange(size), last)).ravel())
        is_real.append((np.arange(size) <= last).ravel())
    flat = np.concatenate(tokens)
    real = np.flatnonzero(np.concatenate(is_real))
    return Buckets(shapes, torch.from_numpy(flat), torch.from_numpy(real[flat[real].argsort()]))


def attend(operands: tuple[torch.Tensor, ...], buckets: Buckets, window: int | None, **options: Any) -> torch.Tensor:
    """Runs sdpa on each bucket of the query, key and value, with [B, H, T, D] in and out."""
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
