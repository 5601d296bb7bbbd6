"""The feed: its order, its position, and the gathers that fill its batches."""

from fastfeed.feed.feed import FastFeed
from fastfeed.feed.stream import StreamFeed

Feed = FastFeed | StreamFeed

__all__ = ["FastFeed", "Feed", "StreamFeed"]
