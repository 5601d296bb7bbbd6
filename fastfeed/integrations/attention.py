"""A name that released pickles of fused models hold."""

from fastfeed.models.attention.masks import drop_marker

__all__ = ["drop_marker"]
