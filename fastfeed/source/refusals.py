from fastfeed.source.options import Empty  # noqa  # MOVED
from fastfeed.source.options import NothingToLearn  # noqa  # MOVED
