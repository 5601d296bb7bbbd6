"""Data that is never loaded whole, served one window at a time.

| Stage | Module | Runs in |
| open the source, and keep its own state | source.py | the worker |
| cut its items into windows, and find a saved one again | cutting.py, items.py | the worker |
| tokenize and pack a window, with a FastFeed's stages | window.py | the worker |
| upload it, and deal its rows into steps | steps.py, joining.py | the loop |
"""

from fastfeed.feed.stream.feed import StreamFeed

__all__ = ["StreamFeed"]
