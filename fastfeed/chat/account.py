from fastfeed.chat.conversation import Account, Reason  # noqa: F401  # MOVED
