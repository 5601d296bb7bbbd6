from fastfeed.source.arrays import Array  # noqa  # MOVED
from fastfeed.source.arrays import to_numpy  # noqa  # MOVED
from fastfeed.source.arrays import Raveled  # noqa  # MOVED
from fastfeed.source.arrays import from_array  # noqa  # MOVED
from fastfeed.source.arrays import from_list  # noqa  # MOVED
from fastfeed.source.arrays import check_dense  # noqa  # MOVED
from fastfeed.source.tokens import of_integers  # noqa  # MOVED
