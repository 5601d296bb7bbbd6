from fastfeed.source.slices import Sliceable  # noqa  # MOVED
from fastfeed.source.slices import offsets_of  # noqa  # MOVED
from fastfeed.source.slices import chunks  # noqa  # MOVED
from fastfeed.source.slices import probes  # noqa  # MOVED
from fastfeed.source.slices import check_int64  # noqa  # MOVED
from fastfeed.source.slices import joined  # noqa  # MOVED
from fastfeed.source.slices import joined_offsets  # noqa  # MOVED
from fastfeed.source.slices import extents  # noqa  # MOVED
from fastfeed.source.slices import spans_touched  # noqa  # MOVED
from fastfeed.source.slices import Selected  # noqa  # MOVED
from fastfeed.source.slices import not_equal  # noqa  # MOVED
from fastfeed.source.slices import window  # noqa  # MOVED
from fastfeed.source.slices import ones  # noqa  # MOVED
from fastfeed.source.slices import selected  # noqa  # MOVED
from fastfeed.source.slices import Mapped as mapped  # noqa  # MOVED
from fastfeed.source.slices import Joined as _Shards  # noqa  # MOVED
from fastfeed.source.tokens import CONTEXT  # noqa  # MOVED
from fastfeed.source.tokens import Numbering  # noqa  # MOVED
from fastfeed.source.tokens import Stretches  # noqa  # MOVED
from fastfeed.source.tokens import Tokens  # noqa  # MOVED
from fastfeed.source.tokens import place_in  # noqa  # MOVED
