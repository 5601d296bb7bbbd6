"""Turn what the user has into arrays."""

from fastfeed.source.options import ReadOptions
from fastfeed.source.read import read

__all__ = ["ReadOptions", "read"]
