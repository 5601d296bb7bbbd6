"""Compile loops for the CPU."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function, **options: Any) -> Function:
    """`numba.njit`, cached on disk wherever a folder can be written.

    numba notices changes to the function's own file only. So a compiled function takes nothing from another file
    but what a saved format fixes for good.
    """
    try:
        dispatcher = numba.njit(cache=True, nogil=True, **options)(function)
    except (RuntimeError, OSError):  # a read-only install and a read-only home
        return cast(Function, numba.njit(nogil=True, **options)(function))
    if hasattr(dispatcher, "_cache"):
        dispatcher._cache = _ForgivingCache(dispatcher._cache)
    return cast(Function, dispatcher)


def vectorized(function: Function) -> Function:
    """`compiled`, for a loop that may add in any order, and in which a division by zero gives infinity."""
    return compiled(function, error_model="numpy", fastmath={"reassoc"})


class _ForgivingCache:
    """numba raises where a file of its cache is damaged or cannot be written. Compiling again is always possible."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return self._cache.load_overload(*arguments)
        except Exception:  # a damaged pickle can raise anything
            with contextlib.suppress(OSError):
                self._cache.flush()  # an empty index, so that what is compiled now can be saved
            return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            self._cache.save_overload(*arguments)


def as_array(tensor: torch.Tensor | None) -> np.ndarray | None:
    """An optional tensor, as a compiled function takes it."""
    return None if tensor is None else tensor.numpy()
