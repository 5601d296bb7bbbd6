from fastfeed.source.table import Column  # noqa  # MOVED
from fastfeed.source.table import Columns  # noqa  # MOVED
from fastfeed.source.table import torch_dtype  # noqa  # MOVED
from fastfeed.source.table import from_mapping  # noqa  # MOVED
from fastfeed.source.table import from_values  # noqa  # MOVED
from fastfeed.source.table import join_tables as join  # noqa  # MOVED
