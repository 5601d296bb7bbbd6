from fastfeed.models.subclass import before_embedding as drop_marker  # noqa: F401  # MOVED
