from fastfeed.source.disk import Stamp  # noqa  # MOVED
from fastfeed.source.disk import stamps_of  # noqa  # MOVED
from fastfeed.source.disk import unchanged  # noqa  # MOVED
