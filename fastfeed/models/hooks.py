from fastfeed.models.subclass import before_embedding  # noqa: F401  # MOVED
from fastfeed.models.subclass import before_embedding as before_backbone  # noqa: F401  # MOVED
