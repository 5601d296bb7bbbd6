"""Machine operations that numba has no name for. Its cache misses changes here, so add to them, and never edit one."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

LINE = 64  # bytes in a cache line; a store that crosses one costs two


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Ask for the cache line at an address, without waiting for it. It cannot fault."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return types.void(types.intp), generate


@intrinsic
def copy_bytes(_: Any, destination: Any, source: Any, count: Any) -> Any:
    """memcpy, between two addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return types.void(types.intp, types.intp, types.intp), generate


@intrinsic
def as_pointer(_: Any, address: Any) -> Any:
    """An address, as `numba.carray` takes it."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.intp), generate
