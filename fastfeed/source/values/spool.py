from fastfeed.source.disk import Spool  # noqa  # MOVED
