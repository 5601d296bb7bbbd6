from fastfeed.source.boundaries import apply_overflow as apply  # noqa  # MOVED
from fastfeed.source.boundaries import warn_of_parted_answers  # noqa  # MOVED
