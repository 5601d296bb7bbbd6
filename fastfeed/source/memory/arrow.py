from fastfeed.source.arrow import from_table  # noqa  # MOVED
from fastfeed.source.arrow import from_dataset  # noqa  # MOVED
