from fastfeed.source.collated.calls import TooLarge  # noqa  # MOVED
