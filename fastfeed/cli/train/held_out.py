"""Choose the part of the data that `fastfeed train` validates on."""

import bisect
from dataclasses import replace

import numpy as np

from fastfeed.cli.train.data import Data
from fastfeed.cli.train.settings import Settings
from fastfeed.notices import notice
from fastfeed.source.compose import partition
from fastfeed.source.values.flat import Numbering, Tokens

HELD_OUT_SHARE = 0.05
SEED = 0  # not --seed, so that runs with different seeds can be compared
TOO_MANY = 4  # times the tokens that were to be held out


def split(data: Data, settings: Settings, trained_documents: int | None = None) -> tuple[Tokens, Tokens, int | None]:
    """Hold out whole documents or conversations, unless those are too long for a quick validation.

    Returns the two parts, and how many whole ones are held out. A run that recorded no such count passes the number
    of documents that it has trained on.
    """
    assert settings.most_held_out is not None
    tokens = data.tokens
    if data.chats and tokens.numbering and settings.splits_fitting_chats:
        numbers = tokens.numbering.numbers
        tokens = replace(tokens, numbering=Numbering(numbers, np.unique(numbers)))
    size = len(tokens.ids)
    row = settings.seq_len + 1
    units = len(tokens.numbering.units) if tokens.numbering else len(tokens.boundaries()) - 1
    if settings.holds_out_end or (units == 1 and size < TOO_MANY * row):
        return *_end(data, settings.seq_len, settings.most_held_out), None
    if settings.held_out_count and settings.held_out_count < units:
        return *partition.of_tokens(tokens, settings.held_out_count, SEED)[:2], settings.held_out_count
    wanted = min(max(min(int(size * HELD_OUT_SHARE), settings.most_held_out), row), size // 2)
    if units > 1:
        count = max(units * wanted // size, 1)
        train, held, _ = partition.of_tokens(tokens, count, SEED)
        while len(held.ids) < wanted / 2 and 2 * count <= units / 2:  # the first ones were short
            count *= 2
            train, held, _ = partition.of_tokens(tokens, count, SEED)
        is_modest = data.chats or tokens.loss_mask is not None or len(held.ids) <= TOO_MANY * wanted
        if is_modest and 0 < len(held.ids) <= len(train.ids):
            if trained_documents and _documents(train) != trained_documents:
                count = _count_that_leaves(trained_documents, tokens, count, units)
                train, held, _ = partition.of_tokens(tokens, count, SEED)
            return train, held, count
    if tokens.loss_mask is not None:  # a block would part answers from their prompts
        return *_end(data, settings.seq_len, settings.most_held_out), None
    documents = tokens.cut_at(tokens.boundaries())  # unlike a stream's, their blocks lose no token
    return *partition.by_blocks(documents, wanted, SEED)[:2], None


def _documents(tokens: Tokens) -> int:
    return len(tokens.boundaries()) - 1


def _count_that_leaves(documents: int, tokens: Tokens, count: int, units: int) -> int:
    """Find the count near `count` that leaves so many documents to train on. A larger one holds out a superset."""

    def surplus(candidate: int) -> int:
        return documents - _documents(partition.of_tokens(tokens, candidate, SEED).train)

    near = range(max(count * 3 // 4, 1), min(count * 5 // 4 + 2, units))
    at = bisect.bisect_left(near, 0, key=surplus)
    return near[at] if at < len(near) and surplus(near[at]) == 0 else count


def _end(data: Data, seq_len: int, most_held_out: int) -> tuple[Tokens, Tokens]:
    tokens = data.tokens
    size = len(tokens.ids)
    edges = tokens.boundaries()
    if tokens.width == size:  # a single row has to be cut
        tokens = replace(tokens, width=None, offsets=edges)
    if data.chats:
        cut = _start_of_held_out_chats(data.tokens, min(int(size * HELD_OUT_SHARE), most_held_out))
        return tokens.between(0, cut), tokens.between(cut, size)
    if size < 2 * (seq_len + 1) and len(edges) < 3:
        raise ValueError(f"the data has {size} tokens, too few to train and validate at --seq-len {seq_len}; lower it")
    held = min(max(min(int(size * HELD_OUT_SHARE), most_held_out), seq_len + 1), size // 2)
    boundary = int(edges[edges.searchsorted(size - held, "right") - 1])
    cut = boundary if tokens.width or 0 < boundary >= size - 2 * held else size - held
    return tokens.between(0, cut), tokens.between(cut, size)


def _start_of_held_out_chats(tokens: Tokens, held: int) -> int:
    assert tokens.numbering is not None
    edges = tokens.boundaries()
    starts = edges[np.flatnonzero(np.diff(tokens.numbering.numbers)) + 1]  # of each conversation but the first
    if not (starts >= edges[-1] / 2).any():
        if len(edges) < 3:
            raise ValueError("one short conversation is too little to train and validate on; add more, or --validation")
        if len(edges) - 2 > len(starts):
            notice("the last conversation is most of the data, so only its end is held out; or pass --validation")
        starts = edges[1:-1]
    late = starts[starts >= min(edges[-1] / 2, starts[-1])]  # at least half is trained on, where that can be
    return int(late[max(late.searchsorted(edges[-1] - held, "right") - 1, 0)])
