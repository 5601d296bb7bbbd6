from fastfeed.loss.functional import checked_options  # noqa: F401  # MOVED
