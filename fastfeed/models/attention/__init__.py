"""Attention in a fused model: masks that take no wait, and variable-length attention for packed rows."""
