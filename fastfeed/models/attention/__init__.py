"""Attention in a fused model, which keeps packed documents apart without computing the scores between them."""

from fastfeed.models.attention import documents as boundaries  # noqa: F401  # MOVED
