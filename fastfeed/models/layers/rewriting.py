"""Compile a second version of a layer's forward from its source, with the changes of patterns.py.

It keeps the original's globals, defaults, decorators and line numbers. So no forward is copied into this project, and
one that transformers changes, or that someone has patched, is never replaced by an outdated copy.
"""

import ast
import copy
import functools
import linecache
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from fastfeed.models.layers import matching, patterns
from fastfeed.models.layers.patterns import DEFERS, STEPS, Site
from fastfeed.models.traits import TRANSFORMERS, is_written_in

INTROSPECTION = {"locals", "vars", "eval", "exec"}  # could read a variable that the patterns take for unread


class Rewriting(NamedTuple):
    forward: Callable[..., Any]
    sites: tuple[Site, ...]
    first_argument: str
    projections: tuple[str, ...] | None  # the children that get that argument, if nothing else reads it
    together: tuple[str, ...]  # those of them that are computed together, in the order of their columns
    is_branch: bool  # whether it is known as attention or an MLP, which a block may run without `Module.__call__`


@functools.cache
def of(original: Any, steps: ModuleType) -> Rewriting | None:
    """Returns None unless the forward and its decorators are transformers' own, and its source can be read."""
    if not is_written_in(TRANSFORMERS, original):
        return None
    if hasattr(original, "__wrapped__"):
        inner = of(original.__wrapped__, steps)
        wrapper = inner and _rewrapped(original, inner.forward)
        return inner._replace(forward=wrapper) if inner and wrapper else None
    code = original.__code__
    definition = _definitions(code.co_filename).get(code)
    is_plain = not (code.co_freevars or INTROSPECTION.intersection(code.co_names))
    if definition is None or not is_plain or code.co_argcount < 2 or code.co_varnames[0] != "self":
        return None
    definition = copy.deepcopy(definition)
    if any(isinstance(node, ast.Lambda | ast.FunctionDef) for line in definition.body for node in ast.walk(line)):
        return None  # a closure could read a variable later than its place suggests
    first_argument = code.co_varnames[1]
    projections = matching.projections(definition, first_argument)
    sites, together, is_branch = patterns.rewrite(definition, first_argument)
    forward = _compiled(definition, original, steps)
    return Rewriting(forward, tuple(sites), first_argument, projections, together, is_branch)


@functools.cache
def _definitions(path: str) -> dict[CodeType, ast.FunctionDef]:
    """Returns each `forward` in a file by its code, so one that changed on disk since its import is not found."""
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:
        return {}
    forwards = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == "forward"]
    by_line = {min([node.lineno, *(each.lineno for each in node.decorator_list)]): node for node in forwards}
    codes = _codes(compile(tree, path, "exec", dont_inherit=True))
    return {code: by_line[code.co_firstlineno] for code in codes if code.co_firstlineno in by_line}


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def _compiled(definition: ast.FunctionDef, original: FunctionType, steps: ModuleType) -> FunctionType:
    added = {STEPS: steps, DEFERS: False}
    definition.args.kwonlyargs += [ast.arg(name) for name in added]
    definition.args.kw_defaults += [None] * len(added)
    tree = ast.fix_missing_locations(ast.Module([definition], []))
    codes = _codes(compile(tree, original.__code__.co_filename, "exec", dont_inherit=True))
    forward = FunctionType(next(each for each in codes if each.co_name == "forward"), original.__globals__)
    forward.__defaults__ = original.__defaults__
    forward.__kwdefaults__ = (original.__kwdefaults__ or {}) | added
    return forward


def _rewrapped(wrapper: Any, inner: Callable[..., Any]) -> FunctionType | None:
    """Returns a copy of a decorator's wrapper whose closure holds `inner` in place of the function that it wraps."""
    cells = wrapper.__closure__ or ()
    is_wrapped = [cell == CellType(wrapper.__wrapped__) for cell in cells]
    if not any(is_wrapped):
        return None
    cells = tuple(CellType(inner) if found else cell for cell, found in zip(cells, is_wrapped, strict=True))
    rewrapped = FunctionType(wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, cells)
    rewrapped.__kwdefaults__ = wrapper.__kwdefaults__
    return rewrapped
