"""Compile loops for the CPU with numba, and give them the machine operations that numba lacks."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

LINE = 64  # bytes in a cache line; a store that crosses one costs two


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
    """Compiles again where numba would raise because a file of its cache is damaged or cannot be written."""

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
    """Converts an optional tensor to what a compiled function takes."""
    return None if tensor is None else tensor.numpy()


# numba's cache does not notice a change to the operations below. So add to them, but never edit one.


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Asks for the cache line at an address, without waiting for it. It cannot fault."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return types.void(types.intp), generate


@intrinsic
def copy_bytes(_: Any, destination: Any, source: Any, count: Any) -> Any:
    """Calls memcpy on two integer addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate


@intrinsic
def as_pointer(_: Any, address: Any) -> Any:
    """Converts an integer address to the pointer that `numba.carray` takes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.intp), generate
