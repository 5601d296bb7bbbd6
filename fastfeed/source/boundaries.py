"""Find where documents begin, in streams and in rows that were packed elsewhere. And fit long documents to rows."""

from dataclasses import replace

import numpy as np

from fastfeed.notices import notice
from fastfeed.source import padding, slices
from fastfeed.source.options import NothingToLearn, Reading, ReadOptions
from fastfeed.source.slices import Sliceable, changes, chunks, extents, window
from fastfeed.source.tokens import CONTEXT, Tokens

FULL = 0.9  # the share of real tokens from which rows count as packed already
ROWS_COMPARED = 64  # to see whether all begin with the same token
TOKENS_SEARCHED = 1 << 27  # so that a huge file is not read whole for the sake of a warning


def find_documents(tokens: Tokens, options: ReadOptions, reading: Reading) -> Tokens:
    """Find the documents in ids that come with no other column."""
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


def split_at(tokens: Tokens, starts: np.ndarray, reading: Reading) -> Tokens:
    """Cut rows into the documents that begin at these flat indices. The rows' length stays the default `seq_len`."""
    edges = tokens.boundaries()
    starts = starts[~np.isin(starts, edges)]
    if tokens.loss_mask is not None and len(starts):  # what follows a row's last target, such as padding, may stay
        last_targets = extents(tokens.loss_mask, edges).stops
        starts = starts[starts < last_targets[edges.searchsorted(starts, "right") - 1]]
    if not len(starts):
        return tokens
    reading.traits.add("packed rows")
    return tokens.cut_at(np.union1d(edges, starts))


def without_lone_tokens(tokens: Tokens) -> Tokens:
    """Empty the documents of one token, which have no target. Padding whose positions are all 0 is cut into those."""
    edges = tokens.boundaries()
    is_lone = np.diff(edges) == 1
    return tokens.select(edges[:-1], edges[1:] - is_lone) if is_lone.any() else tokens


def split_at_end_of_text(found: Tokens, given: Tokens, options: ReadOptions, reading: Reading) -> Tokens:
    """Split rows at end-of-text where that is safe. `found` is `given` without its padding.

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
    """Whether rows look packed. Truncated chats are full too, but all begin with their template's first token."""
    if not given.common_length() or len(found.ids) < FULL * len(given.ids):
        return False
    starts = found.boundaries()[:-1][:ROWS_COMPARED]
    return len(starts) <= 2 or len({int(token) for start in starts for token in found.ids[start : start + 1]}) != 1


def _starts_inside(ids: Sliceable, edges: np.ndarray, end: int) -> np.ndarray:
    """Find where text follows end-of-text, other than at a row's start or after its beginning-of-text."""
    starts = changes(ids, lambda before, token: (before == end) & (token != end))
    return starts[starts - edges[edges.searchsorted(starts, "right") - 1] > 1]


def _warn_of_inner_ends(rows: Tokens, end: int, cure: str) -> None:
    edges = rows.boundaries()
    starts = _starts_inside(window(rows.ids, 0, slices.CHUNK) if rows.on_disk else rows.ids, edges, end)
    row_ends = edges[edges.searchsorted(starts, "right")]
    if count := len(np.unique(row_ends[row_ends - starts > 1])):  # a line end may follow the last one
        notice(
            f"{count:,} row(s) hold end-of-text ({end}) inside, and what follows it sees what came before. "
            f"If those are separate documents, {cure}"
        )


def apply_overflow(tokens: Tokens, seq_len: int, overflow: str | None) -> Tokens:
    """Drop, truncate or refuse long documents. Any that are still longer than `seq_len` are split later."""
    if tokens.is_stream:
        if overflow not in (None, "split"):
            raise ValueError(
                f"overflow={overflow!r} is for documents, and this is one stream; pass the eos_id that ends each one"
            )
        return tokens
    if overflow == "split" or (overflow is None and tokens.loss_mask is None):
        return tokens
    edges = tokens.boundaries()
    lengths = np.diff(edges)
    is_long = lengths > seq_len
    if not is_long.any():
        return tokens
    if overflow is None:
        warn_of_parted_answers(tokens, seq_len, "Raise seq_len to {}, or choose overflow='drop', 'truncate' or 'split'")
        return tokens
    if overflow == "error" or (overflow == "drop" and not lengths[~is_long].any()):
        raise ValueError(
            f"{is_long.sum():,} of {len(lengths):,} documents are longer than seq_len={seq_len}, first document "
            f"{is_long.argmax()} with {lengths[is_long.argmax()]:,} tokens; pass seq_len={lengths.max()}, "
            "or overflow='split' or 'truncate'"
        )
    kept = tokens.select(edges[:-1], edges[:-1] + np.where(is_long, seq_len if overflow == "truncate" else 0, lengths))
    if kept.loss_mask is not None:
        _check_targets_remain(kept, is_long & (overflow == "truncate"), seq_len, overflow)
    return kept


def warn_of_parted_answers(tokens: Tokens, seq_len: int, cure: str) -> None:
    """Warn if splitting documents parts an answer from its prompt. `cure` has a gap for the length that would do."""
    if tokens.loss_mask is None or tokens.is_stream:
        return
    edges = tokens.boundaries()
    seen = edges[: edges.searchsorted(TOKENS_SEARCHED) + 1]
    _, stops, counts = extents(window(tokens.loss_mask, 0, int(seen[-1])), seen)
    reach = stops - seen[:-1]  # up to the last target
    has_prompt = reach - counts > 1  # a first token that is not learnt is no prompt
    if (parted := has_prompt & (reach > seq_len + 1)).any():
        among = "" if len(seen) == len(edges) else "the first "
        notice(
            f"{parted.sum():,} of {among}{len(parted):,} documents are split at seq_len={seq_len}, so an answer is "
            f"learnt without all of its prompt. {cure.format(reach[parted].max())}"
        )


def _check_targets_remain(kept: Tokens, is_cut: np.ndarray, seq_len: int, overflow: str) -> None:
    assert kept.loss_mask is not None
    counts = extents(kept.loss_mask, kept.boundaries()).counts
    if not counts.any():
        raise NothingToLearn(f"overflow={overflow!r} leaves no token to learn within seq_len={seq_len}; raise seq_len")
    if lost := int((is_cut & (counts == 0)).sum()):
        notice(
            f"{lost:,} of {len(counts):,} documents lose their whole answer when they are truncated at "
            f"seq_len={seq_len}. Raise seq_len, or pass overflow='drop'"
        )
