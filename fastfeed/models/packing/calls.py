from fastfeed.models.packing.guard import check_stock  # noqa: F401  # MOVED
