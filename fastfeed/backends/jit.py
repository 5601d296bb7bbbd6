"""Compile loops for the CPU."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """`numba.njit`, cached on disk wherever a folder can be written.

    numba notices changes to the function's own file only. So a compiled function takes nothing from another file
    but what a saved format fixes for good.
    """
    try:
        return cast(Function, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:  # a read-only install and a read-only home
        return cast(Function, numba.njit(nogil=True)(function))


def as_array(tensor: torch.Tensor | None) -> np.ndarray | None:
    """An optional tensor, as a compiled function takes it."""
    return None if tensor is None else tensor.numpy()
