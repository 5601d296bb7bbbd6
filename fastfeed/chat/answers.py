from fastfeed.chat.masking import WrongMask  # noqa: F401  # MOVED
