"""Find the documents in streams, in rows that were packed elsewhere, and across shards."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fastfeed.notices import notice
from fastfeed.source.documents import padding
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.values import flat
from fastfeed.source.values.flat import CONTEXT, Numbering, Sliceable, Tokens, chunks, joined, joined_offsets

FULL = 0.9  # the share of real tokens from which rows count as packed already
LOOKED_AT = 64  # rows


def find(tokens: Tokens, options: ReadOptions, reading: Reading) -> Tokens:
    """The documents in ids that come with no other column."""
    if tokens.is_stream:
        padding.warn_of_padded_stream(tokens, options)
        return split_stream(tokens, options.eos_id)
    return split_at_end_of_text(padding.strip(tokens, options, reading), tokens, options, reading)


def split_stream(tokens: Tokens, eos_id: int | None) -> Tokens:
    if eos_id is None:
        return tokens
    ends = [np.flatnonzero(ids == eos_id) + (start + 1) for start, ids in chunks(tokens.ids)]
    offsets = np.concatenate([[0], *ends, [len(tokens.ids)]])
    return replace(tokens, offsets=offsets[:-1] if offsets[-2] == offsets[-1] else offsets, seq_len=CONTEXT)


def changes(values: Sliceable, begins: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> np.ndarray:
    """The indices at which `begins(the value before, the value)` is true."""
    found = [np.empty(0, np.int64)]
    for start in range(0, len(values), flat.CHUNK):
        chunk = values[start : start + flat.CHUNK + 1]
        found.append(np.flatnonzero(begins(chunk[:-1], chunk[1:])) + (start + 1))
    return np.concatenate(found)


def split_at(tokens: Tokens, starts: np.ndarray, reading: Reading) -> Tokens:
    """Rows cut into the documents that begin at these flat indices. The rows' length stays the default."""
    edges = tokens.boundaries()
    starts = starts[~np.isin(starts, edges)]
    if tokens.loss_mask is not None and len(starts):  # what follows a row's last target, such as padding, may stay
        last_targets = flat.extents(tokens.loss_mask, edges).stops
        starts = starts[starts < last_targets[edges.searchsorted(starts, "right") - 1]]
    if not len(starts):
        return tokens
    reading.traits.add("packed rows")
    return tokens.cut_at(np.union1d(edges, starts))


def without_lone_tokens(tokens: Tokens) -> Tokens:
    """A document of one token has no target. Padding whose positions are all 0 comes apart into those."""
    edges = tokens.boundaries()
    is_lone = np.diff(edges) == 1
    return tokens.select(edges[:-1], edges[1:] - is_lone) if is_lone.any() else tokens


def split_at_end_of_text(found: Tokens, given: Tokens, options: ReadOptions, reading: Reading) -> Tokens:
    """`found` is `given` without its padding.

    End-of-text inside a row may separate two documents, or two turns of one chat:

    - Packed rows with no loss mask are split there if `eos_id` and `pack` are given, and else get a warning.
    - Rows with a loss mask, or whose tokenizer has a chat template, are taken for chats unless `eos_id` is given.
    - Any other rows get a warning.
    """
    end = options.end_of_text
    if end is None or found.tokenizer:
        return found
    may_be_chats = found.loss_mask is not None or getattr(options.tokenizer, "chat_template", None)
    if found.loss_mask is None and _are_packed(found, given):
        reading.used_options.add("pack")
        if options.pack and options.eos_id is not None:
            return split_at(found, _starts_inside(found.ids, found.boundaries(), end), reading)
        _warn_of_inner_ends(found, end, f"pass eos_id={end} and pack=True")
    elif options.eos_id is not None or not may_be_chats:
        _warn_of_inner_ends(found, end, "give a `position_ids` column that restarts there")
    return found


def _are_packed(found: Tokens, given: Tokens) -> bool:
    """Truncated chats are full too, but they all begin with their template's first token."""
    if not given.common_length() or len(found.ids) < FULL * len(given.ids):
        return False
    starts = found.boundaries()[:-1][:LOOKED_AT]
    return len(starts) <= 2 or len({int(token) for start in starts for token in found.ids[start : start + 1]}) != 1


def _starts_inside(ids: Sliceable, edges: np.ndarray, end: int) -> np.ndarray:
    """Where text follows end-of-text, other than at a row's start or after its beginning-of-text."""
    starts = changes(ids, lambda before, token: (before == end) & (token != end))
    return starts[starts - edges[edges.searchsorted(starts, "right") - 1] > 1]


def _warn_of_inner_ends(rows: Tokens, end: int, cure: str) -> None:
    edges = rows.boundaries()
    starts = _starts_inside(flat.window(rows.ids, 0, flat.CHUNK) if rows.on_disk else rows.ids, edges, end)
    row_ends = edges[edges.searchsorted(starts, "right")]
    if count := len(np.unique(row_ends[row_ends - starts > 1])):  # a line end may follow the last one
        notice(
            f"{count:,} row(s) hold end-of-text ({end}) inside, and what follows it sees what came before. "
            f"If those are separate documents, {cure}"
        )


def join(shards: Sequence[Tokens]) -> Tokens:
    """Streams make a stream, and rows of one width make rows. Any other mix makes documents."""
    if len(shards) == 1:
        return shards[0]
    makers = {shard.tokenizer["hash"]: shard.tokenizer for shard in shards if shard.tokenizer}
    if len(makers) > 1:
        names = " and ".join(maker["name"] for maker in makers.values())
        raise ValueError(f"the shards were made by different tokenizers ({names}); prepare them with the same one")
    loss_mask = None
    if any(shard.loss_mask is not None for shard in shards):
        loss_mask = joined([flat.ones(len(each.ids)) if each.loss_mask is None else each.loss_mask for each in shards])
    whole = Tokens(
        joined([shard.ids for shard in shards]),
        loss_mask=loss_mask,
        on_disk=any(shard.on_disk for shard in shards),
        maps=tuple(stamp for shard in shards for stamp in shard.maps),
        tokenizer=next(iter(makers.values()), None),
    )
    if all(shard.offsets is None and shard.width == shards[0].width for shard in shards):
        return replace(whole, width=shards[0].width)
    offsets = joined_offsets([shard.boundaries() for shard in shards])
    numbering = None
    if any(shard.numbering for shard in shards):
        numbering = Numbering.joined([each.numbering or Numbering.plain(len(each.boundaries()) - 1) for each in shards])
    return replace(whole, offsets=offsets, seq_len=max(shard.row_length() for shard in shards), numbering=numbering)
