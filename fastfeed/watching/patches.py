"""Replace a method for a while, and find the user's own line."""

import contextlib
import functools
import inspect
import sysconfig
from collections.abc import Callable
from typing import Any

LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
PACKAGES = ("fastfeed", "torch", "transformers", "accelerate", "lightning", "warnings")  # wherever they are installed


def wrap(hooks: contextlib.ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Calls go to `around(original, *args, **kwargs)` until `hooks` closes."""
    original = getattr(owner, name)
    inherited = name not in vars(owner)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    hooks.callback(lambda: delattr(owner, name) if inherited else setattr(owner, name, original))


def callers() -> tuple[str, str]:
    """The nearest module outside `watch` itself, and the nearest `file:line` outside any library."""
    frame = inspect.currentframe()
    module = ""
    place = ""
    while frame is not None and not place:
        name = frame.f_globals.get("__name__", "")
        file = frame.f_code.co_filename
        if not name.startswith("fastfeed.watching"):
            module = module or name
            if name.partition(".")[0] not in PACKAGES and not file.startswith(LIBRARIES):
                place = f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return module, place or module
