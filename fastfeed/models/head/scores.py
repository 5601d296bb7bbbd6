from fastfeed.models.head.formula import Scores, collecting  # noqa: F401  # MOVED
