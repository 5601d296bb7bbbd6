from fastfeed.source.boundaries import find_documents as find  # noqa  # MOVED
from fastfeed.source.boundaries import split_stream  # noqa  # MOVED
from fastfeed.source.tokens import join_shards as join  # noqa  # MOVED
