from fastfeed.source.language import SHIFTED_SHARE  # noqa  # MOVED
from fastfeed.source.language import LOSS_MASKS  # noqa  # MOVED
from fastfeed.source.language import why_not  # noqa  # MOVED
from fastfeed.source.language import to_tokens  # noqa  # MOVED
