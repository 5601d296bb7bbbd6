"""Chooses the part of the data that `fastfeed train` validates on. A resumed run must make the same choice."""

import bisect
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastfeed.cli.data import Data
from fastfeed.cli.settings import Settings
from fastfeed.notices import notice
from fastfeed.source.split import hashes_of, partition_by_blocks, partition_tokens
from fastfeed.source.tokens import Numbering, Tokens

HELD_OUT_SHARE = 0.05
SEED = 0  # not --seed, so that runs with different seeds can be compared
TOO_MANY = 4  # times the tokens that were to be held out


class Split(NamedTuple):
    trained: Tokens
    held_out: Tokens
    whole_units: int | None = None  # how many documents or conversations are held out, if they are held out whole


def split(data: Data, settings: Settings, trained_documents: int | None = None) -> Split:
    """Holds out whole documents or conversations. If those are too long, it takes blocks of them, or the data's end.

    `trained_documents` is how many documents a resumed run has trained on, for one that recorded no `held_out_count`.
    """
    tokens = data.tokens
    if trained_documents and tokens.numbering and tokens.numbering.withheld:
        count = _count_as_before(tokens.numbering, settings.held_out_count, trained_documents)
        settings = replace(settings, held_out_count=count)
    if data.chats and tokens.numbering and settings.splits_fitting_chats:
        numbers = tokens.numbering.numbers
        tokens = replace(tokens, numbering=Numbering(numbers, np.unique(numbers)))
    assert settings.most_held_out is not None
    size = len(tokens.ids)
    row = settings.seq_len + 1
    units = len(tokens.numbering.units) if tokens.numbering else len(tokens.boundaries()) - 1
    share = min(int(size * HELD_OUT_SHARE), settings.most_held_out)
    wanted = min(max(share, row), size // 2)

    if settings.holds_out_end or (units == 1 and size < TOO_MANY * row):
        return _by_end(data, settings.seq_len, share, wanted)
    if settings.held_out_count and settings.held_out_count < units:
        return _by_units(tokens, settings.held_out_count)
    if units > 1:
        count = max(units * wanted // size, 1)
        while len((chosen := _by_units(tokens, count)).held_out.ids) < wanted / 2 and 2 * count <= units / 2:
            count *= 2  # the chosen ones were short
        held = len(chosen.held_out.ids)
        is_modest = data.chats or tokens.loss_mask is not None or held <= TOO_MANY * wanted
        if is_modest and 0 < held <= len(chosen.trained.ids):
            if trained_documents and _documents(chosen.trained) != trained_documents:
                return _by_units(tokens, _count_that_leaves(trained_documents, tokens, count, units))
            return chosen
    if tokens.loss_mask is not None:  # a block would part answers from their prompts
        return _by_end(data, settings.seq_len, share, wanted)
    documents = tokens.cut_at(tokens.boundaries())  # the blocks of a stream would each lose a token
    return Split(*partition_by_blocks(documents, wanted, SEED)[:2])


def _by_units(tokens: Tokens, count: int) -> Split:
    return Split(*partition_tokens(tokens, count, SEED)[:2], count)


def _documents(tokens: Tokens) -> int:
    return len(tokens.boundaries()) - 1


def _count_as_before(numbering: Numbering, count: int | None, trained_documents: int) -> int:
    """Counts the units that remain of those which a run held out while it still learnt the withheld records."""
    before = np.sort(hashes_of(np.append(numbering.numbers, numbering.withheld), SEED))
    held = np.unique(before)[:count] if count else before[: max(len(before) - trained_documents, 0)]
    return max(int(np.isin(hashes_of(numbering.units, SEED), held).sum()), 1)


def _count_that_leaves(documents: int, tokens: Tokens, count: int, units: int) -> int:
    """Finds the count near `count` that leaves this many documents to train on. A larger count holds out a superset."""

    def surplus(candidate: int) -> int:
        return documents - _documents(_by_units(tokens, candidate).trained)

    near = range(max(count * 3 // 4, 1), min(count * 5 // 4 + 2, units))
    at = bisect.bisect_left(near, 0, key=surplus)
    return near[at] if at < len(near) and surplus(near[at]) == 0 else count


def _by_end(data: Data, seq_len: int, share: int, wanted: int) -> Split:
    """Holds out about the last `wanted` tokens, or the last `share` for chats, from a boundary if one is near."""
    tokens = data.tokens
    size = len(tokens.ids)
    edges = tokens.boundaries()
    if tokens.width == size:  # a single row has to be cut
        tokens = replace(tokens, width=None, offsets=edges)
    if data.prompting and tokens.numbering:
        cut = _start_of_held_out_chats(data.tokens, share)
    elif size < 2 * (seq_len + 1) and len(edges) < 3:
        raise ValueError(f"the data has {size} tokens, too few to train and validate at --seq-len {seq_len}; lower it")
    else:
        boundary = int(edges[edges.searchsorted(size - wanted, "right") - 1])
        cut = boundary if tokens.width or 0 < boundary >= size - 2 * wanted else size - wanted
    return Split(tokens.between(0, cut), tokens.between(cut, size))


def _start_of_held_out_chats(tokens: Tokens, held: int) -> int:
    assert tokens.numbering is not None
    edges = tokens.boundaries()
    starts = edges[np.flatnonzero(np.diff(tokens.numbering.numbers)) + 1]  # where each later conversation starts
    if not (starts >= edges[-1] / 2).any():
        if len(edges) < 3:
            raise ValueError("one short conversation is too little to train and validate on; add more, or --validation")
        if len(edges) - 2 > len(starts):
            notice("the last conversation is most of the data, so only its end is held out; or pass --validation")
        starts = edges[1:-1]
    late = starts[starts >= min(edges[-1] / 2, starts[-1])]  # if possible, at least half is trained on
    return int(late[max(late.searchsorted(edges[-1] - held, "right") - 1, 0)])
