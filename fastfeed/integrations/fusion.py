from fastfeed.models.layers.gelu import OneOpGELU  # noqa: F401  # MOVED
from fastfeed.models.subclass import new_fused as _new_fused  # noqa: F401  # MOVED
