from fastfeed.source.collated.batches import CollatedFormat as Layout  # noqa  # MOVED
from fastfeed.source.collated.batches import Leaf  # noqa  # MOVED
from fastfeed.source.collated.batches import region  # noqa  # MOVED
