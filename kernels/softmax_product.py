from fastfeed.kernels.softmax_matmul import LARGE  # noqa: F401  # MOVED
