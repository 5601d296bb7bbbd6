from fastfeed.source.tokens import NARROW_IDS  # noqa  # MOVED
from fastfeed.source.tokens import WIDE_IDS  # noqa  # MOVED
from fastfeed.source.tokens import check_ids  # noqa  # MOVED
from fastfeed.source.tokens import check_pieces  # noqa  # MOVED
