from fastfeed.source.mix import common_row_length as row_length  # noqa  # MOVED
from fastfeed.source.mix import stack_tokens as tokens  # noqa  # MOVED
from fastfeed.source.mix import stack_tables as tables  # noqa  # MOVED
