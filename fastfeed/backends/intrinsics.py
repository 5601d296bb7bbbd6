from fastfeed.backends.jit import LINE, copy_bytes, prefetch  # noqa: F401  # MOVED
