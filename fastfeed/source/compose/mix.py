from fastfeed.source.mix import mix  # noqa  # MOVED
from fastfeed.source.mix import Mix  # noqa  # MOVED
from fastfeed.source.mix import Mixture  # noqa  # MOVED
from fastfeed.source.mix import Name  # noqa  # MOVED
from fastfeed.source.mix import naming  # noqa  # MOVED
