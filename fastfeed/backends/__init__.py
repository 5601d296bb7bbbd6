"""Choose which version of a kernel runs (Triton, numba or plain torch), and define what the versions share."""

from fastfeed.backends.devices import SWITCH, Backend, feed_backend, is_switched_to_torch, loss_backend

__all__ = ["SWITCH", "Backend", "feed_backend", "is_switched_to_torch", "loss_backend"]
