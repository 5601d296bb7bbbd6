"""The private names of Triton that fastfeed uses. tests/backends/test_launching.py fails when one moves."""

import functools
from collections.abc import Callable
from typing import Any

from triton import knobs


def bare_launch(compiled: Any, grid: tuple[int, int, int]) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Returns `launch` and `leading`, for `launch(stream, *leading, *arguments)`. That calls no profiler's hook."""
    return functools.partial(compiled.run, *grid), (compiled.function, compiled.packed_metadata, None, None, None)


def has_launch_hook() -> bool:
    hook = knobs.runtime.launch_enter_hook
    return bool(getattr(hook, "calls", hook))
