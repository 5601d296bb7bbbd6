from fastfeed.source.split import split  # noqa  # MOVED
