"""Makes a copy of one of transformers' functions that calls ours in place of some of its module's functions.

The module itself is not patched, so no other model changes. A copy takes microseconds and serves one call.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from types import CellType, FunctionType
from typing import Any

import torch

from fastfeed.models.traits import TRANSFORMERS, is_written_in


def rebound(function: Any, ours: Mapping[str, Callable[..., Any]]) -> Any:
    """In the copy, `name(...)` calls `ours[name](name, ...)`. It sees through transformers' decorators."""
    if not is_transformers_own(function):
        return function
    function = _as_function(function)
    scope = function.__globals__
    if names := [name for name in ours if name in scope]:
        scope = scope | {name: functools.partial(ours[name], scope[name]) for name in names}
    cells = tuple(_rebound_cell(cell, function, ours) for cell in function.__closure__ or ())
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _rebound_cell(cell: CellType, wrapper: Any, ours: Mapping[str, Callable[..., Any]]) -> CellType:
    with contextlib.suppress(ValueError):  # the cell may be empty
        if inspect.isfunction(cell.cell_contents) and cell.cell_contents is not wrapper:
            return CellType(rebound(cell.cell_contents, ours))
    return cell


def is_transformers_own(function: Any) -> bool:
    return is_written_in(TRANSFORMERS, _as_function(function))


def _as_function(function: Any) -> Any:
    """The `kernels` package keeps some functions in modules, whose forward calls them or the hub's replacement."""
    if not isinstance(function, torch.nn.Module):
        return function
    cells = type(function).forward.__closure__ or ()
    return next((cell.cell_contents for cell in cells if inspect.isfunction(cell.cell_contents)), None)
