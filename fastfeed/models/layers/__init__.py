"""Run a model's layers with kernels that compute the same functions in fewer passes over memory."""

from fastfeed.models.layers.swapping import new_swapped, restore, swap

__all__ = ["new_swapped", "restore", "swap"]  # pickles of fused models name the first
