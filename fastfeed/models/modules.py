# isort: skip_file  # MOVED
from fastfeed.models.traits import KEPT_FUNCTIONS, LIBRARIES, TRANSFORMERS, is_written_in, stock_forward, words_in  # noqa: F401  # MOVED  # noqa: F401  # MOVED
