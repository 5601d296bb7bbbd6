"""`watch` reports where a training loop's time goes, and which common mistakes the loop makes."""

from fastfeed.watching.watch import Watch, watch

__all__ = ["Watch", "watch"]
