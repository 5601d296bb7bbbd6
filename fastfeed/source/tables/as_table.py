from fastfeed.source.as_table import describe  # noqa  # MOVED
