from fastfeed.models.attention.function import Renamed, calls_attention, for_attention  # noqa: F401  # MOVED
