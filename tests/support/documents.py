"""Made-up documents, and what a feed serves of them."""

import itertools

import numpy as np

from fastfeed import FastFeed
from fastfeed.source.slices import offsets_of
from tests.support.oracles import IGNORE, column


def message_lengths(count):
    """Text messages, in GPT-2 tokens, are near this log-normal."""
    return np.random.default_rng(0).lognormal(2.94, 0.68, count).round().clip(2, 258).astype(np.int32)


def distinct(lengths):
    """Documents in which no token repeats, so that a token names its place."""
    return [list(range(low + 1, high + 1)) for low, high in itertools.pairwise(offsets_of(lengths).tolist())]


def served(data, name="labels", **options):
    """Each row's values, without what is ignored."""
    rows = column(FastFeed(data, 2, shuffle=False, **options), name)
    return [[token for token in row if token != IGNORE] for row in rows]
