from fastfeed.source.slices import Reads  # noqa  # MOVED
from fastfeed.source.slices import piece_dtype  # noqa  # MOVED
from fastfeed.source.slices import read_many as read  # noqa  # MOVED
from fastfeed.source.disk import from_file  # noqa  # MOVED
