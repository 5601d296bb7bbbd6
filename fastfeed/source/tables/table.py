from fastfeed.source.table import Masking  # noqa  # MOVED
from fastfeed.source.table import Windows  # noqa  # MOVED
from fastfeed.source.table import Table  # noqa  # MOVED
from fastfeed.source.table import from_columns  # noqa  # MOVED
from fastfeed.source.table import from_tuple  # noqa  # MOVED
