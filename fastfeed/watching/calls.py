"""Observe the calls for which torch has no hook, and find the user's line that made a call."""

import contextlib
import functools
import inspect
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
LIBRARIES = ("fastfeed", "torch", "transformers", "accelerate", "lightning")  # they may be installed anywhere


@contextlib.contextmanager
def observed(owner: Any, name: str, observer: Callable[..., None]) -> Iterator[None]:
    """Within the block, `observer` gets the arguments of each call of `owner.name`, before the call runs."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            observer(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        setattr(owner, name, original)


def users_line() -> str:
    """Returns `file:line` of the nearest caller outside any library."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in LIBRARIES and not frame.f_code.co_filename.startswith(LIBRARY_FOLDERS):
            return f"{frame.f_code.co_filename}:{line}"
    return "library code"
