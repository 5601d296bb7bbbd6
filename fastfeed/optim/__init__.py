"""AdamW that loses no update of a 16-bit weight. `adamw` is the optimizer, and `stepping` picks who does its work."""

from fastfeed.optim.adamw import AdamW

__all__ = ["AdamW"]
