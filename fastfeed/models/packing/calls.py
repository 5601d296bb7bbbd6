from fastfeed.models.packing.guard import check_unmodified as check_stock  # noqa: F401  # MOVED
from fastfeed.models.packing.verdict import too_long  # noqa: F401  # MOVED
