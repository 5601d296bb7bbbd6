"""Find the documents in padded rows, in streams, and across shards."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fastfeed.notices import notice
from fastfeed.source.flat import (
    CONTEXT,
    Selected,
    Sliceable,
    Tokens,
    chunks,
    joined,
    joined_offsets,
    mapped,
    offsets_of,
    whole_runs,
)


def find(tokens: Tokens, pad_id: int | None, eos_id: int | None) -> Tokens:
    if tokens.width and pad_id is not None:
        return _strip_padding(tokens, pad_id, pad_id == eos_id)
    if tokens.is_stream and eos_id is not None:
        ends = [np.flatnonzero(ids == eos_id) + (start + 1) for start, ids in chunks(tokens.ids)]
        offsets = np.concatenate([[0], *ends, [len(tokens.ids)]])
        return replace(tokens, offsets=offsets[:-1] if offsets[-2] == offsets[-1] else offsets, seq_len=CONTEXT)
    return tokens


def attended(tokens: Tokens, mask: Sliceable) -> Tokens:
    """The tokens that an attention mask keeps."""
    starts, stops, counts = _extents(mapped(_binary, mask), tokens.boundaries())
    if (holed := np.flatnonzero(stops - starts != counts)).size:
        raise ValueError(f"attention_mask has a gap in row {holed[0]}; it may mark padding only, at either end")
    if tokens.width is None and counts.sum() == len(mask):
        return tokens
    return _select(tokens, starts, stops)


def alongside(found: Tokens, part: Sliceable) -> Sliceable:
    """`part`, which has a value for each token of a table, without those that `found` left out as padding."""
    return found.ids.of(part) if isinstance(found.ids, Selected) else part


def _binary(mask: np.ndarray) -> np.ndarray:
    if (odd := mask[(mask != 0) & (mask != 1)]).size:
        raise ValueError(f"attention_mask holds {odd[0]}; it takes 0 and 1. For packing, pass documents and pack=True")
    return mask != 0


def _extents(real: Sliceable, offsets: np.ndarray) -> np.ndarray:
    """[3, runs]: where each run's first true value is, where its last one ends, and how many it has."""
    out = np.empty((3, len(offsets) - 1), np.int64)
    for first, stop in whole_runs(offsets):
        edges = offsets[first : stop + 1]
        at = np.append(np.flatnonzero(real[edges[0] : edges[-1]]) + edges[0], edges[-1])
        rank = at.searchsorted(edges)
        counts = np.diff(rank)
        out[:2, first:stop] = np.where(counts > 0, [at[rank[:-1]], at[rank[1:] - 1] + 1], edges[:-1])
        out[2, first:stop] = counts
    return out


def _strip_padding(tokens: Tokens, pad_id: int, pad_ends_text: bool) -> Tokens:
    """Only a run at a row's end can be padding: the same id inside a row is a token."""
    edges = tokens.boundaries()
    starts, stops, counts = _extents(mapped(lambda ids: ids != pad_id, tokens.ids), edges)
    used = counts > 0
    if pad_ends_text:
        stops = np.minimum(stops + used, edges[1:])
    left = starts - edges[:-1]
    right = (edges[1:] - stops) * used
    begins_text = pad_ends_text and (left[used] == 1).all()  # GPT-2 has one id for the start, the end and padding
    on_the_left = left.sum() > right.sum() and not begins_text
    # On the other side the id is a token, such as GPT-2's "!", except for a run in a row that has no other padding.
    main, other = (left, right) if on_the_left else (right, left)
    if (doubtful := (main == 0) & (other > 1)).any():
        notice(
            f"row {doubtful.argmax()} seems to be padded on the other side than the rest, and is read so; "
            "if those are real tokens, pass an attention_mask"
        )
    if on_the_left:
        stops = np.where(used & ~doubtful, edges[1:], stops)
    else:
        starts = np.where(doubtful, starts, edges[:-1])
    return _select(tokens, starts, stops)


def _select(tokens: Tokens, starts: np.ndarray, stops: np.ndarray) -> Tokens:
    offsets = offsets_of(stops - starts)
    ids = Selected(tokens.ids, starts, offsets)
    learnt = None if tokens.loss_mask is None else ids.of(tokens.loss_mask)
    return replace(
        tokens, ids=ids, loss_mask=learnt, width=None, offsets=offsets, seq_len=tokens.width or tokens.seq_len
    )


def join(shards: Sequence[Tokens]) -> Tokens:
    """Streams make a stream, and rows of one width make rows. Any other mix makes documents."""
    if len(shards) == 1:
        return shards[0]
    makers = {shard.tokenizer["hash"]: shard.tokenizer for shard in shards if shard.tokenizer}
    if len(makers) > 1:
        names = " and ".join(maker["name"] for maker in makers.values())
        raise ValueError(f"the shards were made by different tokenizers ({names}); prepare them with the same one")
    learnt = None
    if any(shard.loss_mask is not None for shard in shards):
        learnt = joined([np.broadcast_to(True, len(s.ids)) if s.loss_mask is None else s.loss_mask for s in shards])
    whole = Tokens(
        joined([shard.ids for shard in shards]),
        loss_mask=learnt,
        on_disk=any(shard.on_disk for shard in shards),
        tokenizer=next(iter(makers.values()), None),
    )
    if all(shard.offsets is None and shard.width == shards[0].width for shard in shards):
        return replace(whole, width=shards[0].width)
    offsets = joined_offsets([shard.boundaries() for shard in shards])
    return replace(whole, offsets=offsets, seq_len=max(shard.row_length() for shard in shards))
