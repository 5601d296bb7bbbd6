from fastfeed.models.layers.swapping import describe_call as of_call  # noqa: F401  # MOVED
from fastfeed.models.layers.swapping import describe_expected as expected  # noqa: F401  # MOVED
