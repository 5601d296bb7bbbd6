"""A GPU-resident data feed and a fused cross-entropy for language-model training."""

from typing import TYPE_CHECKING, Any

from fastfeed.feed import FastFeed, StreamFeed
from fastfeed.loss import CrossEntropyLoss, LinearCrossEntropyLoss, cross_entropy, linear_cross_entropy, log_probs
from fastfeed.models import fuse, unfuse
from fastfeed.optim import AdamW
from fastfeed.source.builders import as_columns, by_length, in_16_bits, masked, windows
from fastfeed.source.mix import mix
from fastfeed.source.split import split
from fastfeed.watching import watch

if TYPE_CHECKING:
    from fastfeed.chat.builder import chats

__version__ = "0.1.0"

__all__ = [
    "AdamW",
    "CrossEntropyLoss",
    "FastFeed",
    "LinearCrossEntropyLoss",
    "StreamFeed",
    "as_columns",
    "by_length",
    "chats",
    "cross_entropy",
    "fuse",
    "in_16_bits",
    "linear_cross_entropy",
    "log_probs",
    "masked",
    "mix",
    "split",
    "unfuse",
    "watch",
    "windows",
]


def __getattr__(name: str) -> Any:
    """Import the chat package only when it is used."""
    if name != "chats":
        raise AttributeError(f"module 'fastfeed' has no attribute {name!r}")
    from fastfeed.chat.builder import chats

    return chats


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
