"""The feeds. A `Schedule` deals positions into steps, an `Order` maps them to samples, and a pipeline gathers those."""

from fastfeed.feed.feed import FastFeed
from fastfeed.feed.stream.feed import StreamFeed

Feed = FastFeed | StreamFeed

__all__ = ["FastFeed", "Feed", "StreamFeed"]
