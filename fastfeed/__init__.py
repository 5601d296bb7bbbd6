"""A GPU-resident data feed and a fused cross-entropy for language-model training."""

from fastfeed.feed import FastFeed
from fastfeed.integrations.fusion import fuse, unfuse
from fastfeed.loss import CrossEntropyLoss, LinearCrossEntropyLoss, cross_entropy, linear_cross_entropy

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyLoss",
    "FastFeed",
    "LinearCrossEntropyLoss",
    "cross_entropy",
    "fuse",
    "linear_cross_entropy",
    "unfuse",
]
