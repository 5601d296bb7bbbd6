from fastfeed.source.dataset import from_dataset  # noqa  # MOVED
