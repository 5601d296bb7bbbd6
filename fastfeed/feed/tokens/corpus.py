"""Check token ids and narrow them into a corpus: all of them once, or a block at a time if they stay on disk."""

from dataclasses import replace

import numpy as np
import torch

from fastfeed.backends.devices import CPU
from fastfeed.backends.operands import Corpus, Samples
from fastfeed.constants import FILLER
from fastfeed.feed.residency import allocate
from fastfeed.feed.tokens.samples import pieces_of
from fastfeed.source.disk import unchanged
from fastfeed.source.slices import chunks, offsets_of, probes, read_many
from fastfeed.source.tokens import NARROW_IDS, Tokens, check_ids, check_pieces


def spot_check(source: Tokens, vocab_size: int | None) -> int:
    """Check a sample of the ids, and return the largest of them."""
    return max(check_ids(ids, start, source, vocab_size) for start, ids in probes(source.ids))


def estimate_bytes(source: Tokens, vocab_size: int | None) -> int:
    """Estimate the memory that `load` would take, from a sample of the ids."""
    id_bytes = len(source.ids) * (2 if spot_check(source, vocab_size) < NARROW_IDS else 4)
    mask_bytes = 0 if source.loss_mask is None else len(source.ids) // 8
    return id_bytes + mask_bytes


def load(source: Tokens, device: torch.device, vocab_size: int | None) -> Corpus:
    """Upload in chunks at 2 bytes a token, and start again at 4 on meeting an id that needs them."""
    tokens = _upload(source, device, vocab_size, torch.int16)
    if tokens is None:
        tokens = _upload(source, device, vocab_size, torch.int32)
    assert tokens is not None
    if source.loss_mask is None:
        return Corpus(tokens)
    on_host = allocate(-(-len(tokens) // 8), torch.uint8, CPU)
    for start, chunk in chunks(source.loss_mask):
        bits = _as_bits(chunk)
        on_host[start // 8 : start // 8 + len(bits)].copy_(bits)
    loss_mask = on_host if device == CPU else allocate(len(on_host), torch.uint8, device).copy_(on_host)
    return Corpus(tokens, loss_mask, on_host)


def read_block(
    source: Tokens, samples: Samples, chosen: np.ndarray, vocab_size: int | None
) -> tuple[np.ndarray, Corpus, Samples]:
    """Read and check just the pieces of the `chosen` samples, from data that stays on disk.

    They form a small corpus. Returns the gather's arguments for it: `chosen` renumbered, the corpus, and its samples.
    """
    is_real = chosen != FILLER
    # A block of nothing but filler still needs a corpus to look at.
    pieces = pieces_of(samples, chosen[is_real] if is_real.any() else np.zeros(1, np.int64))
    with unchanged(source.maps):
        ids = read_many(source.ids, pieces.starts, pieces.spans)
        largest = check_pieces(ids, pieces.starts, pieces.spans, source, vocab_size)
        tokens = _as_signed(ids, torch.int16 if largest < NARROW_IDS else torch.int32)
        bits = None if source.loss_mask is None else _as_bits(read_many(source.loss_mask, pieces.starts, pieces.spans))
    starts = torch.from_numpy(offsets_of(pieces.spans)[:-1])
    subset = replace(samples, count=len(pieces.counts), starts=starts, spans=torch.from_numpy(pieces.spans))
    if samples.columns is not None:
        columns = torch.from_numpy(samples.columns.numpy()[pieces.numbers])
        subset = replace(subset, firsts=torch.from_numpy(offsets_of(pieces.counts)), columns=columns)
    renumbered = np.where(is_real, is_real.cumsum().reshape(chosen.shape) - 1, FILLER)
    return renumbered, Corpus(tokens, bits, bits), subset


def _as_bits(loss_mask: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.packbits(loss_mask != 0, bitorder="little"))


def _as_signed(ids: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(ids.astype(f"u{dtype.itemsize}").view(f"i{dtype.itemsize}"))


def _upload(source: Tokens, device: torch.device, vocab_size: int | None, dtype: torch.dtype) -> torch.Tensor | None:
    tokens = allocate(len(source.ids), dtype, device)
    for start, ids in chunks(source.ids):
        largest = check_ids(ids, start, source, vocab_size)
        if largest >= NARROW_IDS and dtype == torch.int16:
            return None
        tokens[start : start + len(ids)].copy_(_as_signed(ids, dtype))
    return tokens
