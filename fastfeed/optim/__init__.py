"""AdamW that loses no update of a 16-bit weight."""

from fastfeed.optim.adamw import AdamW

__all__ = ["AdamW"]
