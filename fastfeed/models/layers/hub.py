from fastfeed.models.layers.swapping import take_over_from_hub as take_over  # noqa: F401  # MOVED
