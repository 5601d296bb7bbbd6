from fastfeed.models import peft_head as heads  # noqa: F401  # MOVED
