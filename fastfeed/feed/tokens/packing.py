"""Assign pieces of documents to rows. The plan for a seed is part of the format of a saved state.

Best-fit-decreasing fills rows well, but packs each document with others of its own length. Here a row takes pieces in
random order for as long as the gap that they leave can still be closed, and only then the piece that fits best.

The pieces are first dealt at random into groups that fit a core's cache, which keeps the time linear.
"""

from typing import NamedTuple

import numpy as np

from fastfeed.backends.jit import compiled
from fastfeed.feed.permutation import hash_key

GROUP = 1 << 15  # the average number of pieces in a group


class PackedRows(NamedTuple):
    starts: np.ndarray  # where each piece starts in the corpus, row after row
    spans: np.ndarray
    firsts: np.ndarray  # [rows + 1]: each row's first piece
    columns: np.ndarray  # where each piece starts in its row


def plan(starts: np.ndarray, spans: np.ndarray, seq_len: int, seed: int) -> PackedRows:
    new_starts = np.empty_like(starts)
    new_spans = np.empty_like(spans)
    firsts = np.empty(len(starts) + 1, np.int64)
    columns = np.empty_like(spans)
    edges = _deal(starts, spans, new_starts, new_spans, -(-len(starts) // GROUP), hash_key("deal", seed))
    rows = _pack(new_starts, new_spans, edges, firsts, columns, seq_len, hash_key("pack", seed))
    return PackedRows(new_starts, new_spans, firsts[: rows + 1].copy(), columns)


@compiled
def _random(key: int, index: int, below: int) -> int:
    """Return SplitMix64's value number `index`, scaled to a range under 2^32."""
    x = np.uint64(key) + np.uint64(index) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return int(np.int64((x >> np.uint64(32)) * np.uint64(below) >> np.uint64(32)))


@compiled
def _deal(
    starts: np.ndarray, spans: np.ndarray, new_starts: np.ndarray, new_spans: np.ndarray, groups: int, key: int
) -> np.ndarray:
    """Send each piece to a random group. Returns the groups' edges."""
    edges = np.zeros(groups + 1, np.int64)
    for piece in range(len(starts)):
        edges[_random(key, piece, groups) + 1] += 1
    edges = np.cumsum(edges)
    free = edges.copy()
    for piece in range(len(starts)):
        group = _random(key, piece, groups)
        new_starts[free[group]] = starts[piece]
        new_spans[free[group]] = spans[piece]
        free[group] += 1
    return edges


@compiled
def _pack(
    starts: np.ndarray,
    spans: np.ndarray,
    edges: np.ndarray,
    firsts: np.ndarray,
    columns: np.ndarray,
    seq_len: int,
    key: int,
) -> int:
    """Reorder each group in place into rows. Returns how many rows there are."""
    rows = low = 0
    for high in edges[1:]:
        if high == low:
            continue
        for at in range(high - 1, low, -1):
            other = low + _random(key, at, at - low + 1)
            starts[at], starts[other] = starts[other], starts[at]
            spans[at], spans[other] = spans[other], spans[at]
        order = _fill_rows(np.minimum(spans[low:high], seq_len), columns[low:high], seq_len)
        starts[low:high] = starts[low:high][order]
        spans[low:high] = spans[low:high][order]
        for at in range(low, high):
            if columns[at] == 0:
                firsts[rows] = at
                rows += 1
        rows -= 1  # the last row is seldom full, so its pieces join the next group
        low = firsts[rows]
    firsts[rows + 1] = len(starts)
    return rows + 1


@compiled
def _fill_rows(sizes: np.ndarray, columns: np.ndarray, seq_len: int) -> np.ndarray:
    """Return the order in which to lay out these shuffled pieces, and write each one's column to `columns`."""
    # The pieces of size s that are still free are queue[front[s]:back[s]], in their random order.
    largest = sizes.max()
    mean = sizes.sum() // len(sizes)
    back = np.zeros(largest + 1, np.int64)
    for size in sizes:
        back[size] += 1
    front = np.cumsum(back) - back
    back[:] = front
    queue = np.empty(len(sizes), np.int64)
    order = np.empty(len(sizes), np.int64)
    taken = np.zeros(len(sizes), np.bool_)
    for piece, size in enumerate(sizes):
        queue[back[size]] = piece
        back[size] += 1
    below = np.arange(largest + 1) - 1  # where to look next when a size has run out
    cursor = 0
    smallest = 1
    gap = seq_len

    for at in range(len(sizes)):
        while taken[cursor]:
            cursor += 1
        while front[smallest] == back[smallest]:
            smallest += 1
        if gap < smallest:
            gap = seq_len
        size = sizes[cursor]
        left = gap - size
        closes_now = gap <= largest and front[gap] < back[gap]
        closes_next = 0 < left <= largest and front[left] < back[left]
        # Going on to a narrow gap would use up the small pieces, and leave the large ones without partners.
        goes_on = (closes_next and left >= mean) if closes_now else left >= smallest
        if gap == seq_len or left == 0 or goes_on:
            piece = cursor
            front[size] += 1
        else:
            size = top = min(gap, largest)
            while front[size] == back[size]:
                size = below[size]
            if size < top:
                below[top] = size
            back[size] -= 1
            piece = int(queue[back[size]])
        order[at] = piece
        columns[at] = seq_len - gap
        taken[piece] = True
        gap -= size
    return order
