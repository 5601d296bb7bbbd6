from fastfeed.source.split import partition_tokens as of_tokens  # noqa  # MOVED
from fastfeed.source.split import partition_by_blocks as by_blocks  # noqa  # MOVED
