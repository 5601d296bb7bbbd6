"""Names that released pickles of fused models hold. `fuse` itself is in fastfeed.models."""

from fastfeed.models.layers.gelu import OneOpGELU
from fastfeed.models.subclass import new_fused as _new_fused

__all__ = ["OneOpGELU", "_new_fused"]
