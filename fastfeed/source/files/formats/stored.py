from fastfeed.source.files.binary import Stored as Stored  # MOVED
