from fastfeed.models.traits import context_in, context_of  # noqa: F401  # MOVED
