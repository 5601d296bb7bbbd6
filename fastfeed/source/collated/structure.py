from fastfeed.source.collated.batches import take_apart  # noqa  # MOVED
