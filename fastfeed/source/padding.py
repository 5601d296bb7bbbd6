"""Strip the padding from rows: by an attention mask, or by the id that pads them."""

from dataclasses import replace
from typing import cast

import numpy as np

from fastfeed.notices import notice
from fastfeed.source.options import Reading, ReadOptions
from fastfeed.source.slices import Mapped, Selected, Sliceable, extents, not_equal
from fastfeed.source.tokens import Tokens

LOOKED_AT = 1 << 20  # tokens that are searched for padding that was not declared
MUCH = 0.1  # with no id to look for, runs at the rows' ends are reported from this share of the tokens on
MUCH_OF_A_STREAM = 1 / 3  # the same for runs anywhere in a stream, where text has some too
LONG_RUN = 8  # an id is suspected of padding a stream if it makes several runs of this length


def attended(tokens: Tokens, mask: Sliceable) -> Tokens:
    """Keep the tokens that an attention mask marks."""
    starts, stops, counts = extents(Mapped(_as_attention_mask, mask), tokens.boundaries())
    if (holed := np.flatnonzero(stops - starts != counts)).size:
        raise ValueError(f"attention_mask has a gap in row {holed[0]}; it may mark padding only, at either end")
    if tokens.width is None and counts.sum() == len(mask):
        return tokens
    return tokens.select(starts, stops)


def _as_attention_mask(mask: np.ndarray) -> np.ndarray:
    if (odd := mask[(mask != 0) & (mask != 1)]).size:
        raise ValueError(
            f"attention_mask holds {odd[0]}; it takes 0 and 1. If it numbers the documents of packed rows, "
            "name it `document_ids`, and give `attention_mask` as `document_ids > 0`"
        )
    return mask != 0


def alongside(found: Tokens, values: Sliceable) -> Sliceable:
    """Strip from `values`, which has one for each token of a table, those that `found` left out as padding."""
    return values if len(found.ids) == len(values) else cast(Selected, found.ids).of(values)


def strip(tokens: Tokens, options: ReadOptions, reading: Reading) -> Tokens:
    """Strip the padding from rows. Documents of one length count as rows, and others are taken to have none."""
    if tokens.is_stream or tokens.tokenizer or not len(tokens.ids):
        return tokens
    reading.used_options.add("pad_id")
    if tokens.width and options.pad_id is not None:
        found = _strip(tokens, options.pad_id, options.pad_id == options.eos_id)
        if len(found.ids) == len(tokens.ids):  # another id may pad them
            warn_of_padding(tokens, options, least_share=MUCH)
        return found

    is_stated = options.pad_id is not None
    end = options.eos_id if is_stated else options.end_of_text
    if width := tokens.common_length():
        for pad_id in _pad_ids(options):
            rows = replace(tokens, width=width, offsets=None)
            found = _strip(rows, pad_id, pad_id == end, is_stated)
            if len(found.ids) < len(tokens.ids):
                reading.traits.add("padding")
                return found
    is_expected = any(id_ is not None for id_ in options.pad_candidates) and not (width and is_stated)
    warn_of_padding(tokens, options, least_share=0 if is_expected else MUCH)
    return tokens


def _pad_ids(options: ReadOptions) -> list[int]:
    """List the ids to try: `pad_id`, or without it the tokenizer's pad token and then end-of-text."""
    if options.pad_id is not None:
        return [options.pad_id]
    implied = getattr(options.tokenizer, "pad_token_id", None), options.end_of_text
    return [pad_id for pad_id in dict.fromkeys(implied) if pad_id is not None]


def _strip(tokens: Tokens, pad_id: int, pad_ends_text: bool, is_stated: bool = True) -> Tokens:
    """Strip runs of `pad_id` from the rows' ends. The same id inside a row is a token."""
    edges = tokens.boundaries()
    starts, stops, counts = extents(not_equal(tokens.ids, pad_id), edges)
    used = counts > 0
    if pad_ends_text:
        stops = np.minimum(stops + used, edges[1:])
    left = starts - edges[:-1]
    right = (edges[1:] - stops) * used
    if pad_ends_text and not is_stated and left.max() < 2 and not right.any() and used.all():
        return tokens  # a lone end-of-text at a row's start is where a packed row happened to be cut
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
    return tokens.select(starts, stops)


def warn_of_padding(tokens: Tokens, options: ReadOptions, cure: str | None = None, least_share: float = 0) -> None:
    """Look at the first rows for runs of one id that have not been stripped, and hold `least_share` of the tokens."""
    ids = tokens.ids[:LOOKED_AT]
    edges = tokens.boundaries()
    edges = edges[: edges.searchsorted(len(ids), "right")]
    is_long = np.diff(edges) >= 3
    runs = []
    rows = []
    for edge, inward in ((edges[1:][is_long] - 1, -1), (edges[:-1][is_long], 1)):
        first, second, third = (ids[edge + inward * step] for step in range(3))
        is_known = np.isin(first, [id_ for id_ in options.pad_candidates if id_ is not None])
        is_run = (first == second) & (is_known | (second == third) | (third == options.end_of_text))
        runs.append(first[is_run])
        rows.append(np.flatnonzero(is_run))
    found = np.concatenate(runs)
    values, counts = np.unique(found, return_counts=True)
    if not len(counts) or counts.max() < (len(edges) - 1) / 10:
        return
    pad_id = values[counts.argmax()]
    padded = len(np.unique(np.concatenate(rows)[found == pad_id]))
    starts, stops, others = extents(not_equal(ids[: edges[-1]], pad_id), edges)
    share = (np.diff(edges) - (stops - starts))[others > 0].sum() / edges[-1]  # a row of one id shows no padding
    if share < least_share:
        return
    if cure is None and tokens.common_length():
        cure = f"pass pad_id={pad_id}, with eos_id={pad_id} if it also ends each text, and pack=True to fill the rows"
    notice(
        f"{padded:,} of the first {len(edges) - 1:,} rows begin or end with a run of the id {pad_id}, which is "
        f"served as text ({share:.0%} of their tokens). If it is padding, "
        f"{cure or 'strip it or give an `attention_mask` column, and pass pack=True to fill the rows'}"
    )


def warn_of_padded_stream(tokens: Tokens, options: ReadOptions) -> None:
    """Warn of padded rows that were flattened, since nothing is stripped from a stream."""
    ids = tokens.ids[:LOOKED_AT]
    if options.pad_id is not None and options.pad_id != options.eos_id:
        pad_id = options.pad_id
        least_share = 1 / 100
    else:
        starts = np.flatnonzero(ids[1:] != ids[:-1]) + 1
        values, runs = np.unique(ids[starts[:-1][np.diff(starts) >= LONG_RUN]], return_counts=True)
        if runs.max(initial=0) < 2:
            return
        pad_id = values[runs.argmax()]
        least_share = MUCH_OF_A_STREAM
    is_pad = ids == pad_id
    if (repeats := int((is_pad[1:] & is_pad[:-1]).sum())) > least_share * len(ids):
        notice(
            f"the id {pad_id} repeats {repeats:,} times in the first {len(ids):,} tokens of a stream, where it is "
            f"served as text. If it is padding, pass the rows, as with .view(-1, length), pad_id={pad_id} and pack=True"
        )
